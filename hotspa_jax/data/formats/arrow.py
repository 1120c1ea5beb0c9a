"""Reads Arrow's stream format, which `datasets` writes, and its file format, which is Feather's too."""

import io
import os
from collections.abc import Iterator
from typing import Any

from hotspa_jax.data.fields import BadPart, Rows
from hotspa_jax.data.formats.columns import ROWS, chosen_columns, table_rows
from hotspa_jax.data.reading import Reading

_FILE_START = b"ARROW1"
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


def read_arrow(file: io.BufferedReader, reading: Reading) -> Rows:
    return table_rows(_batches(file, reading), "Arrow")


def _batches(file: io.BufferedReader, reading: Reading) -> Iterator[Any]:
    import pyarrow as pa

    if file.peek().startswith(_FILE_START):
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        _check_end(file)
        reader = pa.ipc.open_stream(file)
        batches = iter(reader)
    columns = chosen_columns(reader.schema.names, reading)
    for batch in batches:
        batch = batch.select(columns)
        for column in batch.columns:
            column.validate(full=True)  # the reader trusts the file's offsets
        for start in range(0, len(batch), ROWS):
            yield batch.slice(start, ROWS)


def _check_end(file: io.BufferedReader) -> None:
    """PyArrow takes a stream that is cut between two batches for a whole one."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - len(_STREAM_END), 0))
    if file.read() != _STREAM_END:
        raise BadPart(0, "cut off, damaged or not Arrow: it lacks the mark that ends a stream")
    file.seek(0)
