"""Reads Megatron's indexed dataset: a .bin of tokens, and an .idx that cuts it into sequences and documents.

The .idx holds a header, then each sequence's length as int32, each sequence's first byte in the .bin as int64, and
each document's first sequence as int64, followed by the count of sequences.
"""

import io
import struct
from pathlib import Path

import numpy as np

from hotspa_jax import storage
from hotspa_jax.data.fields import BadPart, InPlace, Rows, nth_record
from hotspa_jax.data.reading import Reading

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the code of the dtype, the sizes of the arrays
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_DOCUMENTS = 2**16  # taken from the index at a time
_TOKENS = 2**22  # read at a time


def index_of(tokens: storage.Location) -> storage.Location:
    return tokens.with_suffix(".idx")


def read_megatron(file: io.BufferedReader, reading: Reading) -> Rows:
    """Runs of documents. A document's sequences, as `--split-sentences` makes them, are joined."""
    path = storage.locate(file.name)
    index = _Index(storage.local_copy(index_of(path)))
    size = path.stat().st_size
    if size != index.bytes:
        raise BadPart(0, f"it has {size:,} bytes, but its index lists {index.bytes:,}; is it cut off, or another's?")
    for first in range(0, index.documents, _DOCUMENTS):
        edges = index.edges(first, min(first + _DOCUMENTS, index.documents), file.tell())
        start = 0
        while start < len(edges) - 1:
            stop = max(int(np.searchsorted(edges, edges[start] + _TOKENS, side="right")) - 1, start + 1)
            raw = file.read(int(edges[stop] - edges[start]) * index.dtype.itemsize)
            lines = -np.arange(first + start + 1, first + stop + 1)
            run = InPlace(np.frombuffer(raw, index.dtype), np.diff(edges[start : stop + 1]), lines)
            yield nth_record(first + start + 1), run
            start = stop


class _Index:
    def __init__(self, path: Path) -> None:
        self._name = path.name
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
        if not header.startswith(_MAGIC) or len(header) < _HEADER.size:
            raise self._error("is cut off, or is not Megatron's memory-mapped index")
        _, version, code, sequences, starts = _HEADER.unpack(header)
        if version != 1:
            raise self._error(f"has version {version}, and only 1 is read")
        if code not in _DTYPES:
            raise self._error(f"has the dtype code {code}, which is not that of an integer")
        # A multimodal index has one more byte for each sequence, which says whether it is text.
        if path.stat().st_size != _HEADER.size + 12 * sequences + 8 * starts:
            raise self._error("is cut off, damaged or multimodal: its size does not fit its header")
        if not sequences:
            raise self._error("lists no sequences")
        self.dtype = np.dtype(_DTYPES[code])
        self.documents = starts - 1
        arrays = np.asarray(np.memmap(path, np.uint8, "r", _HEADER.size))
        self._lengths = arrays[: 4 * sequences].view("<i4")
        self._pointers = arrays[4 * sequences : 12 * sequences].view("<i8")
        self._starts = arrays[12 * sequences :].view("<i8")
        if starts < 2 or self._starts[0] != 0 or self._starts[-1] != sequences:
            raise self._error("has sequences that are in no document; the writer must call end_document")
        self.bytes = int(self._pointers[-1]) + int(self._lengths[-1]) * self.dtype.itemsize

    def edges(self, first: int, stop: int, place: int) -> np.ndarray:
        """Where these documents start and end, in tokens from the byte `place`, where the first must start."""
        starts = self._starts[first : stop + 1]
        if (np.diff(starts) < 0).any() or starts[-1] > len(self._lengths):
            raise self._error("is damaged: its documents are out of order")
        lengths = self._lengths[starts[0] : starts[-1]]
        edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        places = place + edges * self.dtype.itemsize
        if (
            (lengths < 0).any()
            or places[-1] > self.bytes
            or (places[:-1] != self._pointers[starts[0] : starts[-1]]).any()
        ):
            raise self._error("is damaged: its lengths and its pointers disagree")
        return edges[starts - starts[0]]

    def _error(self, problem: str) -> BadPart:
        return BadPart(0, f"its index, {self._name}, {problem}")
