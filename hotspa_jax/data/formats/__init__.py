"""The file formats. A format is a reader: it turns an open file into records, each with its line."""

import gzip
import io
import zlib
from collections.abc import Callable
from pathlib import Path

from hotspa_jax.data.fields import BadPart, Rows
from hotspa_jax.data.formats.arrow import read_arrow
from hotspa_jax.data.formats.delimited import read_csv, read_tsv
from hotspa_jax.data.formats.json_files import read_json
from hotspa_jax.data.formats.megatron import read_megatron
from hotspa_jax.data.formats.parquet import read_parquet
from hotspa_jax.data.formats.text import read_text
from hotspa_jax.data.reading import Reading
from hotspa_jax.storage import Location

Reader = Callable[[io.BufferedReader, Reading], Rows]

READERS: dict[str, Reader] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], read_json),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".arrow", ".arrows", ".feather"], read_arrow),
    ".csv": read_csv,
    ".tsv": read_tsv,
    ".bin": read_megatron,
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".tex"], read_text),
}
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"  # what a clone of a dataset holds without Git LFS

# These may well hold the corpus, so they are refused even in a folder, where other files are skipped.
REFUSED: dict[str, str] = {
    **dict.fromkeys(
        [".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz"],
        "archives are not read, nor any compression but gzip and zstd; unpack it",
    ),
    **dict.fromkeys(
        [".xlsx", ".npy", ".npz", ".tfrecord"], "this format is not read; convert it to JSON Lines, CSV or Parquet"
    ),
}


def suffix_of(path: Location) -> str:
    """The suffix that tells the format: .jsonl for a.jsonl.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_rows(file: io.BufferedReader, path: Location, reader: Reader, reading: Reading) -> Rows:
    if file.peek().startswith(_LFS_POINTER):
        raise BadPart(0, "this is Git LFS's pointer to the file, and not its content; run `git lfs pull`")
    # Parquet is compressed inside, though pandas's examples name it a.parquet.gzip.
    if path.suffix.lower() not in COMPRESSED or reader is read_parquet:
        return reader(file, reading)
    if reader in (read_arrow, read_megatron):
        raise BadPart(0, "this format is not read through gzip or zstd; unpack it")
    return _read_compressed(file, "gzip" if path.suffix.lower().startswith(".gz") else "zstd", reader, reading)


def _read_compressed(file: io.BufferedReader, codec: str, reader: Reader, reading: Reading) -> Rows:
    import pyarrow  # the zstandard package takes a file that is cut off for a whole one

    line = 0
    try:
        stream = gzip.open(file) if codec == "gzip" else pyarrow.CompressedInputStream(file, codec)  # noqa: SIM115
        with io.BufferedReader(stream, 2**16) as unpacked:
            for line, fields in reader(unpacked, reading):
                yield line, fields
    except (EOFError, OSError, zlib.error) as error:
        where = "after this record, the" if line else "the"
        raise BadPart(line, f"{where} file is cut off, damaged or not {codec}: {error}") from None
