"""Reads tokens from the files that hold them, where the cache has only their documents' lengths."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hotspa_jax import storage
from hotspa_jax.data.sources import Source
from hotspa_jax.errors import InputError

REQUESTS = 32  # at a time, to a store


class Span(NamedTuple):
    """The place of one file's tokens among those of all the documents, end to end."""

    source: int
    start: int
    stop: int
    dtype: str


class InPlaceTokens:
    def __init__(self, spans: Sequence[Span], sources: Sequence[Source]) -> None:
        self._spans = spans
        self._sources = sources
        self._stops = np.array([span.stop for span in spans], np.int64)
        self._starts = np.array([*(span.start for span in spans), np.iinfo(np.int64).max])
        self._before = np.cumsum([0, *(span.stop - span.start for span in spans)])

    def holds(self, places: np.ndarray) -> np.ndarray:
        return places >= self._starts[np.searchsorted(self._stops, places, side="right")]

    def before(self, places: np.ndarray) -> np.ndarray:
        """How many of these files' tokens precede each place that lies outside them."""
        return self._before[np.searchsorted(self._stops, places, side="right")]

    def read(self, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """Not through a memory map, which ends the process without a word if the file shrinks."""
        spans = [self._spans[number] for number in np.searchsorted(self._stops, starts, side="right")]
        sources = {self._sources[span.source] for span in spans}
        is_remote = any(isinstance(source.path, storage.Address) for source in sources)
        try:
            with ThreadPoolExecutor(REQUESTS) as pool:
                each = pool.map if is_remote else map
                documents = list(each(self._bytes, spans, starts.tolist(), stops.tolist()))
                list(each(_require_unchanged, sources))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return [np.frombuffer(raw, span.dtype) for raw, span in zip(documents, spans, strict=True)]

    def _bytes(self, span: Span, start: int, stop: int) -> bytes:
        size = np.dtype(span.dtype).itemsize
        return storage.read_range(
            self._sources[span.source].path, (start - span.start) * size, (stop - span.start) * size
        )


def _require_unchanged(source: Source) -> None:
    if (source.path.stat().st_size, storage.version_of(source.path)[0]) != (source.size, source.changed[0]):
        raise InputError(f"{source.path} has changed since this job started, and its tokens are read in place")
