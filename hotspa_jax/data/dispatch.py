"""Dispatch: from one batch's lengths to buckets, rows and replicas. A pure function of those lengths."""

import dataclasses
import heapq
import math
from collections.abc import Sequence

import numpy as np

from hotspa_jax.data.packing import Pool, split_rows
from hotspa_jax.data.settings import DataConfig
from hotspa_jax.meshes.strategy import Bucket, Strategy
from hotspa_jax.planner.costs import CostModel

TOKENS_PER_CALL = 2**20  # for each replica: 12 MiB to upload, whether it is filled or not

Rows = list[list[int]]  # each row as its documents' indices in the batch


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A bucket's part of a batch."""

    # For each of the dp x fsdp replicas, in the order that they run. The members of an fsdp group have
    # equally many, so some may be empty.
    replicas: list[Rows]
    seconds: list[float]  # predicted, for each of the dp groups

    @property
    def rows(self) -> int:
        return sum(map(len, self.replicas))

    @property
    def documents(self) -> int:
        return sum(len(row) for rows in self.replicas for row in rows)


Dispatch = dict[Bucket, Assignment]  # the shortest bucket first, and no empty one


def capacity(bucket: Bucket, data: DataConfig) -> int:
    """Rows for each replica that one call can take. Each further call fills and drains a pipeline again."""
    # Packing leaves at most one row half empty.
    most_rows = data.batch_documents or 2 * (data.batch_tokens or 0) // bucket.row_tokens + 1
    shares = bucket.strategy.shares
    worthwhile = max(TOKENS_PER_CALL // bucket.row_tokens, 32 * (bucket.strategy.pp - 1), 1)
    return min(math.ceil(most_rows * max(shares) / sum(shares) / bucket.strategy.fsdp), worthwhile)


def by_length(lengths: np.ndarray, costs: CostModel) -> Dispatch:
    """Each document in the smallest bucket that fits it."""
    buckets = sorted(costs.rows, key=lambda bucket: bucket.max_len)
    chosen, pairs = np.searchsorted([bucket.max_len for bucket in buckets], lengths), costs.pairs(lengths)
    parts = {}
    for number in np.unique(chosen):
        bucket, pool = buckets[number], Pool(lengths, np.flatnonzero(chosen == number))
        parts[bucket] = _assign(_take_rows(pool, bucket, above=0), bucket, lengths, pairs, costs)
    return parts


def by_cost(lengths: np.ndarray, costs: CostModel) -> Dispatch:
    """Fill the gaps of longer buckets with shorter documents, and drop each bucket that does not repay its switch."""
    buckets, pairs = sorted(costs.rows, key=lambda bucket: bucket.max_len), costs.pairs(lengths)
    best = _fill(buckets, lengths, pairs, costs)
    while True:
        fewer = [[other for other in buckets if other != bucket] for bucket in buckets[:-1] if bucket in best]
        tries = [(buckets, best), *((others, _fill(others, lengths, pairs, costs)) for others in fewer)]
        kept, parts = min(tries, key=lambda pair: predicted_seconds(pair[1], costs))
        if parts is best:
            return best
        buckets, best = kept, parts


POLICIES = {"by_length": by_length, "by_cost": by_cost}


def predicted_seconds(parts: Dispatch, costs: CostModel) -> float:
    return sum(max(part.seconds) for part in parts.values()) + costs.switches(list(parts))


def _fill(buckets: Sequence[Bucket], lengths: np.ndarray, pairs: np.ndarray, costs: CostModel) -> Dispatch:
    pool, parts = Pool(lengths, np.arange(len(lengths))), {}
    for bucket, above in zip(buckets[::-1], [b.max_len for b in buckets[-2::-1]] + [0], strict=True):
        if rows := _take_rows(pool, bucket, above):
            parts[bucket] = _assign(rows, bucket, lengths, pairs, costs)
    return dict(reversed(parts.items()))


def _take_rows(pool: Pool, bucket: Bucket, above: int) -> Rows:
    """Rows for every document longer than `above`, and then for every replica that would wait for the others."""
    rows = []
    while pool.longest > above:
        rows.append(pool.take_row(bucket.row_tokens))
    free = _rows_in_the_same_time(len(rows), bucket.strategy)
    while pool.longest and len(rows) < free:
        rows.append(pool.take_row(bucket.row_tokens))
    return rows


def _rows_in_the_same_time(rows: int, strategy: Strategy) -> int:
    turns = [(1 / share, 1, share) for share in strategy.shares]  # when each group would end its next round
    heapq.heapify(turns)
    end = 0.0
    for _ in range(-(-rows // strategy.fsdp)):
        end, rounds, share = turns[0]
        heapq.heapreplace(turns, ((rounds + 1) / share, rounds + 1, share))
    return strategy.fsdp * sum(math.floor(end * share + 1e-9) for share in strategy.shares)


def _assign(rows: Rows, bucket: Bucket, lengths: np.ndarray, pairs: np.ndarray, costs: CostModel) -> Assignment:
    """Deal the costliest rows first, each to the replica that would finish it soonest."""
    strategy, cost = bucket.strategy, costs.rows[bucket]
    fsdp, speeds = strategy.fsdp, np.array(strategy.shares) / np.mean(strategy.shares)
    split_rows(rows, max(strategy.dp, -(-len(rows) // fsdp)) * fsdp, lengths)
    owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    seconds = cost.fixed + cost.pair * np.bincount(owners, pairs[np.concatenate(rows)])
    order = np.argsort(-seconds, kind="stable").tolist()

    # An fsdp group runs in lockstep, so it takes rounds of rows that cost about the same.
    groups: list[list[list[int]]] = [[] for _ in range(strategy.dp)]
    loads = np.zeros(strategy.dp)
    for start in range(0, len(order), fsdp):
        finish = loads + seconds[order[start]] / speeds
        group = finish.argmin()
        loads[group] = finish[group]
        groups[group].append(order[start : start + fsdp])

    replicas = []
    for number, rounds in enumerate(groups):
        if rounds and strategy.pp > 1:
            # A stage waits when its neighbour's row is longer, so costs rise to the middle and fall again.
            loads[number] += (strategy.pp - 1) / len(strategy.chunks) * seconds[rounds[0][0]] / speeds[number]
            rounds = rounds[::2][::-1] + rounds[1::2]
        replicas += [[rows[r[member]] if member < len(r) else [] for r in rounds] for member in range(fsdp)]
    return Assignment(replicas, loads.tolist())
