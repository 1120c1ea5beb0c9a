"""What rows cost a pipeline whose stages each have their own program, devices and degrees."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.costs.network import Network
from hotspa_jax.costs.stages import RowSeconds, StageCosts
from hotspa_jax.meshes.strategy import Bucket, Pipeline, StageStrategy
from hotspa_jax.meshes.timetable import BACKWARD, FORWARD, WEIGHTS
from hotspa_jax.meshes.walk import Entry, Exchange, Handover, finish_times, put_off, walk

LAUNCH_SECONDS = 3e-4  # that a pass or an exchange takes each host that has a part in it


class Simulated(NamedTuple):
    seconds: float
    busy: np.ndarray  # [stages]: the seconds of each one's passes


def pass_seconds(costs: StageCosts, layers: np.ndarray, is_first: bool, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
    """For a stage of each of these counts of layers, each [counts, directions]: the fixed seconds, and those a pair."""
    fixed = np.zeros((len(layers), WEIGHTS + 1))
    pair = np.zeros(fixed.shape)
    ends = is_first * costs.embedding + is_last * costs.head
    fixed[:, [FORWARD, BACKWARD]] = np.outer(layers, costs.layer.max(axis=(0, 1))) + ends.max(axis=(0, 1))
    pair[:, [FORWARD, BACKWARD]] = np.outer(layers, costs.layer_pair.max(axis=(0, 1)))
    fixed[:, WEIGHTS] = layers * costs.weight_gradients
    fixed[:, BACKWARD] -= fixed[:, WEIGHTS]
    return fixed, pair


class StagedCosts:
    """One of a bucket's `pipelines`. A micro-batch is a round of `lockstep` rows.

    `price` takes a stage, the tokens of a row, and whether the stage puts off W.
    """

    def __init__(
        self,
        bucket: Bucket,
        pipeline: Pipeline,
        price: Callable[[StageStrategy, int, bool], StageCosts],
        network: Network,
    ) -> None:
        self.pipeline = pipeline
        self.schedule = bucket.strategy.schedule
        self.lockstep = bucket.strategy.lockstep
        self.widths = bucket.strategy.widths(pipeline)
        delays = zip(pipeline, put_off(self.widths, self.schedule), strict=True)
        self.stages = [price(stage, bucket.row_tokens, delay > 0) for stage, delay in delays]
        self._network = network
        self.exchange_seconds = functools.cache(self._price_exchange)

        passes = [
            pass_seconds(costs, np.array([stage.layers]), stage is pipeline[0], stage is pipeline[-1])
            for stage, costs in zip(pipeline, self.stages, strict=True)
        ]
        self.fixed, self.pair = np.concatenate(passes, axis=1)  # each [stages, directions]

    def simulate(self, pairs: Sequence[float]) -> Simulated:
        """Walk through micro-batches whose fullest rows have these pairs."""
        loads = (np.maximum.reduceat(pairs, range(0, len(pairs), width)) for width in self.widths)
        passes = [self.fixed[n] + np.outer(own, self.pair[n]) for n, own in enumerate(loads)]  # [turns, directions]
        listed = [own.tolist() for own in passes]
        launches = [0] * len(listed)  # of each stage's passes
        exchanges = [0] * len(listed)  # and with the next stage

        def seconds(entry: Entry) -> float:
            if isinstance(entry, Exchange):
                exchanges[entry.stage] += 1
                return self.exchange_seconds(entry.stage, entry.handover)
            launches[entry.stage] += 1
            return listed[entry.stage][entry.turn][entry.direction]

        ends = finish_times(walk(self.widths, len(pairs), self.schedule), len(listed), seconds)
        # Hosts launch ahead of their devices, so they only count where they cannot keep up.
        on_host = self._on_host
        launched = launches @ on_host + exchanges[:-1] @ (on_host[:-1] | on_host[1:])
        return Simulated(max(*ends, LAUNCH_SECONDS * launched.max()), np.array([own.sum() for own in passes]))

    @functools.cached_property
    def _on_host(self) -> np.ndarray:
        """[stages, hosts]: whether a stage has devices there."""
        on_host = np.zeros((len(self.pipeline), len(self._network.nodes)), bool)
        for number, stage in enumerate(self.pipeline):
            on_host[number, np.take(self._network.hosts, stage.devices)] = True
        return on_host

    def slowest(self) -> RowSeconds:
        """What a micro-batch takes the busiest stage, with its exchanges."""
        micro_batches = math.lcm(*self.widths)
        exchanges = np.zeros(len(self.widths))
        for entry in walk(self.widths, micro_batches, "forward"):
            if isinstance(entry, Exchange):
                exchanges[entry.stage : entry.stage + 2] += self.exchange_seconds(entry.stage, entry.handover)
        fixed = self.fixed.sum(axis=1) / self.widths + exchanges / micro_batches
        return RowSeconds(float(fixed.max()), float((self.pair.sum(axis=1) / self.widths).max()))

    def _price_exchange(self, stage: int, handover: Handover) -> float:
        """Links carry both directions at once."""
        upper = self._devices(stage, handover.upper, handover.rows)
        lower = self._devices(stage + 1, handover.lower, handover.rows)
        costs = self.stages[stage]
        size = handover.rows * self.lockstep * costs.tokens * costs.layers.shape.hidden * costs.layers.itemsize
        return self._network.handover_seconds(upper, lower, size)

    def _devices(self, stage: int, first: int, count: int) -> tuple[int, ...]:
        """Those that run these micro-batches of a pass."""
        devices = self.pipeline[stage].devices
        each = len(devices) // self.widths[stage]
        return devices[first * each : (first + count) * each]


def mean_row_seconds(pipelines: Sequence[StagedCosts]) -> RowSeconds:
    """What a micro-batch takes a pipeline of the mean speed."""
    fixed, pair = np.transpose([pipeline.slowest() for pipeline in pipelines])
    return RowSeconds.at_mean_speed(fixed, pair, [1] * len(pipelines))
