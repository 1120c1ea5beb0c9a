"""`run.json`: the run folder's format version, and the lock that keeps a second job out."""

import gc
import json
import logging
import os
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from hotspa_jax import storage
from hotspa_jax.config.run_names import MARKER
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Address, Lease, Location

log = logging.getLogger("hotspa_jax")
FORMAT = 1
RETRY_SECONDS = 1.0
LEASE = "lease"  # the folder of its files, in a bucket
_CONTENT = json.dumps({"format": FORMAT}).encode() + b"\n"


class _InUse(InputError):
    pass


class FolderLock:
    """Holds a run folder, which it makes if need be, until it is dropped or its process dies.

    It waits `patience` seconds for another holder to go.
    """

    release: Callable[[], object]

    def __init__(self, folder: Location, patience: float = 0) -> None:
        self._lease: Lease | None = None
        deadline = time.monotonic() + patience
        while True:
            try:
                return self._take_lease(folder) if isinstance(folder, Address) else self._lock_marker(folder)
            except OSError as error:
                raise InputError(f"output_dir: cannot write {folder / MARKER}: {error.strerror}") from None
            except _InUse:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(RETRY_SECONDS)

    def raise_if_lost(self) -> None:
        """In a bucket, a job that was frozen may have been replaced."""
        if self._lease:
            self._lease.raise_if_lost()

    def _lock_marker(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        file = os.open(folder / MARKER, os.O_RDWR | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, os.close, file)
        try:
            _lock(file, folder)
            if text := os.read(file, 2**16):
                _check_format(text, folder / MARKER)
            else:
                os.write(file, _CONTENT)
                os.fsync(file)
        except BaseException:
            self.release()
            raise

    def _take_lease(self, folder: Address) -> None:
        marker = folder / MARKER
        if marker.exists():
            _check_format(marker.read_bytes(), marker)
        else:
            marker.write_bytes(_CONTENT)
        gc.collect()  # a dropped Trainer may linger in a reference cycle
        self._lease = Lease.take(folder / LEASE, guarded=folder)
        if not self._lease:
            raise _in_use(folder)
        self.release = weakref.finalize(self, self._lease.release)


def _lock(file: int, folder: Path) -> None:
    try:
        if storage.try_lock(file):
            return
        gc.collect()  # a dropped Trainer may linger in a reference cycle
        if storage.try_lock(file):
            return
    except OSError as error:  # Lustre, for one, can be mounted without locks
        log.warning("cannot lock %s (%s), so nothing keeps a second job out of it", folder, error.strerror)
        return
    raise _in_use(folder)


def _in_use(folder: Location) -> InputError:
    return _InUse(f"output_dir: {folder} is in use by another job, or by a Trainer that is neither finished nor closed")


def _check_format(text: bytes, path: Location) -> None:
    try:
        version = int(json.loads(text)["format"])
    except (ValueError, LookupError, TypeError):
        raise InputError(f'{path}: should hold {{"format": {FORMAT}}}, but holds {text!r:.60}') from None
    storage.check_format(version, FORMAT, path)
