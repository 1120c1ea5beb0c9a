"""Cuts the shuffled stream of document numbers into batches, and prepares them ahead of the step."""

import atexit
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from hotspa_jax.config import DataConfig
from hotspa_jax.data.mixture import Mixture

T = TypeVar("T")

_PREFETCH = 2  # batches
_BLOCK = 4096  # document numbers drawn at a time
_STREAMS: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Batch:
    numbers: np.ndarray  # [documents]
    end: int  # the stream's position after this batch: all that a resumed run needs


class Batches:
    """The epochs of a corpus as one stream. An epoch has as many positions as there are documents.

    Without the corpus's `mixture`, each document stands once in each epoch, whatever the weights.
    """

    def __init__(
        self, lengths: np.ndarray, config: DataConfig, *, seed: int, epochs: int | None, mixture: Mixture | None = None
    ) -> None:
        self._lengths = np.asarray(lengths)
        self._config = config
        self._epochs = epochs
        self._mixture = mixture or Mixture((len(lengths),))
        self._seed = seed if config.shuffle else None

    def count(self) -> int:
        """The number of batches in all epochs."""
        if self._epochs is None:
            raise ValueError("without epochs, the batches never end")
        if self._config.batch_documents:
            return -(-self._epochs * len(self._lengths) // self._config.batch_documents)
        return sum(1 for _ in self.at(0))

    def stream(self, position: int, prepare: Callable[[Batch], T]) -> Generator[T, None, None]:
        """`prepare` of each batch from `position` on, run ahead in a thread that `close()` stops."""
        stream = _run_ahead(_Prepared(self.at, position, prepare))
        _STREAMS.add(stream)
        return stream

    def at(self, position: int) -> Iterator[Batch]:
        """The batches from `position` on."""
        by_tokens = self._config.batch_tokens is not None
        budget = self._config.batch_tokens or self._config.batch_documents
        pending = np.empty(0, np.int64)
        for block in self._blocks(position):
            pending = np.concatenate([pending, block])
            costs = self._lengths[pending] if by_tokens else np.ones_like(pending)
            spent = np.concatenate([[0], np.cumsum(costs)])
            # For a batch that starts at each index, where it stops.
            fits = np.searchsorted(spent, spent[:-1] + budget, side="right") - 1
            start = 0
            # A batch that reaches the end of `pending` waits: the next block may add to it.
            while (stop := max(int(fits[start]), start + 1)) < len(pending):
                yield Batch(pending[start:stop], position + stop)
                start = stop
            pending = pending[start:]
            position = position + start
        if len(pending):
            yield Batch(pending, position + len(pending))

    def _blocks(self, position: int) -> Iterator[np.ndarray]:
        """The stream's document numbers from `position` on."""
        end = sys.maxsize if self._epochs is None else self._epochs * len(self._lengths)
        block = min(_BLOCK, self._mixture.block)
        for start in range(position, end, block):
            yield self._mixture.numbers(start, min(start + block, end), self._seed)


class _Prepared(Generic[T]):
    """Prepared batches as the checkpointable iterator that Grain's prefetch takes."""

    _batches: Iterator[Batch]

    def __init__(self, batches: Callable[[int], Iterator[Batch]], position: int, prepare: Callable[[Batch], T]) -> None:
        self._batches_from = batches
        self._prepare = prepare
        self.set_state({"position": position})

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        batch = next(self._batches)
        self._position = batch.end
        return self._prepare(batch)

    def get_state(self) -> dict[str, Any]:
        return {"position": self._position}

    def set_state(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
        self._batches = self._batches_from(self._position)


def _run_ahead(prepared: _Prepared[T]) -> Generator[T, None, None]:
    from grain.experimental import ThreadPrefetchDatasetIterator

    with closing(ThreadPrefetchDatasetIterator(prepared, _PREFETCH)) as ahead:
        yield from ahead


@atexit.register
def _close_streams() -> None:
    """Grain's iterator prints errors when it is closed late in shutdown, as one that was left open is."""
    for stream in list(_STREAMS):
        stream.close()
