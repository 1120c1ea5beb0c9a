"""Checks a record's `extras`: the numbers that the caller's own loss receives beside each log-probability."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.data.fields import BadRecord, parsed, show
from hotspa_jax.data.reading import Place, Reading, Report
from hotspa_jax.data.token_ids import attended
from hotspa_jax.errors import InputError

Extras = dict[str, np.ndarray]  # fp32: each one number, or one for each token but the first


class Origin(NamedTuple):
    """Where a document comes from. It is a whole record, or a piece of a long one."""

    source: int
    line: int
    record_tokens: int
    start: int  # in the record
    tokens: int


def extras_of(fields: Mapping[str, Any], reading: Reading, report: Report) -> Extras:
    given = parsed(fields.get("extras"))
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise BadRecord(f"'extras' should map names to numbers, got {show(given)}")
    extras = {name: _numbers(given[name], name) for name in sorted(given)}
    if fields.get("input_ids") is None or fields.get("attention_mask") is None:
        return extras
    kept, padded = attended(fields["attention_mask"])
    unpadded = slice(kept.start, kept.stop - 1)
    return {name: x[unpadded] if x.shape == (padded - 1,) else x for name, x in extras.items()}


def by_document(by_record: Mapping[tuple[int, int], Extras], origins: Iterable[Origin], place: Place) -> list[Extras]:
    """Each document's part of its record's extras. All must have the same names, since one program takes them."""
    documents: list[Extras] = []
    for origin in origins:
        extras = by_record.get((origin.source, origin.line), {})
        if documents and extras.keys() != documents[0].keys():
            problem = f"has the extras {list(extras)}, but the records before it have {list(documents[0])}"
            raise InputError(f"{place(origin.source, origin.line)}: {problem}")
        for name, values in extras.items():
            if values.ndim and len(values) != origin.record_tokens - 1:
                raise InputError(
                    f"{place(origin.source, origin.line)}: extras.{name} has {len(values):,} numbers, but should be "
                    f"one number, or one for each token but the first, which makes {origin.record_tokens - 1:,}"
                )
        own = slice(origin.start, origin.start + origin.tokens - 1)
        documents.append({name: values[own] if values.ndim else values for name, values in extras.items()})
    return documents


def digest_of(documents: Sequence[Extras]) -> str:
    digest = hashlib.sha256()
    for extras in documents:
        for name, values in extras.items():
            digest.update(f"{name!a}{values.shape}".encode() + values.astype("<f4").tobytes())
    return digest.hexdigest()


def _numbers(value: Any, name: str) -> np.ndarray:
    try:
        values = np.asarray(value)
    except ValueError:  # lists of unequal length
        values = np.asarray(None)
    if values.ndim > 1 or not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise BadRecord(f"extras.{name} should be a number or a list of numbers, got {show(value)}")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise BadRecord(f"extras.{name} has {values[~np.isfinite(values)].flat[0]}, but should be finite in fp32")
    return values
