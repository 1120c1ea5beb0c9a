"""Random layouts for property tests, and what they mean element by element."""

import math

import numpy as np
from hypothesis import strategies as st

from hotspa_jax.primes import prime_factors
from hotspa_jax.reshard.layout import Layout


@st.composite
def layouts(draw, shape, devices):
    """Any dimension cut anywhere, with copies, devices that hold nothing, and any device order."""
    parts = [1] * (len(shape) + 1)  # the last counts copies
    for prime in prime_factors(devices):
        parts[draw(st.integers(0, len(shape)))] *= prime
    place = np.unravel_index(np.array(draw(st.permutations(range(devices)) | st.just(range(devices)))), parts)
    starts, stops = np.zeros((2, devices, len(shape)), int)
    even = draw(st.booleans())
    for dim, extent in enumerate(shape):
        cuts = st.lists(st.integers(0, extent), min_size=parts[dim] - 1, max_size=parts[dim] - 1)
        bounds = np.linspace(0, extent, parts[dim] + 1, dtype=int) if even else [0, *sorted(draw(cuts)), extent]
        starts[:, dim], stops[:, dim] = np.take(bounds, place[dim]), np.take(bounds, place[dim] + 1)
    return Layout(shape, starts, stops).held_by(place[-1] < draw(st.sampled_from([1, devices, devices])))


@st.composite
def cases(draw, device_counts):
    """A source, a target and each device's host."""
    devices = draw(st.sampled_from(device_counts))
    shape = tuple(draw(st.lists(st.sampled_from([1, 3, 5, 8, 12, 24]), min_size=1, max_size=3)))
    per_host = draw(st.sampled_from([n for n in (1, 2, 3, 4, 8) if n <= devices]))
    hosts = tuple(device // per_host for device in range(devices))
    return draw(layouts(shape, devices)), draw(layouts(shape, devices)), hosts


def boxes(layout):
    return [tuple(map(slice, start, stop)) for start, stop in zip(layout.starts, layout.stops, strict=True)]


def holdings(layout):
    """[devices, elements]: whether a device holds an element."""
    held = np.zeros((len(layout.starts), *layout.shape), bool)
    for device, box in enumerate(boxes(layout)):
        held[device][box] = True
    return held.reshape(len(held), math.prod(layout.shape))


def to_buffers(tensors, layout):
    """Device d's box of tensors[d], at the origin of its buffer."""
    buffers = np.zeros((len(tensors), *layout.buffer_shape), tensors[0].dtype)
    for buffer, tensor, box in zip(buffers, tensors, boxes(layout), strict=True):
        buffer[tuple(map(slice, tensor[box].shape))] = tensor[box]
    return buffers


def total(buffers, layout):
    """The tensor that buffers of partial sums add up to."""
    tensor = np.zeros(layout.shape, buffers.dtype)
    for buffer, box in zip(buffers, boxes(layout), strict=True):
        tensor[box] += buffer[tuple(map(slice, tensor[box].shape))]
    return tensor
