"""Packs documents into rows, and writes a row out as token ids, targets and positions."""

import bisect
import heapq
from collections.abc import Sequence

import numpy as np

NO_TARGET = -1


def pack(lengths: Sequence[int], row_tokens: int, min_rows: int = 1) -> list[list[int]]:
    """Indices into `lengths`, as few rows as best-fit decreasing finds, or `min_rows` if documents allow."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free slots, row), sorted
    for index in longest_first:
        place = bisect.bisect_left(gaps, (lengths[index], 0))
        if place < len(gaps):
            free, row = gaps.pop(place)
        else:
            free, row = row_tokens, len(rows)
            rows.append([])
        rows[row].append(index)
        bisect.insort(gaps, (free - lengths[index], row))

    # Too few rows would leave replicas idle, so halve the fullest that can be halved.
    while len(rows) < min(min_rows, len(lengths)):
        fullest = max((row for row in rows if len(row) > 1), key=lambda row: sum(lengths[i] for i in row))
        rows.remove(fullest)
        rows += [[fullest[i] for i in half] for half in deal([lengths[i] for i in fullest], 2)]
    return rows


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Indices into `costs`: the costliest first, each to the hand that holds least so far."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [(0.0, hand) for hand in range(hands)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + costs[index], hand))
        dealt[hand].append(index)
    return dealt


def write_row(documents: Sequence[np.ndarray], row_tokens: int) -> np.ndarray:
    """[3, row_tokens]: ids, targets and positions. A slot of padding is a document with no target."""
    row = np.zeros((3, row_tokens), np.int32)
    row[1], start = NO_TARGET, 0
    for ids in documents:
        stop = start + len(ids)
        row[0, start:stop], row[1, start : stop - 1], row[2, start:stop] = ids, ids[1:], np.arange(len(ids))
        start = stop
    return row
