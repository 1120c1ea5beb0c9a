"""Reads the rows of a Parquet file, a few at a time and only the columns that can hold a document."""

import io
from collections.abc import Iterator
from typing import Any

from hotspa_jax.data.records import KEYS, MAX_RECORD_BYTES, TOO_LARGE, BadPart, Rows, lacking, not_utf8, nth_record

_ROWS = 64


def read_parquet(file: io.BufferedReader, text_key: str) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    done = 0
    try:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        schema = table.schema_arrow
        names = schema.names
        columns = [name for name in names if name in (text_key, *KEYS)]
        if twice := [name for name in columns if names.count(name) > 1]:
            raise BadPart(0, f"the table has more than one column {twice[0]!r}")
        if not {text_key, "input_ids", "messages"} & {*columns} and not {"prompt", "completion"} <= {*columns}:
            raise BadPart(0, f"the table has {lacking(text_key, names, 'columns')}")
        nested = [name for name in columns if name != "input_ids" and pa.types.is_nested(schema.field(name).type)]
        for group in range(table.num_row_groups):
            _refuse_by_size(table.metadata.row_group(group), columns, done)
            for batch in table.iter_batches(_ROWS, [group], columns, use_threads=False):
                for fields in _rows(batch, done):
                    done += 1
                    yield nth_record(done), fields | {key: _as_written(fields[key]) for key in nested}
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise BadPart(nth_record(done and done + 1), f"cut off, damaged or not Parquet: {cause!r}") from None
    if not done:
        raise BadPart(0, "the table has no rows")


def _as_written(value: Any) -> Any:
    """A table gives each object all the keys that any has, as nulls: a tool call would gain the others' arguments."""
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _refuse_by_size(group: Any, columns: list[str], done: int) -> None:
    """A page is unpacked whole, so refuse unread a group that the footer shows to be too large for its rows."""
    chunks = map(group.column, range(group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns)
    if size > max(group.num_rows, 1) * MAX_RECORD_BYTES * 1.01:
        which = "the record" if group.num_rows == 1 else f"one of the {group.num_rows} records from here on"
        raise BadPart(nth_record(done + 1), f"{which} {TOO_LARGE}")


def _rows(batch: Any, done: int) -> Iterator[dict[str, Any]]:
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
        yield from _rows(batch.slice(row, 1), done + row)
