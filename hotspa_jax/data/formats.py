"""The file formats. A format is a reader: it turns an open file into records, each with its line."""

import ast
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from hotspa_jax.data.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, show

Rows = Iterator[tuple[int, dict[str, Any]]]
Reader = Callable[[BinaryIO, str], Rows]  # takes the file and data.text_key


class BadLine(BadRecord):
    """A part of a file that is no record. Line 0 blames the whole file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def read_json_lines(file: BinaryIO, text_key: str) -> Rows:
    empty = True
    # Lines are cut as bytes: U+2028 in a string ends no line, and a bad byte has a known line.
    for line, raw in enumerate(iter(partial(file.readline, MAX_RECORD_BYTES + 1), b""), 1):
        if text := _decode(raw, line).strip():
            empty = False
            yield line, _parse_object(text, line)
    if empty:
        raise BadLine(0, "the file is empty but for blank lines")


def read_text(file: BinaryIO, text_key: str) -> Rows:
    text = _decode(file.read(MAX_RECORD_BYTES + 1), 0).replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise BadLine(0, "the file is empty but for blank lines")
    if (nul := text.find("\0")) >= 0:
        raise BadLine(text.count("\n", 0, nul) + 1, "a NUL byte: this is binary or UTF-16, not UTF-8 text")
    yield 0, {text_key: text}


def read_python_definitions(file: BinaryIO, text_key: str) -> Rows:
    """Each top-level function and class of a module, with its decorators."""
    source = file.read()
    lines = source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            yield first, {text_key: _decode(b"\n".join(lines[first - 1 : node.end_lineno]), first) + "\n"}


READERS: dict[str, Reader] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json_lines),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".tex"], read_text),
}

# These may well hold the corpus, so they are refused even in a folder, where other files are skipped.
REFUSED: dict[str, str] = {
    **dict.fromkeys(
        [".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz"],
        "compressed files and archives are not read; unpack it",
    ),
    **dict.fromkeys(
        [".parquet", ".arrow", ".feather", ".csv", ".tsv", ".xlsx", ".bin", ".npy", ".npz", ".tfrecord"],
        "tables and binary formats are not read; convert it to JSON Lines",
    ),
}


def _decode(raw: bytes, line: int) -> str:
    if len(raw) > MAX_RECORD_BYTES:
        raise BadLine(line, f"the {'line' if line else 'file'} {TOO_LARGE}")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = (line or 1) + error.object.count(b"\n", 0, error.start)
        problem = f"the byte {error.object[error.start]:#04x} is not UTF-8; save the file as UTF-8 text"
        raise BadLine(line, problem) from None


def _parse_object(text: str, line: int) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}"
    except (ValueError, RecursionError):
        problem = "the JSON is nested too deeply, or has a number of thousands of digits"
    else:
        if isinstance(value, dict):
            return value
        problem = f"should be a JSON object, got {show(value)}"
    raise BadLine(line, f"{problem}; JSON Lines holds one whole object on each line")
