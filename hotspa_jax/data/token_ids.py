"""Checks a record that is tokenized already: its `input_ids`, and the keys that say which of them are targets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.data.fields import BadRecord, parsed, show

IGNORED = -100  # Transformers' label for a token that is not predicted
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask")  # 1 marks a target
TOKEN_KEYS = ("labels", "attention_mask", "position_ids", "seq_lengths", *LOSS_MASKS)


class Tokens(NamedTuple):
    ids: np.ndarray  # [tokens], int32
    trained: np.ndarray | None = None  # [tokens], whether each is a target; None where all are

    @property
    def size(self) -> int:
        return len(self.ids)


def checked_tokens(fields: Mapping[str, Any], vocab_size: int) -> Tokens:
    """The record's tokens without their padding."""
    ids = _integers(fields["input_ids"], "input_ids")
    given = {key: _integers(fields[key], key) for key in TOKEN_KEYS if fields.get(key) is not None}
    if len(given.pop("seq_lengths", ())) > 1:
        raise _packed("seq_lengths")
    for key, values in given.items():
        if len(values) != len(ids):
            raise BadRecord(f"{key} has {len(values):,} values, but input_ids has {len(ids):,}; they should be as long")

    kept = _unpadded(given["attention_mask"]) if "attention_mask" in given else slice(0, len(ids))
    _check_vocabulary(ids, kept, vocab_size)
    if "position_ids" in given and (np.diff(given["position_ids"][kept]) != 1).any():
        raise _packed("position_ids")
    masks = [_flags(given[key], key) for key in LOSS_MASKS if key in given]
    if "labels" in given:
        masks.append(_labelled(given["labels"], ids, kept))
    trained = np.logical_and.reduce(masks)[kept] if masks else None
    return Tokens(ids[kept].astype(np.int32), trained)


def checked_ids(values: Any, key: str, vocab_size: int) -> np.ndarray:
    ids = _integers(values, key)
    _check_vocabulary(ids, slice(0, len(ids)), vocab_size, key)
    return ids.astype(np.int32)


def attended(attention_mask: Any) -> tuple[slice, int]:
    """The tokens that are not padding, and the count of all."""
    mask = _integers(attention_mask, "attention_mask")
    return _unpadded(mask), len(mask)


def _integers(values: Any, key: str) -> np.ndarray:
    values = np.asarray(values).tolist() if hasattr(values, "__array__") else parsed(values)
    if not isinstance(values, Sequence) or isinstance(values, str | bytes | bytearray):
        raise BadRecord(f"{key} should be a list of integers, got {show(values)}")
    if key.endswith(("_mask", "_masks")):
        allowed: tuple[type, ...] = (int, bool, float)  # `_flags` checks the values
    else:
        allowed = (int,)  # by type, because NumPy would take true, 1.5 and "1" for 1
    wrong = {kind for kind in set(map(type, values)) if kind not in allowed and not issubclass(kind, np.integer)}
    if wrong:
        index = next(index for index, value in enumerate(values) if type(value) in wrong)
        raise BadRecord(f"{key}[{index}] should be an integer, got {show(values[index])}")
    return np.array(values)


def _check_vocabulary(ids: np.ndarray, kept: slice, vocab_size: int, key: str = "input_ids") -> None:
    outside = kept.start + np.flatnonzero((ids[kept] < 0) | (ids[kept] >= vocab_size))
    if outside.size:
        raise BadRecord(
            f"{key}[{outside[0]}] is {show(int(ids[outside[0]]))}, "
            f"but the model's vocabulary of {vocab_size} has ids 0 to {vocab_size - 1}"
        )


def _flags(mask: np.ndarray, key: str) -> np.ndarray:
    wrong = np.flatnonzero((mask != 0) & (mask != 1))
    if wrong.size:
        raise BadRecord(f"{key}[{wrong[0]}] is {mask[wrong[0]]}, but only 0 and 1 are taken")
    return mask == 1


def _unpadded(attention_mask: np.ndarray) -> slice:
    ones = np.flatnonzero(_flags(attention_mask, "attention_mask"))
    if not ones.size:
        return slice(0, 0)
    gaps = np.flatnonzero(np.diff(ones) > 1)
    if gaps.size:
        index = ones[gaps[0]] + 1
        raise BadRecord(f"attention_mask[{index}] is 0 between ones; only padding at either end can be masked")
    return slice(int(ones[0]), int(ones[-1]) + 1)


def _labelled(labels: np.ndarray, ids: np.ndarray, kept: slice) -> np.ndarray:
    labelled = labels != IGNORED
    wrong = kept.start + np.flatnonzero((labelled & (labels != ids))[kept])
    if wrong.size:
        index = wrong[0]
        raise BadRecord(
            f"labels[{index}] is {labels[index]}, but should be {IGNORED} or input_ids[{index}], {ids[index]}; "
            "as in Transformers, labels are not shifted"
        )
    return labelled


def _packed(key: str) -> BadRecord:
    return BadRecord(f"{key} shows several documents packed in one record; give each its own, as training packs them")
