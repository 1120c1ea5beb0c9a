"""The best way to share layers among a pipeline's stages, and rows among unlike replicas.

A simulated pipeline takes as long as its slowest chain of passes, and a chain's time is a sum with one term for
each stage. So each chain that a simulation finds is a lower bound on every other partition, and a shortest path
gives that bound for each run of layers that a stage might take. The search strikes out the runs that cannot beat the
best partition so far, tries the most promising of the rest, and branches when that teaches it nothing. It is exact.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.planner.pipeline import critical_paths

BETTER = 1 - 1e-9  # anything closer is a tie
NEAR = 1.03


class Runs(NamedTuple):
    """The runs of layers that stages may take, sorted by stage."""

    stage: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    # [runs, kinds of replica, passes + 1]: each kind of pass, then what the stage spends once, after its last pass
    seconds: np.ndarray

    def only(self, kept: np.ndarray) -> "Runs":
        return Runs(*(field[kept] for field in self))


class Partition(NamedTuple):
    seconds: float
    layers: tuple[int, ...]  # for each stage
    rows: tuple[int, ...]  # for one replica of each kind
    passes: np.ndarray  # [stages, kinds of replica, passes + 1]


@functools.lru_cache(maxsize=256)
def all_runs(layers: int, stages: int, least: int = 1, most: int | None = None) -> tuple[np.ndarray, ...]:
    """The stage, start and stop of each run of `least` to `most` layers that leaves the other stages theirs."""
    most = min(most or layers, layers - least * (stages - 1))
    stage, start, size = np.ogrid[:stages, :layers, : most + 1]
    after, left = stages - 1 - stage, layers - start - size
    fits = (size >= least) & (least * stage <= start) & (start <= most * stage)
    stage, start, size = np.nonzero(fits & (least * after <= left) & (left <= most * after))
    return stage, start, start + size


def time_of(passes: np.ndarray, sends: np.ndarray, rows: Sequence[int]) -> float:
    """passes: as in a Partition. sends: [kinds of replica, stages]."""
    return max(float(critical_paths(passes[None, :, kind], sends[kind], n)[0][0]) for kind, n in enumerate(rows))


def best_partition(runs: Runs, sends: np.ndarray, rows: Sequence[int], below: float = np.inf) -> Partition | None:
    """The fastest partition, or None if none is made of these runs and takes less than `below`."""
    search = _Search(sends, tuple(rows), below)
    search.explore(runs)
    return search.best


def best_shares(
    runs: Runs, sends: np.ndarray, members: Sequence[int], total: int, below: float = np.inf
) -> Partition | None:
    """Also shares `total` rows among replicas, of which each kind has `members`. It climbs from an even share."""
    if len(members) == 1:
        return best_partition(runs, sends, [-(-total // members[0])], below)
    if (chosen := _balance(runs, sends.shape[1])) is None:
        return None
    # Shares that start within NEAR of `below` may yet climb past it.
    best, tried, options = None, set(), [_deal(chosen.seconds, sends, members, total)]
    while options:
        if (rows := options.pop()) not in tried:
            tried.add(rows)
            if found := best_partition(runs, sends, rows, best.seconds if best else NEAR * below):
                best, options = found, [*_neighbours(rows, members, total), _deal(found.passes, sends, members, total)]
    return best if best and best.seconds < BETTER * below else None


def balanced(runs: Runs, sends: np.ndarray, members: Sequence[int], total: int) -> Partition | None:
    """A quick answer: stages that take about equally long."""
    if (chosen := _balance(runs, sends.shape[1])) is None:
        return None
    rows, layers = _deal(chosen.seconds, sends, members, total), tuple((chosen.stop - chosen.start).tolist())
    return Partition(time_of(chosen.seconds, sends, rows), layers, rows, chosen.seconds)


def _balance(runs: Runs, stages: int) -> Runs | None:
    chosen = _shortest(runs, runs.seconds[:, :, :-1].sum(axis=2).max(axis=1) ** 16, stages)
    return None if chosen is None else runs.only(chosen)


def _deal(passes: np.ndarray, sends: np.ndarray, members: Sequence[int], total: int) -> tuple[int, ...]:
    """Rows in turn to the kind of replica that would end soonest."""
    stages = passes[:, :, :-1].sum(axis=2).T + 2 * sends
    rows, once, each = np.ones(len(members), int), stages.sum(axis=1), stages.max(axis=1)
    while rows @ members < total:
        rows[np.argmin(once + rows * each)] += 1
    return tuple(rows.tolist())


def _neighbours(rows: tuple[int, ...], members: Sequence[int], total: int) -> Iterator[tuple[int, ...]]:
    """One kind takes a row more or fewer, and another takes just what is left."""
    for (one, other), change in itertools.product(itertools.permutations(range(len(rows)), 2), (-1, 1)):
        moved = list(rows)
        moved[one], moved[other] = max(rows[one] + change, 1), 0
        moved[other] = max(-((int(np.dot(moved, members)) - total) // members[other]), 1)
        yield tuple(moved)


class _Search:
    def __init__(self, sends: np.ndarray, rows: tuple[int, ...], below: float) -> None:
        self._sends, self._rows, self._below, self._stages = sends, rows, below, sends.shape[1]
        self.best: Partition | None = None
        # Each chain's counts of passes, [stages, kinds of replica, passes + 1], and the seconds of its sends.
        self._chains: dict[bytes, tuple[np.ndarray, float]] = {}

    def explore(self, runs: Runs) -> None:
        while True:
            runs, bounds = self._strike_out(runs)
            if not len(bounds) or (chosen := _shortest(runs, (bounds / bounds.max()) ** 32, self._stages)) is None:
                return
            if not self._learn(runs.only(chosen)):
                break
        # Of the stages that have a choice, take the one that weighs most in the slowest chain: is it shorter or not?
        sizes, stage_of = runs.stop - runs.start, runs.stage
        tried, weights = sizes[chosen], (self._slowest * runs.seconds[chosen]).sum(axis=(1, 2))
        for other in sizes < tried[stage_of], sizes != tried[stage_of]:
            if other.any():
                stage = stage_of[other][weights[stage_of[other]].argmax()]
                for half in other, ~other:
                    self.explore(runs.only(half | (stage_of != stage)))
                return

    def _strike_out(self, runs: Runs) -> tuple[Runs, np.ndarray]:
        """The runs that may still be in a better partition, and a lower bound for each."""
        bounds = _load(runs, np.array(self._rows))
        kept = bounds < BETTER * self._below
        runs, bounds = runs.only(kept), bounds[kept]
        if not self._chains:
            return runs, bounds
        counts, sends = (np.array(column) for column in zip(*self._chains.values(), strict=True))
        terms = np.einsum("crkp,rkp->rc", counts[:, runs.stage], runs.seconds)
        while len(terms):
            bounds = (_through(runs, terms, self._stages) + sends).max(axis=1)
            kept = bounds < BETTER * self._below
            runs, terms, bounds = runs.only(kept), terms[kept], bounds[kept]
            if kept.mean() > 0.9:
                break
        return runs, bounds

    def _learn(self, chosen: Runs) -> bool:
        """Simulate a partition, and each with one stage slowed, whose chains bound that stage. Was any of it news?"""
        slowed = 1 + 0.1 * np.eye(self._stages + 1, self._stages, k=-1)[:, :, None]
        known, slowest = len(self._chains), 0.0
        for kind, rows in enumerate(self._rows):
            cases = chosen.seconds[:, kind] * slowed
            seconds, counts = critical_paths(cases, self._sends[kind], rows)
            for own, sends in zip(counts, seconds - (counts * cases).sum(axis=(1, 2)), strict=True):
                chain = np.zeros(chosen.seconds.shape)
                chain[:, kind] = own
                if (time := float((chain * chosen.seconds).sum() + sends)) > slowest:
                    slowest, self._slowest = time, chain
                if sends > self._chains.get(chain.tobytes(), (chain, -np.inf))[1]:
                    self._chains[chain.tobytes()] = chain, sends
        if slowest < BETTER * self._below:
            self._below = slowest
            self.best = Partition(slowest, tuple((chosen.stop - chosen.start).tolist()), self._rows, chosen.seconds)
            return True
        return len(self._chains) > known


def _load(runs: Runs, rows: np.ndarray) -> np.ndarray:
    """[runs]: what a stage takes if it never waits."""
    return (runs.seconds[:, :, :-1].sum(axis=2) * rows + runs.seconds[:, :, -1]).max(axis=1)


def _through(runs: Runs, terms: np.ndarray, stages: int) -> np.ndarray:
    """terms: [runs, sums] -> the least that each sum can be over the whole partitions that have each run."""
    edges = np.searchsorted(runs.stage, np.arange(stages + 1))
    parts, layers = [slice(*pair) for pair in itertools.pairwise(edges.tolist())], int(runs.stop.max())

    def sweep(parts: list[slice], near: np.ndarray, far: np.ndarray) -> np.ndarray:
        reached, sums = np.zeros((layers + 1, terms.shape[1])), np.empty(terms.shape)
        places = far[:, None] * terms.shape[1] + np.arange(terms.shape[1])  # `at` is far quicker in one dimension
        for part in parts:
            sums[part] = before = reached.take(near[part], axis=0)
            reached.fill(np.inf)
            np.minimum.at(reached.ravel(), places[part].ravel(), (before + terms[part]).ravel())
        return sums

    return sweep(parts, runs.start, runs.stop) + terms + sweep(parts[::-1], runs.stop, runs.start)


def _shortest(runs: Runs, terms: np.ndarray, stages: int) -> np.ndarray | None:
    """[stages]: the runs of the partition with the least sum of `terms`."""
    if not len(terms) or np.isinf((totals := _through(runs, terms[:, None], stages)[:, 0]).min()):
        return None
    chosen, start = [], 0
    for stage in range(stages):
        chosen.append(np.where((runs.stage == stage) & (runs.start == start), totals, np.inf).argmin())
        start = runs.stop[chosen[-1]]
    return np.array(chosen)
