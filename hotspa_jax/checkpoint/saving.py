"""A save in flight: written by a thread while training goes on, and finished before Python exits."""

import collections
import concurrent.futures.thread  # noqa: F401 (its exit hook must be older than ours, so that it runs later)
import dataclasses
import functools
import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hotspa_jax import storage
from hotspa_jax._compat import before_threads_end
from hotspa_jax.checkpoint import arrays
from hotspa_jax.checkpoint.array_folder import Draft
from hotspa_jax.checkpoint.folder import FolderLock
from hotspa_jax.checkpoint.tiles import DeviceTile, HostTile, StoredTensor, own_tiles, to_host
from hotspa_jax.distributed import peers
from hotspa_jax.errors import RunError
from hotspa_jax.meshes.home import HomeTensor, Value
from hotspa_jax.step.hardware import Hardware

log = logging.getLogger("hotspa_jax")
# Python 3.12.0 to 3.12.2 start no thread once the main one has ended, and a store's client starts them as it goes.
FINISHES_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)
BATCH_BYTES = 2**30  # of tiles that are written together
_numbers = itertools.count()
_in_flight: set["Save"] = set()


@dataclasses.dataclass
class Contents:
    """What a save puts in one folder."""

    draft: Draft
    tensors: Mapping[str, HomeTensor]
    manifest: Mapping[str, Any]
    stored: list[StoredTensor] = dataclasses.field(default_factory=list)  # the save fills it


class Save:
    """Folders of arrays being written. All processes make one, with the same calls.

    Making it takes this process's tiles of `values` to the host, after which the caller may donate them. Where they
    are more than `host_bytes`, it waits for the first to be written before it takes the last.

    Once all processes have written, process 0 calls `before`, commits the folders in order, and calls `after`. A save
    keeps the folder's `lock` alive until it ends, so it holds the folder even if its Trainer is dropped.
    """

    def __init__(
        self,
        folders: Sequence[Contents],
        values: Mapping[str, Value],
        hardware: Hardware,
        host_bytes: float,
        lock: FolderLock | None,
        before: Callable[[], None] = lambda: None,
        after: Callable[[], None] = lambda: None,
        outlook: str = "",
    ) -> None:
        _finish_at_exit()
        self._folders = folders
        self._before = before
        self._after = after
        self._outlook = outlook  # what a failure means for the run
        self._channel = f"save-{next(_numbers)}"
        self._failure = ""
        self._lock = lock
        self._backlog = _Backlog(host_bytes)
        # A daemon, because after another process's failure it waits for that process for ever.
        self._thread = threading.Thread(target=self._finish, daemon=True)
        _in_flight.add(self)
        self._thread.start()
        try:
            for folder in folders:
                for batch in _batches(_tiles(folder, values, hardware), min(BATCH_BYTES, host_bytes / 4)):
                    self._backlog.add(folder.draft, batch)
        except BaseException:
            self._backlog.close(is_whole=False)
            raise
        self._backlog.close(is_whole=True)

    def done(self, seconds: float) -> bool:
        """Whether the folders are in place. If the save failed on any process, all raise a RunError."""
        self._thread.join(seconds)
        # A process reports "" while it writes, its error if it failed, and nothing once it is done.
        news = peers.exchange("" if self._thread.is_alive() else (self._failure or None))
        if failure := next(filter(None, news.values()), None):
            _in_flight.discard(self)
            raise RunError(failure)
        return not news

    def _finish(self) -> None:
        try:
            writer = functools.cache(lambda draft: arrays.Writer(draft.state, peers.rank()))
            self._backlog.drain(lambda draft, tiles: writer(draft).write(tiles))
            shares = peers.exchange([folder.draft.seal_share() for folder in self._folders], self._channel)
            if peers.rank() == 0:
                self._before()
                for number, folder in enumerate(self._folders):
                    files = {process: share[number] for process, share in shares.items()}
                    folder.draft.commit(folder.stored, files, folder.manifest)
                self._after()
        except Exception as error:
            path = self._folders[-1].draft.path
            self._failure = f"cannot write the checkpoint {path}: {_cause(error)}{self._outlook}"
        else:
            _in_flight.discard(self)
        finally:
            self._lock = None


class _Backlog:
    """The tiles that are on the host and not yet written. One thread adds them, and another drains them."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._batches: collections.deque[tuple[Draft, list[HostTile], int]] = collections.deque()
        self._is_whole: bool | None = None  # None until it is closed
        self._is_abandoned = False
        self._changed = threading.Condition()

    def add(self, draft: Draft, tiles: Sequence[DeviceTile]) -> None:
        size = sum(tile.data.nbytes for tile in tiles)
        with self._changed:
            self._changed.wait_for(lambda: not self._bytes or self._bytes + size <= self._most_bytes)
        on_host = [] if self._is_abandoned else to_host(tiles)
        with self._changed:
            if not self._is_abandoned:
                self._batches.append((draft, on_host, size))
                self._bytes += size
                self._changed.notify_all()

    def close(self, is_whole: bool) -> None:
        with self._changed:
            self._is_whole = is_whole
            self._changed.notify_all()

    def drain(self, write: Callable[[Draft, list[HostTile]], None]) -> None:
        """Until it is closed. After a failure the rest is dropped, since every process must pass all its tiles."""
        try:
            while self._has_more():
                draft, tiles, size = self._batches.popleft()
                write(draft, tiles)
                tiles.clear()
                with self._changed:
                    self._bytes -= size
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._is_abandoned = True
                self._batches.clear()
                self._bytes = 0
                self._changed.notify_all()

    def _has_more(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._batches or self._is_whole is not None)
            if self._is_whole is False:
                raise RunError("it was interrupted")
            return bool(self._batches)


def _tiles(folder: Contents, values: Mapping[str, Value], hardware: Hardware) -> Iterator[DeviceTile]:
    for name, tensor in folder.tensors.items():
        stored, tiles = own_tiles(name, values[name], tensor, hardware)
        folder.stored.append(stored)
        yield from tiles


def _batches(tiles: Iterator[DeviceTile], most_bytes: float) -> Iterator[list[DeviceTile]]:
    """A larger tile is a batch of its own."""
    batch: list[DeviceTile] = []
    size = 0
    for tile in tiles:
        if batch and size + tile.data.nbytes > most_bytes:
            yield batch
            batch = []
            size = 0
        batch.append(tile)
        size += tile.data.nbytes
    if batch:
        yield batch


def finish_saves() -> None:
    """Wait for the saves that nobody else may wait for, such as a dropped Trainer's."""
    for save in list(_in_flight):
        save._thread.join()
        _in_flight.discard(save)
        if save._failure:
            log.warning("%s", save._failure)


@functools.cache
def _finish_at_exit() -> None:
    # `atexit` is too late: by then the thread pools that a store's client uses take no more work.
    before_threads_end(finish_saves)


def _cause(error: BaseException) -> str:
    """Find the system's own words for an error, which TensorStore buries in a page of context."""
    for code in storage.WRITE_ERRORS:
        if os.strerror(code) in f"{error} {error.__cause__}":
            return os.strerror(code)
    return getattr(error, "strerror", None) or f"{storage.tensor_error(error) or repr(error):.500}"
