"""Group-by and join on integer keys, so that planning has no Python loop over devices or slices."""

import numpy as np


def rank_in_group(keys: np.ndarray) -> np.ndarray:
    """For each item, how many earlier items have its key."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(ordered, ordered)
    return ranks


def count_of(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each key, how many items of `among` have it."""
    ordered = np.sort(among)
    return np.searchsorted(ordered, keys, side="right") - np.searchsorted(ordered, keys)


def pick(keys: np.ndarray, turns: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each key, the index of the item of `among` with that key whose turn it is, round robin."""
    order = np.argsort(among, kind="stable")
    return order[np.searchsorted(among[order], keys) + turns % count_of(keys, among)]


def repeats(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, n) with n < counts[i], as two arrays."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def join(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with left[i] == right[j], as two arrays."""
    order = np.argsort(right, kind="stable")
    index, turn = repeats(count_of(left, right))
    return index, order[np.searchsorted(right[order], left)[index] + turn]
