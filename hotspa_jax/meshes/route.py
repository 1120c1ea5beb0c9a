"""The step's route: the strategies' order, their placements and the home layout that move the fewest bytes."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hotspa_jax.meshes.layouts import WeightSpec, home_layout, working_layout
from hotspa_jax.meshes.placement import Placement, device_factors, placements
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.reshard.layout import Layout
from hotspa_jax.reshard.plans import Move, Plan
from hotspa_jax.reshard.transfers import Hosts, count_lacking

BETWEEN_HOSTS = 8  # what a byte between hosts costs, in bytes inside one: about NVLink over InfiniBand
FP32 = np.dtype(np.float32)

Moves = dict[tuple[str, str], Move]  # by ("weight" or "gradient", the weight's name)


@dataclasses.dataclass(frozen=True)
class Route:
    weights: Mapping[str, WeightSpec]
    dtype: np.dtype  # of the working weights; gradients are fp32
    hosts: Hosts
    home: Placement  # master weights are split inside this placement's boxes
    stops: Mapping[Bucket, Placement]  # in the order that they run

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
            moves["gradient", name] = Move(*layouts, FP32, summed=True)
        return moves

    def reduce(self, last: Placement) -> Moves:
        """The step's one reduction, into one holder of each box of the home layout."""
        return {
            ("gradient", name): Move(working_layout(w, last), home.without_copies(), FP32, summed=True)
            for name, w in self.weights.items()
            for home in [home_layout(w, self.home)]
        }

    def spread(self) -> Moves:
        """Gradients to the other holders, for the weights that some factor could not split."""
        homes = {name: home_layout(weight, self.home) for name, weight in self.weights.items()}
        return {("gradient", name): Move(home.without_copies(), home, FP32) for name, home in homes.items()}

    def plans(self) -> list[Plan]:
        """For a step in which no bucket is empty: the move into each stop, then the move home."""
        stops = list(self.stops.values())
        legs = [self.enter(stops[0]), *map(self.switch, stops, stops[1:])]
        moves = [list(leg.values()) for leg in legs]
        moves.append([*self.reduce(stops[-1]).values(), *self.spread().values()])
        return [Plan.of(leg, self.hosts) for leg in moves]


def choose_route(weights: Mapping[str, WeightSpec], dtype: np.dtype, buckets: Sequence[Bucket], hosts: Hosts) -> Route:
    """The cheapest route for a step in which no bucket is empty."""
    factors = device_factors(hosts)
    # Buckets that differ only in recompute or rows share a placement, and so switch for free.
    degrees = list(dict.fromkeys((bucket.strategy.tp, bucket.strategy.pp) for bucket in reversed(buckets)))
    narrow = [placements(factors, tp, pp) for tp, pp in degrees]
    # A stage that will need the embedding under a shorter pipeline may as well hold it from the start.
    fewest = min(pp for _, pp in degrees)
    wide = [[dataclasses.replace(p, end_stages=p.size(p.pp) // fewest) for p in options] for options in narrow]

    costs = _Costs(Counter(weights.values()), dtype.itemsize, hosts)
    routes = (route for options in (narrow, wide) for route in _best_for_each_home(options, costs))
    _, home, path = min(routes, key=lambda route: route[0])
    stops = {
        bucket: placement
        for placement in path
        for bucket in reversed(buckets)
        if (bucket.strategy.tp, bucket.strategy.pp) == (placement.size(placement.tp), placement.size(placement.pp))
    }
    return Route(weights, dtype, hosts, home, stops)


class _Costs:
    """Weighted bytes, from what devices and hosts lack: the planner moves exactly that."""

    def __init__(self, weights: Counter[WeightSpec], itemsize: int, hosts: Hosts) -> None:
        self.weights, self.itemsize = weights, itemsize
        devices = tuple(range(len(hosts)))

        @functools.cache
        def copy(source: Layout, target: Layout) -> int:
            crossing = count_lacking(source, target, hosts) if any(hosts) else 0
            return count_lacking(source, target, devices) + (BETWEEN_HOSTS - 1) * crossing

        @functools.cache
        def elements(here: Placement, there: Placement, from_home: bool = False) -> int:
            origin = home_layout if from_home else working_layout
            return sum(n * copy(origin(w, here), working_layout(w, there)) for w, n in weights.items())

        self._elements = elements

    def enter(self, home: Placement, first: Placement) -> int:
        return self.itemsize * self._elements(home, first, True)

    def switch(self, here: Placement, there: Placement) -> int:
        return self.itemsize * self._elements(here, there) + FP32.itemsize * self._elements(there, here)

    def reduce(self, last: Placement, home: Placement) -> int:
        return FP32.itemsize * self._elements(home, last, True)


def _best_for_each_home(
    options: Sequence[Sequence[Placement]], costs: _Costs
) -> Iterator[tuple[int, Placement, tuple[Placement, ...]]]:
    """Held-Karp over the strategies, each of which may take any of its placements."""
    nodes = [(1 << index, placement) for index, choices in enumerate(options) for placement in choices]
    for _, home in nodes:
        best: dict[tuple[int, Placement], tuple[int, tuple[Placement, ...]]]
        best = {(bit, first): (costs.enter(home, first), (first,)) for bit, first in nodes}
        for _ in options[1:]:
            shorter, best = best, {}
            for (visited, here), (cost, path) in shorter.items():
                for bit, there in nodes:
                    if not visited & bit:
                        key, total = (visited | bit, there), cost + costs.switch(here, there)
                        if key not in best or total < best[key][0]:
                            best[key] = total, (*path, there)
        for cost, path in best.values():
            yield cost + costs.reduce(path[-1], home), home, path
