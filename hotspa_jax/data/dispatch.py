"""Dispatch: from one batch's lengths to buckets, rows and replicas. A pure function of those lengths."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from hotspa_jax.data.packing import pack
from hotspa_jax.meshes.strategy import Bucket


@dataclasses.dataclass(frozen=True)
class Assignment:
    """A bucket's part of a batch."""

    replicas: list[list[list[int]]]  # for each replica its rows, and for each row its documents' indices

    @property
    def rows(self) -> int:
        return sum(map(len, self.replicas))

    @property
    def documents(self) -> int:
        return sum(len(row) for rows in self.replicas for row in rows)


def dispatch(lengths: np.ndarray, buckets: Sequence[Bucket]) -> dict[Bucket, Assignment]:
    """Each document in the smallest bucket that fits it. `buckets` go shortest first; empty ones are left out."""
    chosen = np.searchsorted([bucket.max_len for bucket in buckets], lengths)
    assignments = {}
    for number in np.unique(chosen):
        bucket, members = buckets[number], np.flatnonzero(chosen == number)
        dp = bucket.strategy.dp
        rows = [members[row].tolist() for row in pack(lengths[members].tolist(), bucket.row_tokens, dp)]
        # Rows cost the same but for attention. Dealt back and forth, each replica gets long and short ones.
        rows.sort(key=lambda row: -int(np.square(lengths[row], dtype=np.int64).sum()))
        replicas: list[list[list[int]]] = [[] for _ in range(dp)]
        for index, row in enumerate(rows):
            lap, place = divmod(index, dp)
            replicas[-1 - place if lap % 2 else place].append(row)
        assignments[bucket] = Assignment(replicas)
    return assignments
