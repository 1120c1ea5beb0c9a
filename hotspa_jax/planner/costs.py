"""Predicted seconds for rows and switches. Nothing is timed, so every process and every restart agrees."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.meshes.placement import Axes, crosses_hosts
from hotspa_jax.meshes.route import BETWEEN_HOSTS, Costs, Route
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.context import trading_axes, traffic
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.planner.machines import Machine

RECOMPUTED = {"none": 0, "selective": 0.45, "full": 1}  # share of a layer's forward matrix products
SWITCH_LAUNCHES = 20  # what the programs of one switch cost to start, in latencies


class Flops(NamedTuple):
    """Of a forward and a backward pass, with no recomputation."""

    layer: int  # for a token in one layer's matrix products
    head: int  # for a token
    pair: int  # for a query and a key in one layer

    @classmethod
    def of(cls, model: Architecture) -> "Flops":
        matrices = sum(math.prod(w.shape[1:]) for w in weight_specs(model).values() if len(w.shape) == 3)
        return cls(
            6 * matrices, 6 * model.vocab_size * model.hidden_size, 12 * model.num_attention_heads * model.head_size
        )


def attention_pairs(lengths: np.ndarray, window: int | None) -> np.ndarray:
    """For each document, half its square, less what lies outside the window."""
    lengths = lengths.astype(np.float64)
    return (lengths**2 - np.maximum(lengths - (window or np.inf), 0) ** 2) / 2


def useful_flops(model: Architecture, lengths: np.ndarray) -> float:
    """What MFU counts: no padding, attention inside documents only, and no recomputation."""
    flops, pairs = Flops.of(model), attention_pairs(lengths, model.sliding_window).sum()
    layers = model.num_hidden_layers
    return float(lengths.sum()) * (layers * flops.layer + flops.head) + float(pairs) * layers * flops.pair


class RowCost(NamedTuple):
    """Seconds that a row takes the slowest stage."""

    fixed: float  # whatever it holds: padding is computed too
    pair: float


class CostModel:
    def __init__(self, model: Architecture, route: Route, machine: Machine) -> None:
        self.model, self._route, self._machine = model, route, machine
        self._switches = Costs(route.weights, route.dtype, route.hosts)
        self.rows = {bucket: self._row_cost(bucket) for bucket in route.stops}

    def pairs(self, lengths: np.ndarray) -> np.ndarray:
        return attention_pairs(lengths, self.model.sliding_window)

    def switches(self, buckets: Sequence[Bucket]) -> float:
        """Seconds of moving weights and gradients in a step that runs these buckets."""
        route, machine = self._route, self._machine
        stops = [placement for bucket, placement in route.stops.items() if bucket in buckets]
        speed = min(machine.within, BETWEEN_HOSTS * machine.between) * len(route.hosts)
        return self._switches.total(route.home, stops) / speed + SWITCH_LAUNCHES * machine.latency * len(set(stops))

    def _row_cost(self, bucket: Bucket) -> RowCost:
        model, machine, strategy, tokens = self.model, self._machine, bucket.strategy, bucket.row_tokens
        flops, layers = Flops.of(model), np.sum(strategy.chunks, axis=0)
        speed = machine.flops * machine.efficiency * strategy.tp * strategy.cp
        layer = tokens * flops.layer * (1 + RECOMPUTED[strategy.remat] / 3) / speed + self._layer_traffic(bucket)
        fixed = max(layers.max() * layer, layers[-1] * layer + tokens * flops.head / speed)
        # The kernels' backward pass computes the scores again, which makes 7 products of 6.
        passes = (7 + 2 * (strategy.remat == "full")) / 6
        return RowCost(float(fixed), float(layers.max() * flops.pair * passes / speed))

    def _layer_traffic(self, bucket: Bucket) -> float:
        """Seconds of one layer's collectives, forward and backward."""
        model, route, machine, strategy = self.model, self._route, self._machine, bucket.strategy
        placement, itemsize, again = route.stops[bucket], route.dtype.itemsize, strategy.remat == "full"

        def gather(axes: Axes, whole_bytes: float) -> float:
            seconds = 0.0
            for axis in axes:
                factor = placement.factors[axis]
                speed = machine.between if crosses_hosts(axis, placement.factors, route.hosts) else machine.within
                whole_bytes /= factor
                seconds += whole_bytes * (factor - 1) / speed + machine.latency
            return seconds

        activation = bucket.row_tokens / strategy.cp * model.hidden_size * itemsize
        seconds = (10 + again) * gather(placement.tp, activation)
        weights = Flops.of(model).layer / 6 / strategy.tp
        seconds += 2 * gather(placement.fsdp, weights * itemsize) + gather(placement.fsdp, weights * 4)
        if placement.cp:
            heads = model.num_attention_heads // strategy.tp, max(model.kv_heads // strategy.tp, 1)
            factors = [placement.factors[axis] for axis in placement.cp]
            trading = math.prod(factors[: trading_axes(factors, *heads)])
            received = traffic(*heads, trading, strategy.cp // trading) * bucket.row_tokens * model.head_size * itemsize
            seconds += gather(placement.cp, received * (1 + again / 2) * strategy.cp / (strategy.cp - 1))
        return seconds
