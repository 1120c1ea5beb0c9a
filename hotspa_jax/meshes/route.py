"""The step's route: the strategies' order, their placements and the home layout that move the fewest bytes."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.meshes.layouts import WeightSpec, home_layout, working_layout
from hotspa_jax.meshes.placement import Placement, device_factors, placements
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.reshard.layout import Layout
from hotspa_jax.reshard.plans import Move, Plan
from hotspa_jax.reshard.transfers import Hosts, count_lacking

BETWEEN_HOSTS = 8  # what a byte between hosts costs, in bytes inside one: about NVLink over InfiniBand
FP32 = np.dtype(np.float32)
HOME = None  # in place of a bucket, at either end of a switch

Moves = dict[tuple[str, str], Move]  # by ("weight" or "gradient", the weight's name)


@dataclasses.dataclass(frozen=True)
class Route:
    weights: Mapping[str, WeightSpec]
    dtype: np.dtype  # of the working weights; gradients are fp32
    hosts: Hosts
    home: Placement  # master weights are split inside this placement's boxes
    stops: Mapping[Bucket, Placement]  # in the order that they run

    @property
    def trained(self) -> dict[str, WeightSpec]:
        """The weights that have gradients."""
        return {name: weight for name, weight in self.weights.items() if weight.trained}

    def enter(self, first: Placement) -> Moves:
        return {
            ("weight", name): Move(home_layout(w, self.home), working_layout(w, first), self.dtype, cast_from=FP32)
            for name, w in self.weights.items()
        }

    def switch(self, here: Placement, there: Placement) -> Moves:
        moves = {}
        for name, weight in self.weights.items():
            layouts = working_layout(weight, here), working_layout(weight, there)
            moves["weight", name] = Move(*layouts, self.dtype)
            if weight.trained:
                moves["gradient", name] = Move(*layouts, FP32, summed=True)
        return moves

    def reduce(self, last: Placement) -> Moves:
        """The step's one reduction, into one holder of each box of the home layout."""
        return {
            ("gradient", name): Move(working_layout(w, last), home.without_copies(), FP32, summed=True)
            for name, w in self.trained.items()
            for home in [home_layout(w, self.home)]
        }

    def spread(self) -> Moves:
        """Gradients to the other holders, for the weights that some factor could not split."""
        homes = {name: home_layout(weight, self.home) for name, weight in self.trained.items()}
        return {("gradient", name): Move(home.without_copies(), home, FP32) for name, home in homes.items()}

    def plans(self) -> list[Plan]:
        """For a step in which no bucket is empty: the move into each stop, then the move home."""
        stops = list(self.stops.values())
        legs = [self.enter(stops[0]), *map(self.switch, stops, stops[1:])]
        moves = [list(leg.values()) for leg in legs]
        moves.append([*self.reduce(stops[-1]).values(), *self.spread().values()])
        return [Plan.of(leg, self.hosts) for leg in moves]


def choose_route(
    weights: Mapping[str, WeightSpec],
    dtype: np.dtype,
    buckets: Sequence[Bucket],
    hosts: Hosts,
    costs: "Costs | None" = None,
) -> Route:
    """The cheapest route for a step in which no bucket is empty. Several choices may share their `costs`."""
    factors = device_factors(hosts)
    # Buckets that differ only in recompute or rows share a placement, and so switch for free.
    alike: dict[tuple[Placement, ...], list[Bucket]] = {}
    for bucket in reversed(buckets):
        alike.setdefault(tuple(placements(factors, bucket.strategy)), []).append(bucket)
    # A stage that will need the embedding under a shorter pipeline may as well hold it from the start.
    fewest = min(bucket.strategy.pp for bucket in buckets)
    wide = [[dataclasses.replace(p, end_stages=p.size(p.pp) // fewest) for p in options] for options in alike]

    costs = costs or Costs(weights, dtype, hosts)
    routes = (route for options in (list(alike), wide) for route in _best_for_each_home(options, costs))
    _, home, path = min(routes, key=lambda route: route[0])
    groups = list(alike.values())
    stops = {bucket: placement for group, placement in path for bucket in groups[group]}
    return Route(weights, dtype, hosts, home, stops)


class Traffic(NamedTuple):
    """Bytes over all devices."""

    received: int
    crossing: int  # between hosts

    @classmethod
    def sum(cls, parts: Iterable[tuple[int, int]]) -> "Traffic":
        return cls(*map(sum, zip((0, 0), *parts, strict=True)))

    @property
    def weighted(self) -> int:
        return self.received + (BETWEEN_HOSTS - 1) * self.crossing


class Costs:
    """Bytes, weighted by link. They count what is lacking, which is what the planner moves."""

    def __init__(self, weights: Mapping[str, WeightSpec], dtype: np.dtype, hosts: Hosts) -> None:
        counts = Counter(weights.values())

        @functools.cache
        def lacking(source: Layout, target: Layout) -> tuple[int, int]:
            return count_lacking(source, target), count_lacking(source, target, hosts) if any(hosts) else 0

        def copy(origin: Callable[..., Layout], here: Placement, there: Placement, gradient: bool) -> Traffic:
            """Summing a gradient from there to here moves the elements that copying it from here to there does."""
            itemsize, parts = (FP32 if gradient else dtype).itemsize, []
            for weight, n in counts.items():
                if weight.trained or not gradient:
                    received, crossing = lacking(origin(weight, here), working_layout(weight, there))
                    parts.append((n * itemsize * received, n * itemsize * crossing))
            return Traffic.sum(parts)

        self._enter = functools.cache(lambda home, first: copy(home_layout, home, first, False))
        self._reduce = functools.cache(lambda last, home: copy(home_layout, home, last, True))
        self._switch = functools.cache(
            lambda a, b: Traffic.sum([copy(working_layout, a, b, False), copy(working_layout, b, a, True)])
        )

    def enter(self, home: Placement, first: Placement) -> int:
        return self._enter(home, first).weighted

    def switch(self, here: Placement, there: Placement) -> int:
        return self._switch(here, there).weighted

    def reduce(self, last: Placement, home: Placement) -> int:
        return self._reduce(last, home).weighted

    def traffic(self, home: Placement, stops: Sequence[Placement]) -> Traffic:
        switches = map(self._switch, stops, stops[1:])
        return Traffic.sum([self._enter(home, stops[0]), *switches, self._reduce(stops[-1], home)])


_Path = tuple[tuple[int, Placement], ...]  # each stop as its strategy's number and its placement


def _best_for_each_home(options: Sequence[Sequence[Placement]], costs: Costs) -> Iterator[tuple[int, Placement, _Path]]:
    """Held-Karp over the strategies, each of which may take any of its placements."""
    nodes = [(group, placement) for group, choices in enumerate(options) for placement in choices]
    hop = [[costs.switch(here, there) if a != b else 0 for b, there in nodes] for a, here in nodes]
    for _, home in nodes:
        # By the set of strategies visited and the last node: the least cost, and its nodes.
        best: dict[tuple[int, int], tuple[int, tuple[int, ...]]]
        best = {(1 << group, n): (costs.enter(home, first), (n,)) for n, (group, first) in enumerate(nodes)}
        for _ in options[1:]:
            shorter, best = best, {}
            for (visited, last), (cost, path) in shorter.items():
                for n, (group, _) in enumerate(nodes):
                    key, total = (visited | 1 << group, n), cost + hop[last][n]
                    if key[0] != visited and (key not in best or total < best[key][0]):
                        best[key] = total, (*path, n)
        for cost, path in best.values():
            yield cost + costs.reduce(nodes[path[-1]][1], home), home, tuple(nodes[n] for n in path)
