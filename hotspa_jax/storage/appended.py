"""A file that grows at its end, such as a log. One process writes it, and any may read it meanwhile."""

import contextlib
import os
import tempfile
import threading
from pathlib import Path
from typing import IO, Protocol

from hotspa_jax.errors import RunError
from hotspa_jax.storage.address import Address, Location
from hotspa_jax.storage.files import flush

PART_BYTES = 2**20  # past this a part is left alone, and the next begins
SEND_SECONDS = 5.0  # between two sendings of the last part
READ_TRIES = 3  # at reading the parts before the writer joins them


class AppendedFile(Protocol):
    def append(self, data: bytes) -> None:
        """This waits for no network."""

    def sync(self) -> None:
        """Wait until all that has been appended would survive the loss of this host."""

    def close(self) -> None:
        """Leave one ordinary file. A later `append` goes on with it."""

    def truncate(self, size: int) -> None: ...

    def open(self) -> IO[bytes]:
        """For reading what is stored."""

    def stamp(self) -> object:
        """A value that changes whenever the file does, or None where there is no file."""


def appended_file(path: Location) -> AppendedFile:
    return _InBucket(path) if isinstance(path, Address) else _OnDisk(path)


class _OnDisk:
    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, data: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(data)

    def sync(self) -> None:
        if self._path.exists():
            flush(self._path)

    def close(self) -> None:
        pass

    def truncate(self, size: int) -> None:
        os.truncate(self._path, size)

    def open(self) -> IO[bytes]:
        return self._path.open("rb")

    def stamp(self) -> object:
        return (self._path.stat().st_size, self._path.stat().st_mtime_ns) if self._path.exists() else None


class _InBucket:
    """The file holds the first bytes, and NAME.parts/OFFSET the rest. Only the last part is ever sent again."""

    def __init__(self, path: Address) -> None:
        self._path = path
        self._folder = path.with_name(f"{path.name}.parts")
        self._unsent: list[bytes] = []  # only `append` adds to it, and only `sync` takes from it
        self._last: tuple[int, bytes] | None = None  # the part that is growing, once it is known: offset and content
        self._sending = threading.RLock()
        self._timer: threading.Timer | None = None

    def append(self, data: bytes) -> None:
        self._unsent.append(data)
        if not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(SEND_SECONDS, self._try_sending)
            self._timer.daemon = True
            self._timer.start()

    def sync(self) -> None:
        with self._sending:
            count = len(self._unsent)
            if not count:
                return
            offset, content = self._last or self._find_last()
            if len(content) >= PART_BYTES:
                offset += len(content)
                content = b""
            self._last = offset, content  # should the request fail after the store has taken it, the next repeats it
            content += b"".join(self._unsent[:count])
            self._part(offset).write_bytes(content)
            self._last = offset, content
            del self._unsent[:count]

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        with self._sending:
            try:
                self.sync()
            finally:  # the folder may be another job's after this
                self._unsent.clear()
                self._last = None
            if parts := list(self._folder.iterdir()):
                with tempfile.NamedTemporaryFile() as whole:
                    self._copy_to(whole)
                    self._path.upload(Path(whole.name))
                for part in parts:
                    part.unlink(missing_ok=True)

    def truncate(self, size: int) -> None:
        """From the end, so that a crash leaves no gap."""
        with self._sending:
            self.sync()
            self._last = None
            for offset, part in reversed(self._parts().items()):
                if offset and offset >= size:
                    part.unlink(missing_ok=True)
                elif offset + part.stat().st_size > size:
                    part.write_bytes(part.read_bytes()[: size - offset])

    def open(self) -> IO[bytes]:
        whole = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        try:
            self._copy_to(whole)
        except BaseException:
            whole.close()
            raise
        whole.seek(0)
        return whole

    def stamp(self) -> object:
        return [part.stat() for part in self._parts().values()] or None

    def _try_sending(self) -> None:
        with contextlib.suppress(OSError, RunError):  # nothing is lost, and the caller's next `sync` reports it
            self.sync()

    def _part(self, offset: int) -> Address:
        return self._folder / f"{offset:015}" if offset else self._path

    def _parts(self) -> dict[int, Address]:
        """By offset. After a crash in `close`, the first holds the others' bytes too."""
        later = {int(part.name): part for part in sorted(self._folder.iterdir()) if part.name.isdigit()}
        return ({0: self._path} if self._path.is_file() else {}) | later

    def _find_last(self) -> tuple[int, bytes]:
        parts = self._parts()
        ends = {offset: offset + part.stat().st_size for offset, part in parts.items()}
        if not ends:
            return 0, b""
        offset = max(ends, key=ends.__getitem__)
        return (ends[offset], b"") if ends[offset] - offset >= PART_BYTES else (offset, parts[offset].read_bytes())

    def _copy_to(self, file: IO[bytes]) -> None:
        for tries_left in reversed(range(READ_TRIES)):
            try:
                for offset, part in (self._parts() or {0: self._path}).items():
                    if offset <= file.tell():  # or else the writer has cut the file meanwhile
                        file.write(part.read_bytes()[file.tell() - offset :])
                file.flush()
                return
            except FileNotFoundError:
                if not tries_left:
                    raise
