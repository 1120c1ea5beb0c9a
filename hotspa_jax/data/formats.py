"""The file formats. A format is a reader: it turns an open file into records, each with its line."""

import ast
import gzip
import io
import zlib
from collections.abc import Callable
from pathlib import Path

from hotspa_jax.data.json_files import read_json
from hotspa_jax.data.parquet import read_parquet
from hotspa_jax.data.records import EMPTY, MAX_RECORD_BYTES, BadPart, Rows, decode

Reader = Callable[[io.BufferedReader, str], Rows]  # takes the file and data.text_key


def read_text(file: io.BufferedReader, text_key: str) -> Rows:
    text = decode(file.read(MAX_RECORD_BYTES + 1), 0).replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise BadPart(0, EMPTY)
    if (nul := text.find("\0")) >= 0:
        raise BadPart(text.count("\n", 0, nul) + 1, "a NUL byte: this is binary or UTF-16, not UTF-8 text")
    yield 0, {text_key: text}


def read_python_definitions(file: io.BufferedReader, text_key: str) -> Rows:
    """Each top-level function and class of a module, with its decorators."""
    source = file.read()
    lines = source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            yield first, {text_key: decode(b"\n".join(lines[first - 1 : node.end_lineno]), first) + "\n"}


READERS: dict[str, Reader] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".tex"], read_text),
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")

# These may well hold the corpus, so they are refused even in a folder, where other files are skipped.
REFUSED: dict[str, str] = {
    **dict.fromkeys(
        [".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz"],
        "archives are not read, nor any compression but gzip and zstd; unpack it",
    ),
    **dict.fromkeys(
        [".arrow", ".feather", ".csv", ".tsv", ".xlsx", ".bin", ".npy", ".npz", ".tfrecord"],
        "this format is not read; convert it to JSON Lines or Parquet",
    ),
}


def suffix_of(path: Path) -> str:
    """The suffix that tells the format: .jsonl for a.jsonl.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_rows(file: io.BufferedReader, path: Path, reader: Reader, text_key: str) -> Rows:
    # Parquet is compressed inside, though pandas's examples name it a.parquet.gzip.
    if path.suffix.lower() not in COMPRESSED or reader is read_parquet:
        return reader(file, text_key)
    return _read_compressed(file, "gzip" if path.suffix.lower().startswith(".gz") else "zstd", reader, text_key)


def _read_compressed(file: io.BufferedReader, codec: str, reader: Reader, text_key: str) -> Rows:
    import pyarrow  # the zstandard package takes a file that is cut off for a whole one

    line = 0
    try:
        stream = gzip.open(file) if codec == "gzip" else pyarrow.CompressedInputStream(file, codec)  # noqa: SIM115
        with io.BufferedReader(stream, 2**16) as unpacked:
            for line, fields in reader(unpacked, text_key):
                yield line, fields
    except (EOFError, OSError, zlib.error) as error:
        where = "after this record, the" if line else "the"
        raise BadPart(line, f"{where} file is cut off, damaged or not {codec}: {error}") from None
