"""The ways to cut nodes into stages with their own programs, and what such a stage takes for each count of layers."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.costs.layers import RECIPES
from hotspa_jax.costs.machines import Gpu, Node
from hotspa_jax.costs.model import UPDATE_BYTES, CostModel
from hotspa_jax.costs.network import Network, link
from hotspa_jax.costs.stage_memory import Position, stage_memory
from hotspa_jax.costs.staged import pass_seconds
from hotspa_jax.meshes.strategy import (
    Bucket,
    Dimensions,
    StageStrategy,
    Strategy,
    rows_per_call,
    stage_strategy,
    tensor_degrees,
)
from hotspa_jax.meshes.timetable import WEIGHTS
from hotspa_jax.planner.job import Job

Rooms = Mapping[Gpu, float]  # the bytes that a plan may fill on each kind of GPU
MOST_NODE_GROUPS = 8  # a stage that spans nodes takes at least this fraction of its run of like nodes


class Degrees(NamedTuple):
    """A stage's."""

    dp: int
    fsdp: int
    cp: int
    tp: int

    @classmethod
    def of(cls, strategy: Strategy) -> "Degrees":
        return cls(strategy.dp, strategy.fsdp, strategy.cp, strategy.tp)

    @property
    def devices(self) -> int:
        return math.prod(self)

    @property
    def replicas(self) -> int:
        return self.dp * self.fsdp

    def on(self, devices: int) -> "Degrees":
        """As much like these as another count of devices allows."""
        tp = math.gcd(self.tp, devices)
        cp = devices // tp if self.replicas == 1 and self.cp > 1 else math.gcd(self.cp, devices // tp)
        replicas = devices // (tp * cp)
        fsdp = replicas if self.dp == 1 and self.fsdp > 1 else math.gcd(self.fsdp, replicas)
        return Degrees(replicas // fsdp, fsdp, cp, tp)

    def with_cp_over(self, factor: int) -> "Degrees":
        """With up to that factor of `cp` given to `dp`."""
        moved = math.gcd(self.cp, factor)
        return self._replace(dp=self.dp * moved, cp=self.cp // moved)

    def strategy(self, layers: int, remat: str) -> Strategy:
        return stage_strategy(layers, self.dp, self.tp, self.cp, self.fsdp, remat)


def stage_degrees(model: Dimensions, in_a_node: int, devices: int) -> Iterator[Degrees]:
    """For stages out of `devices` like GPUs. Each lies inside a node or takes whole ones, and tp stays inside one."""
    nodes = devices // in_a_node
    inside = min(devices, in_a_node)
    sizes = {-(-inside // parts) for parts in range(1, inside + 1)} | {1 << n for n in range(inside.bit_length())}
    sizes |= {in_a_node * -(-nodes // parts) for parts in range(1, min(nodes, MOST_NODE_GROUPS) + 1)}
    for size in sorted(sizes):
        local = min(size, in_a_node)
        for tp in (tp for tp in tensor_degrees(model) if local % tp == 0):
            for cp in (cp for cp in range(1, size // tp + 1) if size // tp % cp == 0):
                replicas = size // (tp * cp)
                for fsdp in sorted({1, math.gcd(replicas, max(local // (tp * cp), 1)), replicas}):
                    yield Degrees(replicas // fsdp, fsdp, cp, tp)


def cut(devices: int, in_a_node: int, degrees: Degrees) -> tuple[Degrees, ...]:
    """Like GPUs as stages of these degrees. What is left over of a node, or of all, makes a smaller one."""
    if degrees.devices > in_a_node:
        size = degrees.devices - degrees.devices % in_a_node
        whole = devices
    else:
        size = degrees.devices
        whole = min(devices, in_a_node)
    sizes = [min(size, whole - start) for start in range(0, whole, size)]
    return tuple(degrees.on(own) for own in sizes) * (devices // whole)


class StageTable(NamedTuple):
    """For each count of layers from 0, with the least recompute that fits. Seconds are infinite where none does."""

    remats: Sequence[str]
    fixed: np.ndarray  # the seconds of a forward and a backward pass
    pair: np.ndarray  # and those for each pair of its row
    put_off: np.ndarray  # of the fixed seconds, those of W
    once: np.ndarray  # in a step: gathering the weights, reducing the gradient, and the update


class StagePrices:
    """Of stages on one kind of node."""

    def __init__(self, job: Job, node: Node, count: int, room: float) -> None:
        self._costs = CostModel(job.model, job.dtype, Network([node] * count))
        self._memory = job.memory(count * node.gpus)
        self._room = room
        self.table = functools.cache(self._tabulate)
        self._call_bytes = functools.cache(self._size_of_call)
        self._once = functools.cache(self._price_once)

    def _tabulate(self, degrees: Degrees, tokens: int, position: Position) -> StageTable:
        layers = np.arange(self._costs.shape.layers + 1)
        remats: list[str] = [""]
        fixed, pair, put_off = np.full((3, len(layers)), np.inf)
        for remat in RECIPES:
            strategy = degrees.strategy(1, remat)
            if fitting := self._fitting(range(len(remats), len(layers)), strategy, tokens, position):
                stage = StageStrategy(tuple(range(degrees.devices)), 0, strategy)
                costs = self._costs.own_stage(stage, tokens, position.put_off > 0)
                passes, pairs = pass_seconds(costs, np.array(fitting), position.is_first, position.is_last)
                fixed[fitting] = passes.sum(axis=1)
                pair[fitting] = pairs.sum(axis=1)
                put_off[fitting] = passes[:, WEIGHTS]
                remats += [remat] * len(fitting)
        layer, table = self._once(degrees)
        once = layers * layer + (position.is_first + position.is_last) * table
        return StageTable(remats, fixed, pair, put_off, once)

    def _fitting(self, counts: range, strategy: Strategy, tokens: int, position: Position) -> range:
        """Those of these counts of layers that fit."""

        def peak(layers: int) -> float:
            return stage_memory(self._memory, strategy, tokens, layers, position).peak

        room = self._room - self._call_bytes(tokens)
        if not counts or peak(counts[0]) > room:
            return counts[:0]
        return counts[: bisect.bisect_right(counts, room, lo=1, key=peak)]

    def _size_of_call(self, tokens: int) -> float:
        """The most bytes that a call's packed rows can take, which is under the deepest pipeline."""
        deepest = dataclasses.replace(stage_strategy(1), pp=self._costs.shape.layers)
        return self._memory.tokens(rows_per_call(Bucket(tokens, tokens, deepest), self._memory.data), tokens)

    def _price_once(self, degrees: Degrees) -> tuple[float, float]:
        """For a layer, and for the embedding or the head."""
        shape = self._costs.shape
        network = self._costs.network
        itemsize = self._costs.dtype.itemsize
        grid = np.arange(degrees.devices).reshape(degrees)

        def seconds(copies: np.ndarray, size: float, trained: float) -> float:
            """copies: [groups, members] of devices that each work on the same weights, of `size` bytes"""
            moves = link(*network.gather(copies).max(axis=0)).seconds(size + 4 * trained)
            return moves + UPDATE_BYTES * trained / copies.shape[1] / network.streaming

        of_a_layer = grid.transpose(1, 3, 0, 2).reshape(degrees.fsdp * degrees.tp, -1)
        size = shape.layer_bytes(itemsize, degrees.tp)
        layer = seconds(of_a_layer, size / degrees.fsdp, shape.trained(degrees.tp) / degrees.fsdp)
        table = shape.table / degrees.tp
        return layer, seconds(grid.reshape(-1, degrees.tp).T, itemsize * table, table if shape.trains_head else 0)


def runs_of(nodes: Sequence[Node]) -> list[tuple[Node, range]]:
    """Each run of like nodes, with its devices."""
    runs = []
    start = 0
    for node, run in itertools.groupby(nodes):
        runs.append((node, range(start, start + node.gpus * len(list(run)))))
        start = runs[-1][1].stop
    return runs
