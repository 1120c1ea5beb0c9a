"""The best chain of buckets for a model, its batches and a cluster."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.config import Config
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.decoder import Architecture
from hotspa_jax.planner.chains import Chain, Link, Pouring
from hotspa_jax.planner.costs import Pricing, shape_of
from hotspa_jax.planner.machines import POOL, Node
from hotspa_jax.planner.memory import Memory, MemoryModel
from hotspa_jax.planner.network import Network
from hotspa_jax.planner.options import Option, find_options, row_sizes, with_strategy
from hotspa_jax.planner.partition import best_shares
from hotspa_jax.planner.prediction import Prediction, predict
from hotspa_jax.planner.rows import cut

MOST_BUCKETS = 4
WORTH_A_BUCKET = 1.01  # each bucket is one more program to compile, so it must gain this much
SPARE = 0.97  # of the pool, since the memory is predicted
FINALISTS = 8  # for each count of buckets
HOPELESS = 1.15  # an estimate this far behind the best prediction gets none of its own


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    model: Architecture
    max_len: int
    batches: Sequence[np.ndarray]  # a sample, each as its documents' lengths

    @property
    def dtype(self) -> np.dtype:
        """Only its size matters."""
        return np.dtype(np.float32 if self.config.precision == "fp32" else np.float16)

    def memory(self, devices: int) -> MemoryModel:
        config = self.config
        return MemoryModel(shape_of(self.model), self.dtype.itemsize, config.optimizer.name, config.data, devices)


@dataclasses.dataclass(frozen=True)
class Plan:
    nodes: tuple[Node, ...]
    prediction: Prediction
    memory: Mapping[Bucket, Memory]

    @property
    def buckets(self) -> list[Bucket]:
        return sorted(self.memory, key=lambda bucket: bucket.max_len)

    @property
    def seconds(self) -> float:
        return self.prediction.seconds

    @property
    def merit(self) -> float:
        return self.seconds * WORTH_A_BUCKET ** len(self.memory)


class Candidate(NamedTuple):
    pricing: Pricing
    chain: Chain


class Search:
    """Over these orders of one cluster's nodes. `room` is a GPU's memory that a plan may fill."""

    def __init__(self, job: Job, orders: Sequence[Sequence[Node]], room: float | None = None) -> None:
        self.job, self.orders, self.memory = job, orders, job.memory(sum(node.gpus for node in orders[0]))
        self.room = room or SPARE * POOL * min(node.gpu.memory for node in orders[0])
        self.plans: dict[tuple[object, ...], Plan] = {}  # every one that has been predicted
        self.predicted: dict[int, Plan] = {}  # by the place of its candidate
        self._fitted = functools.cache(self._fit)

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """By their estimates, the fastest first."""
        job, found = self.job, []
        for nodes in self.orders:
            pricing = Pricing(job.model, job.dtype, Network(nodes))
            if options := self.options(pricing):
                pouring = Pouring(pricing, job.batches, fills_gaps=job.config.dispatch == "by_cost")
                found += [Candidate(pricing, c) for c in pouring.best_chains(options, job.max_len, MOST_BUCKETS)]
        return sorted(found, key=lambda candidate: candidate.chain.seconds)

    def options(self, pricing: Pricing) -> list[Option]:
        return find_options(pricing, self.memory, self.room, row_sizes(self.job.max_len))

    def quick(self) -> Plan | None:
        return self._predict(0) if self.candidates else None

    def best(self, below: float = np.inf) -> Plan | None:
        """The quick plan, if that is far from taking less than `below`."""
        if (plan := self.quick()) and plan.seconds < HOPELESS * below:
            for count in range(1, MOST_BUCKETS + 1):
                places = [n for n, candidate in enumerate(self.candidates) if len(candidate.chain.links) == count]
                for place in places[:FINALISTS]:
                    if count == 1 or self.candidates[place].chain.seconds < HOPELESS * self.ranked()[0].seconds:
                        self._predict(place)
            return self.ranked()[0]
        return plan

    def ranked(self) -> list[Plan]:
        return sorted(self.plans.values(), key=lambda plan: plan.merit)

    def plan(self, pricing: Pricing, buckets: Iterable[Bucket], dispatch: str | None = None) -> Plan:
        """Of any buckets, whether they fit or not."""
        ordered = sorted(buckets, key=lambda bucket: bucket.max_len)
        prediction = predict(pricing, ordered, self.job.batches, dispatch or self.job.config.dispatch)
        return Plan(pricing.network.nodes, prediction, {bucket: self.memory.of(bucket) for bucket in ordered})

    def finish(self, pricing: Pricing, links: Sequence[Link]) -> Plan:
        """Each bucket's best partition and shares. Even stages may yet win, since they nest in each other."""
        even = [dataclasses.replace(link.option.bucket, max_len=link.max_len) for link in links]
        stops = pricing.route(even).stops
        fitted = [self._fitted(pricing, link, b, stops[b]) for link, b in zip(links, even, strict=True)]
        tries = [fitted] + [even] * (len(pricing.network.gpus) == 1 and fitted != even)
        for buckets in tries:
            if (key := (pricing, *buckets)) not in self.plans:
                self.plans[key] = self.plan(pricing, buckets)
        return min((self.plans[pricing, *buckets] for buckets in tries), key=lambda plan: plan.seconds)

    def _predict(self, place: int) -> Plan:
        if place not in self.predicted:
            self.predicted[place] = self.finish(self.candidates[place].pricing, self.candidates[place].chain.links)
        return self.predicted[place]

    def _fit(self, pricing: Pricing, link: Link, bucket: Bucket, placement: Placement) -> Bucket:
        strategy, interleave = bucket.strategy, len(bucket.strategy.chunks)
        rows = pricing.rows(placement, strategy.remat, bucket.row_tokens)
        runs = rows.runs(interleave, link.option.most_layers, link.pairs)
        # A long pipeline's best partition no longer changes with the count of its rows.
        total = int(np.clip(round(link.rows / strategy.fsdp), strategy.dp, 16 * strategy.pp * strategy.dp))
        partition = best_shares(runs, rows.sends, rows.members.tolist(), total)
        assert partition is not None  # the even partition is among the runs
        chunks = cut(np.array(partition.layers), interleave)
        fixed, pair = rows.slowest(chunks)
        speeds = 1 / (fixed + link.pairs * pair)
        shares = np.round(speeds / speeds.min(), 2)[rows.kind_of]
        fitted = with_strategy(bucket, chunks=tuple(map(tuple, chunks.tolist())), shares=tuple(shares.tolist()))
        return fitted if self.memory.of(fitted).peak <= self.room else bucket
