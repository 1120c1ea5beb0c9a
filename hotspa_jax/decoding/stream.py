"""Decoding for a person who waits: one sequence at a time, from weights that are not being trained."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from hotspa_jax.decoding.layout import explaining_out_of_memory, one_replica
from hotspa_jax.decoding.programs import DecodingPrograms
from hotspa_jax.decoding.request import Request
from hotspa_jax.decoding.scheduler import Sample
from hotspa_jax.decoding.session import Session
from hotspa_jax.decoding.sizes import sizes_for
from hotspa_jax.meshes.layouts import working_layout
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.reshard.buffers import abstract_buffers, joined
from hotspa_jax.step.hardware import Hardware


class Stream:
    """It keeps its weights and its cache, so a chat's next turn computes only what is new."""

    def __init__(
        self,
        model: Architecture,
        weights: Iterable[tuple[str, np.ndarray]],
        devices: Sequence[jax.Device],
        context: int,
    ) -> None:
        """`weights` come from the host one at a time, in the type to compute in. `devices` are this process's."""
        layout = one_replica(model, len(devices))
        devices = devices[: layout.strategy.devices]
        hardware = Hardware.by_datasheet(devices, (0,) * len(devices))
        sizes = dataclasses.replace(sizes_for(hardware.platform), batches=(1,))
        self._context = context
        self._programs = DecodingPrograms(model, "portable", hardware, layout, sizes, context)
        self._cached: list[int] = []  # the tokens whose keys and values the cache has, each at its position
        with explaining_out_of_memory(layout):
            self._weights = self._programs.working({name: self._buffers(name, weight) for name, weight in weights})
            self._session = Session(self._programs, self._weights, places=1)

    def __call__(self, request: Request) -> Iterator[int]:
        """The tokens of a request's one sample, as they come. A bad request is refused at once."""
        [sample] = request.samples(self._programs.model.vocab_size, self._context)
        sample.own_place = sample.shared
        return self._tokens(sample, request)

    def _tokens(self, sample: Sample, request: Request) -> Iterator[int]:
        prompt = sample.prompt.tolist()
        with explaining_out_of_memory(self._programs.layout):
            if sample.shared + sample.limit > self._programs.places:
                self._cached = []
                self._session = Session(self._programs, self._weights, sample.shared + sample.limit)
            pairs = enumerate(zip(self._cached, prompt, strict=False))
            known = next((n for n, (old, new) in pairs if old != new), len(self._cached))
            del self._cached[known:]
            self._session.prefill([[sample]], start=known)
            self._cached = prompt[:-1]
            while not sample.has_ended(request.stop_ids):
                self._session.decode([[sample]], request)
                self._cached += sample.tokens[-2:-1] or prompt[-1:]  # the token that this step has run
                yield sample.tokens[-1]

    def _buffers(self, name: str, weight: np.ndarray) -> jax.Array:
        """Give each device its box of a weight."""
        mesh = self._programs.mesh
        layout = working_layout(weight_specs(self._programs.model)[name], self._programs.layout.placement)
        [boxes] = layout.box_sets
        buffers = {}
        for device, starts, stops in zip(mesh.devices.flat, boxes.starts, boxes.stops, strict=True):
            box = weight[tuple(map(slice, starts, stops))]
            padding = [(0, size - own) for size, own in zip(layout.buffer_shape, box.shape, strict=True)]
            buffers[device] = jax.device_put(np.pad(box, padding), device)
        return joined(buffers, abstract_buffers(layout.buffer_shape, weight.dtype, mesh))
