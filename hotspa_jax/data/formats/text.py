"""Reads plain text, where a file is one document, and Python's source, where a definition is."""

import ast
import io

from hotspa_jax.data.fields import EMPTY, MAX_RECORD_BYTES, BadPart, Rows, decode
from hotspa_jax.data.reading import Reading


def read_text(file: io.BufferedReader, reading: Reading) -> Rows:
    text = decode(file.read(MAX_RECORD_BYTES + 1), 0).replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise BadPart(0, EMPTY)
    if (nul := text.find("\0")) >= 0:
        raise BadPart(text.count("\n", 0, nul) + 1, "a NUL byte: this is binary or UTF-16, not UTF-8 text")
    yield 0, {reading.text_key: text}


def read_python_definitions(file: io.BufferedReader, reading: Reading) -> Rows:
    """Each top-level function and class of a module, with its decorators."""
    source = file.read()
    lines = source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            yield first, {reading.text_key: decode(b"\n".join(lines[first - 1 : node.end_lineno]), first) + "\n"}
