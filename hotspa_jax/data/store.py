"""Holds tokenized documents: in TensorStore arrays in a folder, or in memory."""

import json
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from hotspa_jax import storage
from hotspa_jax.data.encode import Block, Encoder
from hotspa_jax.data.in_place import InPlaceTokens, Span
from hotspa_jax.data.reading import Found
from hotspa_jax.data.records import Record
from hotspa_jax.data.sources import Source
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Location

FORMAT_VERSION = 2
METADATA = "metadata.json"  # written last
_SHARD = 2**22  # tokens in a file, so that a large corpus is not millions of files
_CHUNK = 2**12  # values under one checksum: the least that a read fetches


class Store(Protocol):
    folder: Location | None
    digest: str
    empty: int
    traps: Found
    records: int
    sources: int

    def column(self, name: str, start: int, stop: int) -> np.ndarray:
        """A copy of a range of one field of `Block`."""

    def read(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """These ranges of the tokens, as int32."""

    def trained(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """For the tokens of these ranges, each inside a chat, whether they are trained."""


class MemoryStore:
    folder: Location | None = None
    sources = 1

    def __init__(self, records: Iterable[Record], encoder: Encoder) -> None:
        self._block = Block(*map(np.concatenate, zip(*_aligned(encoder.blocks(records)), strict=True)))
        self.digest = str(encoder.digest)
        self.traps = encoder.traps.found
        self.empty = encoder.empty
        self.records = len(self._block.lengths)

    def column(self, name: str, start: int, stop: int) -> np.ndarray:
        return getattr(self._block, name)[start:stop].copy()

    def read(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        return [self.column("tokens", *span) for span in zip(starts, stops, strict=True)]

    def trained(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        return [self.column("trained", *span) for span in zip(starts, stops, strict=True)]


class FolderStore:
    """A folder of the cache. Only those of the first release are not `sealed` with checksums of their JSON files."""

    def __init__(self, folder: Location, sources: Sequence[Source], sealed: bool = True) -> None:
        self.folder: Location | None = folder
        self.sources = len(sources)
        with self._reading():
            metadata = storage.read_json(folder / METADATA)
            checksum = metadata.pop("checksum", None)
            version = int(metadata["format_version"])
        if version > FORMAT_VERSION and checksum is None:
            raise InputError(
                f"the token cache {folder} has format version {version}, and this hotspa-jax reads up to "
                f"{FORMAT_VERSION}; upgrade it, or set another data.cache_dir"
            )
        with self._reading():
            if sealed:
                _check_seal(folder, metadata, checksum)
            self.digest = str(metadata["digest"])
            self.empty = int(metadata["empty"])
            self.traps: Found = metadata["traps"] if sealed else {}
            self._in_place = InPlaceTokens([Span(*span) for span in metadata["in_place"]] if sealed else [], sources)
            self._columns = {name: _open(folder / name, read=True) for name in Block._fields}
            (self.records,) = self._columns["lengths"].shape

    def column(self, name: str, start: int, stop: int) -> np.ndarray:
        return self._ranges(name, np.array([start]), np.array([stop]))[0]

    def read(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        outside = self._in_place.holds(starts)
        shifts = self._in_place.before(starts[~outside])
        copied = iter(self._ranges("tokens", starts[~outside] - shifts, stops[~outside] - shifts))
        in_place = iter(self._in_place.read(starts[outside], stops[outside]))
        return [next(in_place if there else copied).astype(np.int32) for there in outside]

    def trained(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        return self._ranges("trained", starts, stops)

    def _ranges(self, name: str, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        import tensorstore as ts

        with self._reading():
            with ts.Batch() as batch:  # opens each shard once, and joins neighbouring reads
                ranges = zip(starts.tolist(), stops.tolist(), strict=True)
                reads = [self._columns[name][start:stop].read(batch=batch) for start, stop in ranges]
            return [read.result() for read in reads]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, OSError) as error:
            storage.raise_if_store_failed(self.folder, error)
            raise InputError(
                f"the token cache {self.folder} is damaged or unreadable; delete it, and the next run "
                f"builds it again ({storage.tensor_error(error)})"
            ) from None


def write_store(folder: Location, records: Iterable[Record], encoder: Encoder, vocab_size: int) -> None:
    """Fill `folder` for `FolderStore`. A failure to write is an `OSError`."""
    dtypes = {"tokens": "uint16" if vocab_size <= 2**16 else "uint32", "trained": "bool"}
    columns = [_ColumnWriter(folder / name, dtypes.get(name, "int64")) for name in Block._fields]
    spans: dict[int, Span] = {}
    total = 0
    for block in _aligned(encoder.blocks(records)):
        start = total
        total += len(block.tokens)
        if len(block.sources) and (source := int(block.sources[0])) in encoder.in_place:
            start = spans[source].start if source in spans else start
            spans[source] = Span(source, start, total, encoder.in_place[source])
            block = block._replace(tokens=block.tokens[:0])
        for column, values in zip(columns, block, strict=True):
            column.append(values)
    for column in columns:
        column.finish()
    seal(folder, str(encoder.digest), encoder.empty, encoder.traps.found, list(spans.values()))


def seal(folder: Location, digest: str, empty: int, traps: Found, in_place: list[Span]) -> None:
    """Write metadata.json, with checksums of itself and of the arrays' descriptions. The arrays carry their own."""
    metadata = {
        "format_version": FORMAT_VERSION,
        "digest": digest,
        "empty": empty,
        "traps": traps,
        "in_place": in_place,
        "descriptions": {name: _description_checksum(folder, name) for name in Block._fields},
    }
    text = json.dumps(metadata | {"checksum": _checksum(metadata)})
    if isinstance(folder, storage.Address):
        (folder / METADATA).write_text(text)
        return
    partial = folder / f"metadata.{uuid.uuid4().hex}.partial"  # several hosts may take over an old folder at once
    try:
        partial.write_text(text)
        storage.flush(partial)  # as TensorStore does, so that a power cut cannot leave a hollow cache
        partial.replace(folder / METADATA)
    finally:
        partial.unlink(missing_ok=True)


def _check_seal(folder: Location, metadata: dict[str, Any], checksum: Any) -> None:
    if checksum != _checksum(metadata):
        raise ValueError("metadata.json does not match its checksum")
    for name in Block._fields:
        if metadata["descriptions"][name] != _description_checksum(folder, name):
            raise ValueError(f"{name}/zarr.json does not match its checksum")


def _checksum(metadata: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(metadata).encode())


def _description_checksum(folder: Location, name: str) -> int:
    return zlib.crc32((folder / name / "zarr.json").read_bytes())


def _aligned(blocks: Iterable[Block]) -> Iterator[Block]:
    """Blocks whose `trained` columns, end to end, line up with the tokens as far as the last chat."""
    behind = 0
    for block in blocks:
        if not len(block.trained):
            behind += len(block.tokens)
        while len(block.trained) and behind:
            filler = np.ones(min(behind, _SHARD), bool)
            yield Block(*(column[:0] for column in block))._replace(trained=filler)
            behind -= len(filler)
        yield block


class _ColumnWriter:
    """Appends to an array of unknown length, a whole shard at a time, so that each file is written once."""

    def __init__(self, path: Location, dtype: str) -> None:
        size = _SHARD // 8 if dtype == "int64" else _SHARD
        checked = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
        packed = [checked[0], {"name": "zstd"}, checked[1]] if dtype == "bool" else checked
        sharding = {"chunk_shape": [_CHUNK], "codecs": packed, "index_codecs": checked}
        metadata = {
            "shape": [0],
            "data_type": dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [size]}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        self._path = path
        with _writing(path):
            self._array = _open(path, {"metadata": metadata}, create=True)
        self._shard = np.empty(size, dtype)
        self._filled = 0

    def append(self, values: np.ndarray) -> None:
        while len(values):
            count = min(len(values), len(self._shard) - self._filled)
            self._shard[self._filled : self._filled + count] = values[:count]
            self._filled += count
            values = values[count:]
            if self._filled == len(self._shard):
                self.finish()

    def finish(self) -> None:
        """Write what is held."""
        (start,) = self._array.shape
        with _writing(self._path):
            self._array = self._array.resize(exclusive_max=[start + self._filled]).result()
            self._array[start:].write(self._shard[: self._filled]).result()
        self._filled = 0


def _open(path: Location, extra: dict[str, Any] | None = None, **mode: Any) -> Any:
    import tensorstore as ts

    spec = {
        "driver": "zarr3",
        "kvstore": storage.kvstore(path),
        # By default a chunk of zeros is not written, and a lost chunk reads as zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }
    return ts.open(spec | (extra or {}), context=storage.tensor_context(path), **mode).result()


@contextmanager
def _writing(path: Location) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # TensorStore's one kind of error
        storage.raise_if_store_failed(path, error)
        raise OSError(storage.tensor_error(error)) from None
