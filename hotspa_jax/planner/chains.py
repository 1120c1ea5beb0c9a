"""A quick estimate of chains of buckets, and a beam search over it, to find the few worth a full prediction.

The estimate pours each batch's tokens, the longest documents first, into one bucket's rows after another.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.planner.costs import Pricing
from hotspa_jax.planner.options import Option

BEAM = 16  # partial chains that go on from each bound
PACKING = 0.995  # the share of a row that documents fill
UNSEEN = 0.02  # the share of steps that a bucket is taken to run in, if it runs in none of the sample


class Part(NamedTuple):
    """A bucket of a chain."""

    option: Option
    max_len: int
    rows: float  # in a step that runs it, over all replicas
    pairs: float  # of a row

    @property
    def bucket(self) -> Bucket:
        return dataclasses.replace(self.option.bucket, max_len=self.max_len)


class Chain(NamedTuple):
    parts: tuple[Part, ...]  # the longest first
    seconds: float

    @property
    def buckets(self) -> list[Bucket]:
        """The shortest first."""
        return [part.bucket for part in reversed(self.parts)]


class _Partial(NamedTuple):
    outlook: float  # its seconds, with the rest of the tokens at the best rate
    parts: tuple[Part, ...]
    seconds: float  # without the move from and to home
    moving: float
    poured: np.ndarray  # [batches] of tokens


class Pouring:
    def __init__(self, pricing: Pricing, batches: Sequence[np.ndarray], fills_gaps: bool) -> None:
        self._pricing, self._fills_gaps = pricing, fills_gaps
        self._batches = [np.sort(lengths)[::-1] for lengths in batches]
        self._totals = np.array([lengths.sum() for lengths in batches])
        self._starts = np.cumsum(self._totals) - self._totals
        # All batches end to end, so that one interpolation serves them all.
        lengths = np.concatenate(self._batches)
        self._tokens, self._pairs = (np.cumsum([0.0, *values]) for values in (lengths, pricing.shape.pairs(lengths)))
        self._documents, self._above = np.arange(len(lengths) + 1.0), functools.cache(self._tokens_above)

    def best_chains(self, options: Sequence[Option], max_len: int, most_buckets: int) -> list[Chain]:
        """For each bound and count of buckets the best few, the fastest first."""
        by_bound = collections.defaultdict(list)
        for option in options:
            by_bound[min(option.bucket.max_len, max_len)].append(option)
        rate = min(option.cost.fixed / _replicas(option) / option.bucket.row_tokens for option in options)
        bounds = sorted(by_bound, reverse=True)
        arrived = collections.defaultdict(list, {(max_len, 0): [_Partial(0, (), 0, 0, 0 * self._totals)]})
        for place, bound in enumerate(bounds):
            table = _Table.of(self._pricing, by_bound[bound])
            for count in range(most_buckets):
                if partials := sorted(arrived[bound, count], key=lambda partial: partial.outlook)[:BEAM]:
                    for lower in [*bounds[place + 1 :] * (count + 1 < most_buckets), 0]:
                        arrived[lower, count + 1] += self._extend(partials, table, bound, lower, rate)
        whole = [partial for count in range(most_buckets) for partial in arrived[0, count + 1]]
        chains = [Chain(partial.parts, partial.outlook + self._pricing.update) for partial in whole]
        return sorted(chains, key=lambda chain: chain.seconds)

    def _extend(self, partials: list[_Partial], table: "_Table", bound: int, lower: int, rate: float) -> list[_Partial]:
        """The best ways to add a bucket for the documents past `lower`. Arrays are [partials, options, batches]."""
        poured = np.array([partial.poured for partial in partials])[:, None]
        needed = np.maximum(self._above(lower) - poured, 0)
        if not needed.any() and partials[0].parts:
            return []
        # No two documents of over half a row share one.
        alone = np.interp(self._starts + self._above(max(lower, bound // 2)), self._tokens, self._documents)
        alone = np.floor(alone - np.interp(self._starts + poured, self._tokens, self._documents) + 0.5)
        alone = alone * (table.tokens < 2 * bound)
        rows = np.maximum(np.ceil(needed / table.tokens / np.where(needed > table.tokens, PACKING, 1)), alone)
        rounds = np.ceil(rows / table.replicas)
        slots = rounds * table.replicas * table.tokens
        taken = np.minimum(slots, self._totals - poured if self._fills_gaps else needed)
        pairs, first = (self._pairs_in(poured, n) for n in (taken, np.minimum(taken, table.tokens)))
        # Rows go round an interleaved pipeline as many at a time as it has stages.
        bubble = np.ceil(rounds / table.stages) * table.stages + (rounds - 1) % table.stages / table.chunks - rounds
        # The costliest row delays every stage, and the whole of its fsdp group.
        mean = np.minimum(pairs / np.maximum(rounds * table.replicas, 1), first)
        busiest = np.maximum((rounds + bubble) * mean + table.delays * (first - mean), table.stages * first)
        runs = rows > 0
        seconds = runs * ((rounds + bubble) * table.fixed + busiest * table.pair + table.stopping)

        spent = np.array([partial.seconds + table.switch_from(partial) for partial in partials]) + seconds.mean(axis=2)
        if not partials[0].parts:  # the sample may lack the longest documents, but training will meet them
            whole = table.fixed + table.pair * self._pricing.shape.pairs(np.array(bound))
            spent += UNSEEN * (table.stages * whole)[:, 0] * ~runs.any(axis=2)
        moving = np.maximum([[partial.moving] for partial in partials], table.moving)
        outlook = spent + moving + rate * (self._totals - poured - taken).mean(axis=2)
        outlook[~runs.any(axis=2) & bool(partials[0].parts)] = np.inf
        found = []
        for n, m in zip(*np.unravel_index(np.argsort(outlook, axis=None)[:BEAM], outlook.shape), strict=True):
            if np.isfinite(outlook[n, m]):
                count = max(rows[n, m].sum(), 1)
                part = Part(table.options[m], bound, count / max(runs[n, m].sum(), 1), pairs[n, m].sum() / count)
                parts, after = (*partials[n].parts, part), poured[n, 0] + taken[n, m]
                found.append(_Partial(outlook[n, m], parts, spent[n, m], moving[n, m], after))
        return found

    def _tokens_above(self, length: int) -> np.ndarray:
        """[batches]: the tokens of longer documents."""
        return np.array([lengths[lengths > length].sum() for lengths in self._batches])

    def _pairs_in(self, start: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        before, after = (np.interp(self._starts + end, self._tokens, self._pairs) for end in (start, start + tokens))
        return after - before


class _Table(NamedTuple):
    """Options as columns, each [options, 1] but for the last two."""

    options: Sequence[Option]
    tokens: np.ndarray
    replicas: np.ndarray
    stages: np.ndarray
    chunks: np.ndarray
    delays: np.ndarray
    fixed: np.ndarray
    pair: np.ndarray
    stopping: np.ndarray
    moving: np.ndarray  # [options]
    splits: np.ndarray  # [options, 4]

    @classmethod
    def of(cls, pricing: Pricing, options: Sequence[Option]) -> "_Table":
        def columns(option: Option) -> tuple[float, ...]:
            strategy = option.bucket.strategy
            waits = strategy.pp, len(strategy.chunks), strategy.pp - 1 + (1 - 1 / strategy.fsdp) / 2
            return option.bucket.row_tokens, _replicas(option), *waits, *option.cost, pricing.stopping(option.placement)

        moving, splits = np.array([option.moving for option in options]), np.array(list(map(_splits, options)))
        return cls(options, *np.array(list(map(columns, options))).T[..., None], moving, splits)  # type: ignore[call-arg]

    def switch_from(self, partial: _Partial) -> np.ndarray:
        """[options]: a switch is free where one strategy's shards nest in the other's, and dearer the less they do."""
        if not partial.parts:
            return np.zeros(len(self.options))
        last = partial.parts[-1].option
        before, after = np.array(_splits(last)), self.splits
        finest = np.maximum(before[:3].prod(), after[:, :3].prod(axis=1))
        shared = finest / np.lcm(before[:3], after[:, :3]).prod(axis=1)
        # Chunks of two pipelines nest only if they are cut alike, or if one is no pipeline.
        unlike = (before[3] != after[:, 3]) | ((before[3] > 1) & (before[1] != after[:, 1]))
        shared = np.where(unlike & (before[1] > 1) & (after[:, 1] > 1), shared / 2, shared)
        return (1 - shared) * np.maximum(np.minimum(last.moving, self.moving), self.stopping[:, 0])


def _replicas(option: Option) -> int:
    return option.bucket.strategy.dp * option.bucket.strategy.fsdp


def _splits(option: Option) -> tuple[int, ...]:
    strategy = option.bucket.strategy
    return strategy.tp, strategy.pp, strategy.fsdp, len(strategy.chunks)
