"""Turns the batches of an Arrow table into records, as they would stand in JSON. Parquet and Arrow files share it."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hotspa_jax.data.fields import MAX_RECORD_BYTES, TOO_LARGE, BadPart, Rows, not_utf8, nth_record
from hotspa_jax.data.kinds import holds_records, is_read, lacking
from hotspa_jax.data.reading import Reading

ROWS = 64  # in one batch


def chosen_columns(names: list[str], reading: Reading) -> list[str]:
    """The columns that bear on a record. The others, such as images, are never read."""
    columns = [name for name in names if is_read(name, reading)]
    if twice := [name for name in columns if names.count(name) > 1]:
        raise BadPart(0, f"the table has more than one column {twice[0]!r}")
    if not holds_records(columns, reading):
        raise BadPart(0, f"the table has {lacking(names, reading, 'columns')}")
    return columns


def table_rows(batches: Iterable[Any], format_name: str) -> Rows:
    import pyarrow as pa

    done = 0
    schema = None
    try:
        for batch in batches:
            if schema is None:
                schema = batch.schema
                converters = _converters(schema)
            for fields in _python_rows(batch, done):
                done += 1
                for name, convert in converters.items():
                    fields[name] = convert(fields[name])
                yield nth_record(done), fields
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadPart(nth_record(done and done + 1), f"cut off, damaged or not {format_name}: {cause!r}") from None
    if not done:
        raise BadPart(0, "the table has no rows")


def _python_rows(batch: Any, done: int) -> Iterator[dict[str, Any]]:
    """All at once, or one by one where one of them may be to blame."""
    place = nth_record(done + 1)
    if batch.nbytes <= MAX_RECORD_BYTES:
        try:
            yield from batch.to_pylist()
            return
        except UnicodeDecodeError as error:
            if len(batch) == 1:
                raise BadPart(place, not_utf8(error)) from None
    elif len(batch) == 1:
        raise BadPart(place, f"the record {TOO_LARGE}")
    for row in range(len(batch)):
        yield from _python_rows(batch.slice(row, 1), done + row)


def _converters(fields: Iterable[Any]) -> dict[str, Callable[[Any], Any]]:
    return {field.name: convert for field in fields if (convert := _converter(field.type))}


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """What turns PyArrow's value of this type into JSON's. None where they are the same."""
    import pyarrow as pa

    if isinstance(kind, pa.JsonType):
        return _from_json
    if pa.types.is_map(kind):  # PyArrow gives a list of pairs
        item = _converter(kind.item_type) or _same
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    if pa.types.is_struct(kind):
        # A struct has all the keys that any row has, as nulls: a tool call would gain the other calls' arguments.
        members = _converters(kind)
        return lambda struct: (
            struct and {key: members.get(key, _same)(value) for key, value in struct.items() if value is not None}
        )
    if hasattr(kind, "value_field") and (element := _converter(kind.value_type)):  # any kind of list
        return lambda values: values and [element(value) for value in values]
    return None


def _from_json(text: str | None) -> Any:
    with contextlib.suppress(ValueError, RecursionError):  # no writer checks that it is JSON
        return None if text is None else json.loads(text)
    return text


def _same(value: Any) -> Any:
    return value
