"""Reads the rows of a Parquet file, a few at a time and only the columns that can hold a document."""

import io
from collections.abc import Iterator
from typing import Any

from hotspa_jax.data.fields import MAX_RECORD_BYTES, TOO_LARGE, BadPart, Rows, nth_record
from hotspa_jax.data.formats.columns import ROWS, chosen_columns, table_rows
from hotspa_jax.data.reading import Reading
from hotspa_jax.errors import RunError

# A page is unpacked whole. One past this size is refused, unless the file itself spends a fair share of that on it.
MAX_PAGE_BYTES = 2 * MAX_RECORD_BYTES
_MAX_PACKING = 16  # text packs to a third or so
_UNPACKED_SIZE = 2  # the numbers of these fields in Parquet's PageHeader
_PACKED_SIZE = 3


def read_parquet(file: io.BufferedReader, reading: Reading) -> Rows:
    return table_rows(_batches(file, reading), "Parquet")


def _batches(file: io.BufferedReader, reading: Reading) -> Iterator[Any]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    columns = chosen_columns(table.schema_arrow.names, reading)
    done = 0
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        if not group.num_rows:
            continue
        largest = _check_pages(file, group, columns, done)
        # Every row of a batch may repeat one value of a dictionary page.
        rows = ROWS if largest * ROWS <= 4 * MAX_RECORD_BYTES else max(4 * MAX_RECORD_BYTES // largest, 1)
        yield from table.iter_batches(rows, [number], columns, use_threads=False)
        done += group.num_rows


def _check_pages(file: io.BufferedReader, group: Any, columns: list[str], done: int) -> int:
    """Refuse an oversized page of a row group by its header, and return the largest page's unpacked size."""
    largest = 0
    for chunk in map(group.column, range(group.num_columns)):
        if not any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
            continue
        for unpacked, packed in _page_sizes(file, chunk):
            if unpacked > group.num_rows * MAX_RECORD_BYTES * 1.01:
                which = "the record" if group.num_rows == 1 else f"one of the {group.num_rows} records from here on"
                raise BadPart(nth_record(done + 1), f"{which} {TOO_LARGE}")
            if unpacked > max(MAX_PAGE_BYTES, _MAX_PACKING * packed):
                raise BadPart(
                    nth_record(done + 1),
                    f"a page of the {group.num_rows:,} records from here on unpacks to {unpacked >> 20:,} MiB, which "
                    f"is past the limit of {MAX_PAGE_BYTES >> 20} MiB; write the file with a smaller row_group_size, "
                    f"and with no record past {MAX_RECORD_BYTES >> 20} MiB",
                )
            largest = max(largest, unpacked)
    return largest


def _page_sizes(file: io.BufferedReader, chunk: Any) -> Iterator[tuple[int, int]]:
    """The unpacked and the packed size of each page of a column chunk. PyArrow does not tell them."""
    place = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < place:
        place = chunk.dictionary_page_offset
    end = place + chunk.total_compressed_size
    while place < end:
        file.seek(place)
        try:
            header = _page_header(file)
            unpacked = header[_UNPACKED_SIZE]
            packed = header[_PACKED_SIZE]
        except RunError:  # the file's store is out of reach
            raise
        except Exception:  # Thrift raises many kinds
            raise OSError(f"no page header at byte {place}") from None
        if packed < 0:
            raise OSError(f"a page of negative size at byte {place}")
        place = file.tell() + packed
        yield unpacked, min(packed, chunk.total_compressed_size)


def _page_header(file: io.BufferedReader) -> dict[int, int]:
    """The integer fields, by their numbers, of the Thrift struct at the file's position."""
    from thrift.protocol.TCompactProtocol import TCompactProtocol
    from thrift.Thrift import TType
    from thrift.transport.TTransport import TFileObjectTransport

    class Protocol(TCompactProtocol):
        readString = TCompactProtocol.readBinary  # statistics are not UTF-8

    protocol = Protocol(TFileObjectTransport(file), string_length_limit=MAX_PAGE_BYTES, container_length_limit=2**16)
    integers: dict[int, int] = {}
    protocol.readStructBegin()
    while True:
        _, kind, number = protocol.readFieldBegin()
        if kind == TType.STOP:
            return integers
        if kind == TType.I32:
            integers[number] = protocol.readI32()
        else:
            protocol.skip(kind)
        protocol.readFieldEnd()
