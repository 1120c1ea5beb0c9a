"""The best degrees, micro-batch size, order of nodes, partition and shares for a stack of profiled layers."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.planner.cluster import Cluster, gpus_of, orders
from hotspa_jax.planner.machines import Node
from hotspa_jax.planner.network import Network
from hotspa_jax.planner.partition import BETTER, Partition, Runs, all_runs, balanced, best_shares, time_of
from hotspa_jax.planner.stack_bounds import Bounds
from hotspa_jax.planner.stacks import Degrees, ProfiledStack, StackCosts, Wiring


class Candidate(NamedTuple):
    degrees: Degrees
    nodes: tuple[Node, ...]


@dataclasses.dataclass(frozen=True)
class StackPlan:
    nodes: tuple[Node, ...]
    costs: StackCosts
    partition: Partition

    @property
    def seconds(self) -> float:
        return self.partition.seconds

    @property
    def micro_batches(self) -> list[int]:
        """For each replica. They may hold a few more than the batch has."""
        kinds = zip(self.costs.wiring.replicas, self.partition.rows, strict=True)
        return [rows for _, rows in sorted((member, rows) for kind, rows in kinds for member in kind.members)]

    @property
    def parts(self) -> dict[str, float]:
        """The step's seconds, by what the busiest stage does in them."""
        passes, sends, rows = self.partition.passes.copy(), self.costs.sends, self.partition.rows
        passes[:, :, -1] = 0
        busy = float((passes.sum(axis=2) * rows).max())
        silent, piped = time_of(passes, 0 * sends, rows), time_of(passes, sends, rows)
        return {"layers": busy, "bubble": silent - busy, "sends": piped - silent, "gradients": self.seconds - piped}

    @property
    def memory(self) -> tuple[np.ndarray, np.ndarray]:
        """Each [stages]: bytes of state, and of activations."""
        return self.costs.memory(*runs_of(self.partition.layers))


def runs_of(layers: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    stops = np.cumsum(layers)
    return np.arange(len(layers)), stops - layers, stops


class StackSearch:
    def __init__(self, profiled: ProfiledStack, cluster: Cluster) -> None:
        self._profiled, self._cluster, self._orders = profiled, cluster, orders(cluster)
        self._bounds = Bounds(profiled, self._orders)
        self._network = functools.cache(Network)
        self._wiring = functools.cache(lambda nodes, *degrees: Wiring.of(self._network(nodes), *degrees))

    def degrees(self) -> Iterator[Degrees]:
        """Tensor shards stay inside a node, at degrees that were profiled."""
        gpus, batch = gpus_of(self._cluster), self._profiled.stack.batch
        degrees = set.intersection(*(self._profiled.tensor_degrees(node.gpu.name) for node in self._cluster))
        for tp, pp in itertools.product(sorted(degrees), range(1, len(self._profiled.layers) + 1)):
            if gpus % (tp * pp) == 0 and not any(node.gpus % tp for node in self._cluster):
                dp = gpus // (tp * pp)
                yield from (Degrees(dp, tp, pp, 1 << n) for n in range((batch // dp).bit_length()))

    def candidates(self) -> list[Candidate]:
        return [Candidate(degrees, nodes) for degrees in self.degrees() for nodes in self._orders]

    def costs(self, candidate: Candidate) -> StackCosts:
        return StackCosts(self._profiled, candidate.degrees, self._wiring(candidate.nodes, *candidate.degrees[:3]))

    def quick(self) -> StackPlan | None:
        """A good plan, which `best` may improve by a few percent."""
        return self._survey[0]

    def best(self, below: float = np.inf) -> StackPlan | None:
        """The fastest plan, if that takes less than `below`; otherwise the quick one."""
        best, bounds = self._survey
        below = min(below, best.seconds if best else below)
        for bound, candidate in sorted(bounds, key=lambda pair: pair[0]):
            if bound < BETTER * below and (plan := self.plan(candidate, below)):
                best, below = plan, plan.seconds
        return best

    @functools.cached_property
    def _survey(self) -> tuple[StackPlan | None, list[tuple[float, Candidate]]]:
        """The best of some balanced plans, and a lower bound for each candidate."""
        found: list[tuple[float, Candidate]] = []
        best, below = None, np.inf
        for degrees in sorted(self.degrees(), key=self._bounds.guess):
            bounds = self._bounds.of(degrees, below)
            candidates = [Candidate(degrees, nodes) for nodes in self._orders]
            found += zip(bounds.tolist(), candidates, strict=True)
            if bounds.min() < below and (plan := self.rough_plan(candidates[bounds.argmin()])) and plan.seconds < below:
                best, below = plan, plan.seconds
        return best, found

    def plan(self, candidate: Candidate, below: float = np.inf) -> StackPlan | None:
        costs = self.costs(candidate)
        partition = best_shares(self._fitting(costs), costs.sends, costs.members, costs.rows, below)
        return StackPlan(candidate.nodes, costs, partition) if partition else None

    def rough_plan(self, candidate: Candidate) -> StackPlan | None:
        """With balanced stages, which may not be the best."""
        costs = self.costs(candidate)
        partition = balanced(self._fitting(costs), costs.sends, costs.members, costs.rows)
        return StackPlan(candidate.nodes, costs, partition) if partition else None

    def least_overflow(self) -> tuple[float, Candidate] | None:
        """The least that the fullest GPU of any plan needs, over what it offers."""
        found = []
        for candidate in self.candidates():
            if candidate.degrees.micro_batch == 1:
                costs, least = self.costs(candidate), np.zeros(len(self._profiled.layers) + 1)
                stage, start, stop = all_runs(len(self._profiled.layers), candidate.degrees.pp)
                fill = np.add(*costs.memory(stage, start, stop)) / costs.pools[stage]
                for own in (stage == n for n in range(candidate.degrees.pp)):
                    before, least = least, np.full_like(least, np.inf)
                    np.minimum.at(least, stop[own], np.maximum(before[start[own]], fill[own]))
                found.append((float(least[-1]), candidate))
        return min(found, key=lambda pair: pair[0], default=None)

    def _fitting(self, costs: StackCosts) -> Runs:
        stage, start, stop = all_runs(len(self._profiled.layers), costs.degrees.pp)
        fits = np.add(*costs.memory(stage, start, stop)) <= costs.pools[stage]
        return costs.runs(stage[fits], start[fits], stop[fits])
