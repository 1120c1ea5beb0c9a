"""Packs documents into rows, and writes a row out as token ids, targets and positions.

Packing sees only lengths, since documents of one length are alike to it. `Numbering` says at the end which is which.
"""

import bisect
import collections
import copy
import heapq
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from hotspa_jax.model.packed import NO_TARGET, PackedRow

Lengths = tuple[int, ...]  # of a row's documents


class Unpacked:
    """The documents of a batch that are in no row yet."""

    def __init__(self, lengths: np.ndarray) -> None:
        distinct, counts = np.unique(lengths, return_counts=True)
        self._lengths: list[int] = distinct.tolist()  # rising, and only those of which a document is left
        self._counts = dict(zip(self._lengths, counts.tolist(), strict=True))

    def copy(self) -> Self:
        other = copy.copy(self)
        other._lengths = self._lengths.copy()
        other._counts = self._counts.copy()
        return other

    @property
    def longest(self) -> int:
        """0 once none is left."""
        return self._lengths[-1] if self._lengths else 0

    @property
    def shortest(self) -> int:
        return self._lengths[0]

    def take_rows(self, row_tokens: int, most: int = sys.maxsize) -> list[Lengths]:
        """The next row, and those after it that would be the same, up to `most` in all."""
        row = self.take_row(row_tokens)
        counts = self._counts
        if not all(map(counts.get, row)):
            return [row]
        uses = {length: row.count(length) for length in set(row)}
        again = min([counts[length] // use for length, use in uses.items()])
        again = min(again, most - 1)
        for length, use in uses.items():
            counts[length] -= again * use
            if not counts[length]:
                del self._lengths[bisect.bisect_left(self._lengths, length)]
        return [row] * (1 + again)

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct lengths, rising, and how many documents have each."""
        return np.array(self._lengths), np.array([self._counts[length] for length in self._lengths])

    def take_row_within(self, room: int, pairs: Mapping[int, float], most_pairs: float) -> tuple[Lengths, float]:
        """As `take_row`, but its documents' `pairs` may add up to `most_pairs` at most. Also return their sum."""
        lengths = self._lengths
        counts = self._counts
        row = []
        spare = most_pairs
        fitting = len(lengths)
        while fitting := bisect.bisect_right(lengths, room, 0, fitting):
            length = lengths[fitting - 1]
            if pairs[length] > spare:
                fitting = bisect.bisect_right(lengths, spare, 0, fitting, key=pairs.__getitem__)
                continue
            row.append(length)
            room -= length
            spare -= pairs[length]
            counts[length] -= 1
            if not counts[length]:
                fitting -= 1
                del lengths[fitting]
        return tuple(row), most_pairs - spare

    def take_row(self, room: int) -> Lengths:
        """First-fit decreasing: the longest document that fits, until none does."""
        lengths = self._lengths
        counts = self._counts
        row = []
        while fitting := bisect.bisect_right(lengths, room):
            length = lengths[fitting - 1]
            row.append(length)
            room -= length
            counts[length] -= 1
            if not counts[length]:
                del lengths[fitting - 1]
        return tuple(row)


def split_rows(
    rows: Sequence[Sequence[int]], count: int, tokens_in: Callable[[Sequence[int]], int] = sum
) -> list[Sequence[int]]:
    """Halve the fullest rows until there are `count`, or each holds one document."""
    if len(rows) >= count:
        return list(rows)
    kept = dict(enumerate(rows))
    numbers = itertools.count(len(rows))
    fullest = [(-tokens_in(row), number) for number, row in kept.items() if len(row) > 1]
    heapq.heapify(fullest)
    while len(kept) < count and fullest:
        row = kept.pop(heapq.heappop(fullest)[1])
        for half in row[::2], row[1::2]:
            number = next(numbers)
            kept[number] = half
            if len(half) > 1:
                heapq.heappush(fullest, (-tokens_in(half), number))
    return list(kept.values())


class Numbering:
    """Gives each place in a row one of the batch's documents of that length, and no document twice."""

    def __init__(self, lengths: np.ndarray, among: np.ndarray | None = None) -> None:
        self.lengths = lengths
        indices = np.arange(len(lengths)) if among is None else among
        self._indices = collections.defaultdict(list)
        for index, length in zip(indices.tolist(), lengths[indices].tolist(), strict=True):
            self._indices[length].append(index)

    def documents_of(self, row: Lengths) -> list[int]:
        return [self._indices[length].pop() for length in row]


def write_row(
    documents: Sequence[np.ndarray],
    row_tokens: int,
    trained: Sequence[np.ndarray | None] | None = None,
    extras: Sequence[Mapping[str, np.ndarray]] = (),
) -> PackedRow:
    """`trained` says of each document which tokens are targets, or None for all but the first.

    `extras` has for each document some named arrays, of one number or of one for each token but the first.
    """
    tokens = np.zeros(row_tokens, np.int32)
    targets = np.full(row_tokens, NO_TARGET, np.int32)
    positions = np.zeros(row_tokens, np.int32)
    laid = {name: np.zeros(row_tokens, values.dtype) for own in extras[:1] for name, values in own.items()}
    start = 0
    for number, (ids, mask) in enumerate(zip(documents, trained or [None] * len(documents), strict=True)):
        stop = start + len(ids)
        tokens[start:stop] = ids
        targets[start : stop - 1] = ids[1:]
        if mask is not None:
            targets[start : stop - 1][~mask[1:]] = NO_TARGET
        positions[start:stop] = np.arange(len(ids))
        for name, field in laid.items():
            field[start : stop - 1] = extras[number][name]
        start = stop
    return PackedRow(tokens, targets, positions, laid)
