"""Holds tokenized documents: in TensorStore arrays in a folder, or in memory."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hotspa_jax import hub
from hotspa_jax.data.encode import Block, Encoder
from hotspa_jax.data.records import Record
from hotspa_jax.errors import InputError

FORMAT_VERSION = 1
_SHARD = 2**22  # values in a file, so that a large corpus is not millions of files
_CHUNK = 2**12  # values under one checksum: the least that a read fetches


class Store(Protocol):
    digest: str
    empty: int

    def column(self, name: str) -> np.ndarray:
        """The whole of one field of `Block`."""

    def read(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """These ranges of the tokens, as int32."""


class MemoryStore:
    def __init__(self, records: Iterable[Record], encoder: Encoder) -> None:
        self._block = Block(*map(np.concatenate, zip(*encoder.blocks(records), strict=True)))
        self.digest, self.empty = encoder.digest, encoder.empty

    def column(self, name: str) -> np.ndarray:
        return getattr(self._block, name)

    def read(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        return [self._block.tokens[start:stop].copy() for start, stop in zip(starts, stops, strict=True)]


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._reading():
            metadata = hub.read_json(folder / "metadata.json")
            version = int(metadata["format_version"])
        if version > FORMAT_VERSION:
            raise InputError(
                f"the token cache {folder} has format version {version}, and this hotspa-jax reads up to "
                f"{FORMAT_VERSION}; upgrade it, or set another data.cache_dir"
            )
        with self._reading():
            self.digest, self.empty = str(metadata["digest"]), int(metadata["empty"])
            self._tokens = _open(folder / "tokens", read=True)

    def column(self, name: str) -> np.ndarray:
        with self._reading():
            return _open(self._folder / name, read=True).read().result()

    def read(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        import tensorstore as ts

        with ts.Batch() as batch:  # opens each shard once, and joins neighbouring reads
            ranges = zip(starts.tolist(), stops.tolist(), strict=True)
            reads = [self._tokens[start:stop].read(batch=batch) for start, stop in ranges]
        with self._reading():
            return [read.result().astype(np.int32) for read in reads]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"the token cache {self._folder} is damaged or unreadable; delete it, and the next run "
                f"builds it again ({_cause(error)})"
            ) from None


def write_store(folder: Path, records: Iterable[Record], encoder: Encoder, vocab_size: int) -> None:
    """Fill `folder` for `FolderStore`. A failure to write is an `OSError`."""
    dtypes = {"tokens": "uint16" if vocab_size <= 2**16 else "uint32"}
    columns = [_ColumnWriter(folder / name, dtypes.get(name, "int64")) for name in Block._fields]
    for block in encoder.blocks(records):
        for column, values in zip(columns, block, strict=True):
            column.append(values)
    for column in columns:
        column.finish()
    with (folder / "metadata.json").open("w") as file:
        json.dump({"format_version": FORMAT_VERSION, "digest": encoder.digest, "empty": encoder.empty}, file)
        file.flush()
        os.fsync(file.fileno())  # as TensorStore does, so that a power cut cannot leave a hollow cache


class _ColumnWriter:
    """Appends to an array of unknown length, a whole shard at a time, so that each file is written once."""

    def __init__(self, path: Path, dtype: str) -> None:
        checked = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        sharding = {"chunk_shape": [_CHUNK], "codecs": checked, "index_codecs": checked}
        metadata = {
            "shape": [0],
            "data_type": dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [_SHARD]}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        with _writing():
            self._array = _open(path, {"metadata": metadata}, create=True)
        self._shard = np.empty(_SHARD, dtype)
        self._filled = 0

    def append(self, values: np.ndarray) -> None:
        while len(values):
            count = min(len(values), _SHARD - self._filled)
            self._shard[self._filled : self._filled + count] = values[:count]
            self._filled += count
            values = values[count:]
            if self._filled == _SHARD:
                self.finish()

    def finish(self) -> None:
        """Write what is held."""
        (start,) = self._array.shape
        with _writing():
            self._array = self._array.resize(exclusive_max=[start + self._filled]).result()
            self._array[start:].write(self._shard[: self._filled]).result()
        self._filled = 0


def _open(path: Path, extra: dict[str, Any] | None = None, **mode: Any) -> Any:
    import tensorstore as ts

    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        # By default a chunk of zeros is not written, and a lost chunk reads as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    return ts.open(spec | (extra or {}), **mode).result()


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # TensorStore's one kind of error
        raise OSError(_cause(error)) from None


def _cause(error: Exception) -> str:
    """A TensorStore message without the specs and source locations that trail it."""
    return re.sub(r" \[[\w .]+='.*", "", str(error), flags=re.DOTALL)
