"""Checks one record and takes its text or token ids, whatever format it came in."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.errors import InputError

MAX_RECORD_BYTES = 64 * 2**20  # twenty times War and Peace
TOO_LARGE = f"is past the limit of {MAX_RECORD_BYTES >> 20} MiB for one record; cut it into documents"


class BadRecord(Exception):
    """A record that cannot be used. Whoever knows its place turns this into an `InputError`."""


class Record(NamedTuple):
    content: str | np.ndarray  # text, or int32 token ids
    source: int  # which of the corpus's files
    line: int  # 0 where the record is the whole file


def content_of(fields: Mapping[str, Any], text_key: str, vocab_size: int) -> str | np.ndarray:
    if "input_ids" in fields:
        return _ids(fields["input_ids"], vocab_size)
    if text_key in fields:
        return _text(fields[text_key], text_key)
    keys = ", ".join(map(reprlib.repr, list(fields)[:20]))
    found = f"its keys are {keys}" if keys else "it is empty"
    raise BadRecord(f"the record has neither {text_key!r} (data.text_key) nor 'input_ids'; {found}")


def own_records(documents: Iterable[Any], text_key: str, vocab_size: int) -> Iterator[Record]:
    """A library user's documents, each a string, token ids or a record. Its index stands for its line."""
    if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
        raise InputError(f"documents should be an iterable of documents, got {show(documents)}")
    for index, document in enumerate(documents):
        if not isinstance(document, Mapping):
            document = {text_key if isinstance(document, str) else "input_ids": document}
        try:
            yield Record(content_of(document, text_key, vocab_size), 0, index)
        except BadRecord as error:
            raise InputError(f"documents[{index}]: {error}") from None


def show(value: Any) -> str:
    """A value as a message quotes it: short, and with null spelled as in a file."""
    return "null" if value is None else reprlib.repr(value)


def _text(text: Any, key: str) -> str:
    if not isinstance(text, str):
        raise BadRecord(f"{key!r} should be text, got {show(text)}")
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"{key!r} has the lone surrogate {text[error.start]!a} at character {error.start + 1}, "
            "which is not text; it is often half of an emoji that was cut"
        ) from None
    if size > MAX_RECORD_BYTES:
        raise BadRecord(f"the text {TOO_LARGE}")
    return text


def _ids(ids: Any, vocab_size: int) -> np.ndarray:
    if hasattr(ids, "__array__"):
        ids = np.asarray(ids).tolist()
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes | bytearray):
        raise BadRecord(f"input_ids should be a list of integers, got {show(ids)}")
    # By type, because NumPy would take true, 1.5 and "1" for 1.
    wrong = {kind for kind in set(map(type, ids)) if kind is not int and not issubclass(kind, np.integer)}
    if wrong:
        index = next(i for i, token in enumerate(ids) if type(token) in wrong)
        raise BadRecord(f"input_ids[{index}] should be an integer, got {show(ids[index])}")
    array = np.array(ids)
    if (outside := np.flatnonzero((array < 0) | (array >= vocab_size))).size:
        raise BadRecord(
            f"input_ids[{outside[0]}] is {show(int(ids[outside[0]]))}, "
            f"but the model's vocabulary of {vocab_size} has ids 0 to {vocab_size - 1}"
        )
    return array.astype(np.int32)
