"""Chooses the strategy to decode under: as many replicas as leave room for the key-value cache."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax

from hotspa_jax.distributed import peers
from hotspa_jax.errors import RunError
from hotspa_jax.meshes.devices import memory_pool
from hotspa_jax.meshes.placement import Placement, device_factors, placements
from hotspa_jax.meshes.strategy import Strategy, stage_strategy, tensor_degrees, with_ep
from hotspa_jax.model.decoder import Architecture
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.spec import StepSpec

USABLE = 0.85  # of a device's pool; the rest is for activations, logits and the switch's messages
OPTIMIZER_COPIES = 2  # of each trained weight, as Adam has


class DecodingLayout(NamedTuple):
    strategy: Strategy
    placement: Placement
    room: int | None  # the tokens whose keys and values fit on a replica; None where memory has no known limit

    def within_room(self, tokens: int) -> int:
        return tokens if self.room is None else min(tokens, self.room)


def choose_layout(spec: StepSpec, wanted_tokens: int, widens: bool) -> DecodingLayout:
    """The first strategy with room for `wanted_tokens` on each replica, or else the one that has the most room.

    With `widens`, the weights and the cache are in fp32 whatever the run's precision.
    """
    itemsize = 4 if widens else spec.route.dtype.itemsize
    free = _free_bytes(spec)
    layouts = []
    for strategy in strategies(spec.model, len(spec.hardware.devices)):
        placement = placements(device_factors(spec.hardware.hosts), strategy)[0]
        if free is None:
            return DecodingLayout(strategy, placement, None)
        weights = sum(move.target_bytes for move in spec.route.enter(placement).values())
        weights *= itemsize // spec.route.dtype.itemsize
        token = token_elements(spec.model, strategy.tp) * itemsize
        room = max(free - weights, 0) // token
        layouts.append(DecodingLayout(strategy, placement, room))
        if room >= wanted_tokens:
            return layouts[-1]
    return max(reversed(layouts), key=lambda layout: layout.room or 0)


def one_replica(model: Architecture, devices: int) -> DecodingLayout:
    """For one sequence: tensor parallelism over as many of a host's devices as the heads allow."""
    tp = max(tp for tp in tensor_degrees(model) if tp <= devices)
    strategy = stage_strategy(model.num_hidden_layers, tp=tp)
    return DecodingLayout(strategy, placements(device_factors((0,) * tp), strategy)[0], None)


def strategies(model: Architecture, devices: int) -> Iterator[Strategy]:
    """From the least traffic to the least memory: tp grows first, then ep, and last fsdp, which gathers every layer."""
    layers = model.num_hidden_layers
    degrees = [tp for tp in tensor_degrees(model) if devices % tp == 0]
    for tp in degrees:
        yield stage_strategy(layers, dp=devices // tp, tp=tp)
    tp = degrees[-1]
    replicas = devices // tp
    most_ep = math.gcd(replicas, model.expert_sizes.number if model.expert_sizes else 1)
    for ep in _divisors(most_ep)[1:]:
        yield with_ep(stage_strategy(layers, dp=replicas, tp=tp), ep)
    for fsdp in _divisors(replicas)[1:]:
        yield with_ep(stage_strategy(layers, dp=replicas // fsdp, tp=tp, fsdp=fsdp), most_ep)


def own_kv_heads(model: Architecture, tp: int) -> int:
    """A tensor shard's. Where they are fewer than the shards, several shards have the same one."""
    return max(model.kv_heads // tp, 1)


def token_elements(model: Architecture, tp: int) -> int:
    """Of one token's keys and values, on one device."""
    return 2 * model.num_hidden_layers * own_kv_heads(model, tp) * model.head_size


@contextlib.contextmanager
def explaining_out_of_memory(layout: DecodingLayout) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            f"generating ({layout.strategy}) ran out of memory ({str(error).splitlines()[0]}); "
            "lower max_tokens, give fewer prompts at once, or use more devices"
        ) from error


def _free_bytes(spec: StepSpec) -> int | None:
    """What the fullest device has beside the run's state. It is counted, not measured, so a resumed run agrees."""
    pool = min(peers.exchange(_pool(spec.hardware)).values(), default=None)
    if pool is None:
        return None
    held = [0] * len(spec.hardware.devices)
    for name, tensor in spec.home_tensors.items():
        copies = 1 + OPTIMIZER_COPIES if name in spec.route.trained else 1
        for array in filter(None, tensor.arrays):
            for device in array.devices:
                held[device] += copies * array.buffer_bytes
    return int(USABLE * pool) - max(held)


def _pool(hardware: Hardware) -> int | None:
    """The memory of one of this process's devices. CPU devices share their host's."""
    if hardware.platform != "cpu":
        return memory_pool(hardware.devices)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // max(map(hardware.hosts.count, hardware.hosts))


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
