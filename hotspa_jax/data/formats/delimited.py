"""Reads CSV and TSV: a header that names the columns, then a record in each row, quoted as spreadsheets quote."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from hotspa_jax.data.fields import EMPTY, MAX_RECORD_BYTES, BadPart, Rows, decode, parsed
from hotspa_jax.data.formats.columns import chosen_columns
from hotspa_jax.data.kinds import holds_records, known_keys
from hotspa_jax.data.reading import Reading
from hotspa_jax.data.records import DOCUMENT_KEYS

_EXCEL_SEPARATOR = re.compile(r"sep=(.)\s*")
_QUOTING = 'a cell with a separator, a line end or a " stands in quotes, with each " doubled'


def read_csv(file: io.BufferedReader, reading: Reading) -> Rows:
    return _read(file, reading, ",;\t|")


def read_tsv(file: io.BufferedReader, reading: Reading) -> Rows:
    return _read(file, reading, "\t,;|")


def _read(file: io.BufferedReader, reading: Reading, separators: str) -> Rows:
    rows = _rows(_lines(file), reading, separators)
    _, header = next(rows, (0, []))
    names = _column_names(header, reading)
    if not names:
        raise BadPart(0, EMPTY)
    columns = {name: names.index(name) for name in chosen_columns(names, reading)}
    line = 0
    for line, cells in rows:
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise BadPart(line, f"the row has {len(cells)} cells and the header has {len(names)}; {_QUOTING}")
        if cells == header and len(header) > 1:
            raise BadPart(line, "the header is repeated, as when files are joined; name each file in data.files")
        fields: dict[str, Any] = {name: cells[index] or None for name, index in columns.items()}
        yield line, _document(fields, reading.text_key) if reading.kind == "documents" else _with_chats(fields)
    if not line:
        raise BadPart(0, "the table has no rows")


def _document(fields: dict[str, Any], text_key: str) -> dict[str, Any]:
    """An empty cell is a key that the record lacks, but a record with no other document is an empty text."""
    if not any(value for name, value in fields.items() if name == text_key or name in DOCUMENT_KEYS):
        return {text_key: ""}
    if fields.get("completion") and "prompt" in fields:
        fields["prompt"] = _chat_or_text(fields["prompt"] or "")
        if isinstance(fields["prompt"], list):
            fields["completion"] = _chat_or_text(fields["completion"])
    return fields


def _with_chats(fields: dict[str, Any]) -> dict[str, Any]:
    """Of a pair or a prompt."""
    return fields | {key: _chat_or_text(fields[key] or "") for key in ("prompt", "chosen", "rejected") if key in fields}


def _column_names(header: list[str], reading: Reading) -> list[str]:
    """A spreadsheet's headings often have capitals, so `Text` is `text` where no column is spelled so."""
    names = [name.strip() for name in header]
    absent = {key.lower(): key for key in known_keys(reading) if key not in names}
    return [name if name == reading.text_key else absent.get(name.lower(), name) for name in names]


def _chat_or_text(cell: str) -> Any:
    value = parsed(cell)
    is_chat = isinstance(value, list) and value and all(isinstance(item, dict) and "role" in item for item in value)
    return value if is_chat else cell


def _lines(file: io.BufferedReader) -> Iterator[str]:
    # A bad byte is kept for now, so that it can be blamed on its line.
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
            if not line.isascii() or len(line) > MAX_RECORD_BYTES:
                decode(line.encode(errors="surrogateescape"), number)
            if "\0" in line:
                raise BadPart(number, "a NUL byte: this is binary or UTF-16, not UTF-8 text")
            yield line


def _rows(lines: Iterator[str], reading: Reading, separators: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""
    skipped = 0
    for first in lines:
        if named := _EXCEL_SEPARATOR.fullmatch(first):
            separators = named[1]
        elif first.strip(f"{separators} \r\n"):
            break
        skipped += 1
    else:
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    separator = _separator(first, reading, separators)
    spaced = first.count(f"{separator} ") == first.count(separator) > 0  # as typed by hand
    reader = csv.reader(itertools.chain([first], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadPart(line, f"the row is cut off or badly quoted ({error}); {_QUOTING}") from None


def _separator(header: str, reading: Reading, separators: str) -> str:
    """The first that cuts the header into columns that hold documents, or else the one that it has most of."""
    for separator in separators:
        names = _column_names([name.strip().strip('"') for name in header.split(separator)], reading)
        if holds_records(names, reading):
            return separator
    return max(separators, key=header.count)
