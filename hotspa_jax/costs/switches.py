"""What it costs to move weights and gradients between placements, on a network."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.costs.network import Network
from hotspa_jax.costs.parted import parted_seconds
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.meshes.layouts import WeightSpec, home_layout, working_layout
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.meshes.route import FP32, REDUCE_DTYPES, Moves, Route
from hotspa_jax.meshes.stages import AnyPlacement, StagedPlacement
from hotspa_jax.meshes.strategy import Strategy, even_stages
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.reshard.layout import Layout
from hotspa_jax.reshard.schedule import PIPELINED_BYTES
from hotspa_jax.reshard.transfers import count_lacking

LAUNCHES = 10  # what the programs of one switch cost to start, in latencies
UNITS_A_SECOND = 10**21  # prices are whole numbers, so that equally good routes tie exactly
# Of a pipelined tensor's time on its less busy link. Programs compiled for H100s hide at least 7 of its 8 pieces.
HIDDEN_PERCENT = 75

Only = frozenset[WeightSpec] | None  # the weights to price, if not all


class SwitchCosts:
    """Counts the bytes that devices lack, which are those that a switch moves, and prices them by link."""

    def __init__(
        self, model: Architecture, dtype: np.dtype, network: Network, reduce_between_hosts: str = "fp32"
    ) -> None:
        self.weights = weight_specs(model)
        self.dtype = dtype
        self.reduce_dtype = REDUCE_DTYPES[reduce_between_hosts]
        self.hosts = network.hosts
        self._counts = collections.Counter(self.weights.values())
        self._lacking = functools.cache(self._count_lacking)
        self._copy = functools.cache(self._price_copy)
        self._parted = functools.cache(self._price_parted)
        self._network = network

        # A switch spreads its bytes evenly, so the slowest node decides.
        nodes = network.nodes
        self._within = round(UNITS_A_SECOND / len(self.hosts) / min(node.within.bandwidth for node in nodes))
        self._between = round(UNITS_A_SECOND / len(nodes) / min(node.between.bandwidth for node in nodes))
        self._latency = max(max(node.within.latency, node.between.latency) for node in nodes)
        self._overlaps = all(gpu.overlaps for gpu in network.gpus) and len({node.gpus for node in nodes}) == 1
        shape = shape_of(model)
        self.layers = shape.layers
        working = shape.layers * shape.layer_bytes(dtype.itemsize) + dtype.itemsize * shape.tables * shape.table
        self._write_bytes = 2 * (working + 4 * shape.trained_weights)

    def enter(self, home: AnyPlacement, first: AnyPlacement, only: Only = None) -> int:
        """A price, as are the next two."""
        if isinstance(home, StagedPlacement) or isinstance(first, StagedPlacement):
            return self._parted(Route.enter, home, first)
        return self._copy(home_layout, home, first, False, only)

    def switch(self, here: AnyPlacement, there: AnyPlacement) -> int:
        if isinstance(here, StagedPlacement) or isinstance(there, StagedPlacement):
            return self._parted(Route.switch, here, here, there)
        weights = self._copy(working_layout, here, there, False)
        gradient = self._copy(working_layout, there, here, True)
        return weights + gradient

    def reduce(self, last: AnyPlacement, home: AnyPlacement, only: Only = None) -> int:
        if isinstance(home, StagedPlacement) or isinstance(last, StagedPlacement):
            return self._parted(Route.reduce, home, last)
        return self._copy(home_layout, home, last, True, only)

    def seconds(self, home: AnyPlacement, stops: Sequence[AnyPlacement]) -> float:
        """From the home layout through these placements and back."""
        # A change of `cp` alone writes nothing.
        layouts = {dataclasses.replace(stop, cp=()) if isinstance(stop, Placement) else stop for stop in stops}
        return self.moving_seconds(home, stops) + sum(map(self.stop_seconds, layouts))

    def moving_seconds(self, home: AnyPlacement, stops: Sequence[AnyPlacement]) -> float:
        price = self.enter(home, stops[0]) + sum(map(self.switch, stops, stops[1:])) + self.reduce(stops[-1], home)
        return price / UNITS_A_SECOND

    def home_seconds(self, placement: Placement) -> float:
        """What static training moves: from a home layout inside this placement, and back."""
        # Only the split of the weights matters, which many strategies have in common.
        even = even_stages(
            sum(map(sum, placement.virtual_stages)), placement.size(placement.pp), len(placement.virtual_stages)
        )
        plain = dataclasses.replace(placement, cp=(), virtual_stages=even)
        return self.moving_seconds(plain, [plain])

    def stop_seconds(self, placement: AnyPlacement) -> float:
        """What a stop costs with no traffic: starting its switch, and writing its weights and gradient."""
        if isinstance(placement, Placement):
            shards = placement.size(tuple({*placement.tp, *placement.pp, *placement.fsdp, *placement.ep}))
            return LAUNCHES * self._latency + self._write_bytes / self._network.streaming / shards
        writes = []
        for stage in placement.stages:
            own = stage.placement
            share = stage.layers / self.layers / own.size(own.tp + own.fsdp)
            writes.append(share * self._write_bytes / self._network.streaming_of(stage.devices))
        return LAUNCHES * self._latency + max(writes)

    def _price_parted(self, leg: Callable[..., Moves], home: AnyPlacement, *ends: AnyPlacement) -> int:
        """Of one of a route's legs, where an end is in parts."""
        distinct = {weight: name for name, weight in self.weights.items()}
        weights = {name: weight for weight, name in distinct.items()}
        moves = leg(Route(weights, self.dtype, self.hosts, home, {}, self.reduce_dtype), *ends)
        counted = [(move, self._counts[weights[name]]) for (_, name), move in moves.items()]
        return round(UNITS_A_SECOND * parted_seconds(counted, self._network))

    def _price_copy(
        self, layout: Callable[..., Layout], here: Placement, there: Placement, gradient: bool, only: Only = None
    ) -> int:
        """Summing a gradient from there to here moves the elements that copying it from here to there does."""
        price = 0
        for weight, count in self._counts.items():
            if (gradient and not weight.trained) or (only is not None and weight not in only):
                continue
            itemsize = (FP32 if gradient else weight.working_dtype(self.dtype)).itemsize
            crossing_itemsize = self.reduce_dtype.itemsize if gradient else itemsize
            source = layout(weight, here)
            target = working_layout(weight, there)
            received, crossing = self._lacking(source, target)
            within = (received - crossing) * itemsize * self._within
            between = crossing * crossing_itemsize * self._between
            price += count * (within + between)
            is_large = crossing * crossing_itemsize >= PIPELINED_BYTES * len(self.hosts)
            if self._overlaps and is_large and self._is_even_gather(source, target, received):
                price -= count * (min(within, between) * HIDDEN_PERCENT // 100)
        return price

    def _is_even_gather(self, source: Layout, target: Layout, received: int) -> bool:
        """Whether each device has an equal share of the tensor, keeps it, and lacks as much as any other.

        Such a copy is all-gathers inside hosts. Others may need permutes there, which wait for those between hosts.
        """
        devices = len(self.hosts)
        is_shared_out = source.buffer_size * devices == math.prod(source.shape)
        lacks_the_rest = received == devices * (target.buffer_size - source.buffer_size)
        return is_shared_out and lacks_the_rest and not target.has_padding

    def _count_lacking(self, source: Layout, target: Layout) -> tuple[int, int]:
        crossing = count_lacking(source, target, self.hosts) if any(self.hosts) else 0
        return count_lacking(source, target), crossing


class WeightSplits(NamedTuple):
    """How strategies split the weights. Each is a number, or an array with one for each strategy."""

    tp: Any
    pp: Any
    fsdp: Any
    interleave: Any
    ep: Any

    @classmethod
    def of(cls, strategy: Strategy) -> "WeightSplits":
        return cls(strategy.tp, strategy.pp, strategy.fsdp, strategy.interleave, strategy.ep)

    def nested_share(self, other: "WeightSplits") -> np.ndarray:
        """About how much of the finer split's shard lies inside the other's, and so need not move in a switch.

        It ranks the many pairs that a search meets, which are too many to count. Those that it keeps are counted.
        """
        finest = np.maximum(self.tp * self.pp * self.fsdp, other.tp * other.pp * other.fsdp)
        share = finest / (np.lcm(self.tp, other.tp) * np.lcm(self.pp, other.pp) * np.lcm(self.fsdp, other.fsdp))
        share = share * np.maximum(self.ep, other.ep) / np.lcm(self.ep, other.ep)
        # The virtual stages of two pipelines nest only if they are cut alike.
        unlike = (self.interleave != other.interleave) | ((self.interleave > 1) & (self.pp != other.pp))
        return np.where(unlike & (self.pp > 1) & (other.pp > 1), share / 2, share)
