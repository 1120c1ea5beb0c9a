"""The objective decides what a record is: a document, a preference pair or a prompt. This reads each as it should."""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from hotspa_jax.data import records
from hotspa_jax.data.fields import BadRecord, show
from hotspa_jax.data.prompts import ANSWERS, PAIR_IDS, pair_of, prompt_of
from hotspa_jax.data.reading import Reading, Report, Trap, Traps
from hotspa_jax.data.token_ids import TOKEN_KEYS
from hotspa_jax.errors import InputError

T = TypeVar("T")
Parse = Callable[[Mapping[str, Any], Reading, Report], T]  # takes what is wanted from a record's fields

# A pair or a prompt needs all keys of one of these.
_NEEDED = {"pairs": (ANSWERS, PAIR_IDS), "prompts": (("prompt",), ("prompt_ids",))}
_NAMED = {
    "pairs": "dpo needs 'chosen' and 'rejected', or 'prompt_ids', 'chosen_ids' and 'rejected_ids'",
    "prompts": "grpo needs 'prompt' or 'prompt_ids'",
}
_PAIR_KEYS = frozenset([*records.KEYS, *ANSWERS, *PAIR_IDS, "question"])


def parse_record(fields: Mapping[str, Any], reading: Reading, report: Report) -> records.Content:
    if reading.kind == "documents":
        return records.content_of(fields, reading, report)
    if not holds_records(fields, reading):
        raise BadRecord(f"the record has {lacking(list(fields), reading, 'keys')}")
    return pair_of(fields, reading, report) if reading.kind == "pairs" else prompt_of(fields, reading, report)


def known_keys(reading: Reading) -> frozenset[str]:
    """Those that have a meaning of their own."""
    if reading.kind == "documents":
        return records.KEYS | {reading.text_key}
    return _PAIR_KEYS if reading.kind == "pairs" else frozenset(["prompt", "prompt_ids"])


def is_read(key: str, reading: Reading) -> bool:
    """All keys beside a prompt go to the reward, but a spreadsheet's spare columns have no name."""
    return (reading.kind == "prompts" and key != "") or key in known_keys(reading)


def holds_records(keys: Collection[str], reading: Reading) -> bool:
    """Whether a table with these columns can hold records of the kind."""
    if reading.kind == "documents":
        return records.holds_documents(keys, reading.text_key)
    return any(all(key in keys for key in needed) for needed in _NEEDED[reading.kind])


def lacking(keys: list[Any], reading: Reading, noun: str) -> str:
    if reading.kind == "documents":
        return records.lacking(reading.text_key, keys, noun)
    return f"the {noun} {', '.join(map(reprlib.repr, keys[:20])) or 'of nothing'}, but {_NAMED[reading.kind]}"


def checked_iterable(documents: Iterable[Any]) -> Iterable[Any]:
    if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
        raise InputError(f"documents should be an iterable of documents, got {show(documents)}")
    return documents


def own_records(
    documents: Iterable[Any], reading: Reading, traps: Traps, parse: Parse[T]
) -> Iterator[tuple[T, int, int]]:
    """A library user's records. A document or a prompt may stand bare. Its index stands for its line."""

    def report(trap: Trap) -> None:
        traps.add(trap, 0, index)

    converted = known_keys(reading).difference(["input_ids", "extras", *TOKEN_KEYS])
    for index, document in enumerate(checked_iterable(documents)):
        try:
            given = document if isinstance(document, Mapping) else _bare(document, reading)
            fields = {key: _as_json(value) if key in converted else value for key, value in given.items()}
            yield parse(fields, reading, report), 0, index
        except BadRecord as error:
            raise InputError(f"documents[{index}]: {error}") from None


def _bare(document: Any, reading: Reading) -> dict[str, Any]:
    if reading.kind == "pairs":
        raise BadRecord(f"should be a record, got {show(document)}; {_NAMED['pairs']}")
    if reading.kind == "documents":
        return {reading.text_key if isinstance(document, str) else "input_ids": document}
    is_chat = isinstance(document, list | tuple) and any(isinstance(item, Mapping) for item in document[:1])
    return {"prompt" if is_chat or isinstance(document, str) else "prompt_ids": document}


def _as_json(value: Any) -> Any:
    """As it would stand in a file. pandas gives arrays for lists and NaN for null, and OpenAI's client models."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
