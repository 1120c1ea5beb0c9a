"""Whole files and folders: checksums, patterns, and writes that survive a crash."""

import contextlib
import errno
import fnmatch
import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import filelock

from hotspa_jax.errors import InputError
from hotspa_jax.storage.address import Address, Location

WRITE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO


def read_json(path: Location) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: should hold a JSON object")
    return values


def check_format(version: Any, newest: int, path: Location) -> None:
    if version > newest:
        raise InputError(
            f"{path}: has format {version}, but this hotspa-jax reads only up to {newest}; upgrade it. "
            f"If no newer one wrote the file, that number is damaged: set it back to {newest}"
        )


def sealed(values: dict[str, Any]) -> str:
    """JSON with a checksum of its own, which `is_intact` checks."""
    return json.dumps({**values, "crc32": _crc(values)}, indent=1) + "\n"


def is_intact(values: dict[str, Any]) -> bool:
    return bool(values["crc32"] == _crc({key: value for key, value in values.items() if key != "crc32"}))


def _crc(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def replace_file(path: Location, content: str | bytes) -> None:
    """A reader finds the old content or the new, and never a part."""
    data = content.encode() if isinstance(content, str) else content
    if isinstance(path, Address):
        path.write_bytes(data)
        return
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


def rename(file: Location, target: Location) -> None:
    """In a bucket it is a copy and a removal, so a crash may leave both."""
    if isinstance(file, Path) and isinstance(target, Path):
        file.rename(target)
    else:
        target.write_bytes(file.read_bytes())
        file.unlink()


def staging(folder: Location) -> Location:
    """Where to write what `publish_folder` will make `folder`. Write its manifest last, and have readers ask for it."""
    return folder if isinstance(folder, Address) else folder.with_suffix(".partial")


def publish_folder(partial: Location, folder: Location) -> None:
    """Give a staged folder, whose files have been flushed, its name. After a power cut it is whole or absent."""
    if isinstance(partial, Path) and isinstance(folder, Path):
        flush(partial)
        partial.rename(folder)
        flush(folder.parent)


@contextlib.contextmanager
def filling(folder: Location, last: str = "") -> Iterator[Path]:
    """A folder on a disk, for what can write only there. Its files end in `folder`, those named *`last` last."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        names = [path.relative_to(scratch).as_posix() for path in Path(scratch).rglob("*") if path.is_file()]
        for name in sorted(names, key=lambda name: name.endswith(last)):
            (folder / name).upload(Path(scratch, name))


def local_copy(file: Location) -> Path:
    """The file on a disk. One in a bucket is downloaded to the user's cache, once for each host and version."""
    if isinstance(file, Path):
        return file
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hotspa_jax", "downloads")
    copy = cache / hashlib.sha256(f"{file} {version_of(file)}".encode()).hexdigest()[:24] / file.name
    copy.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(copy.parent.with_suffix(".lock")):
        if not copy.exists():
            partial = copy.parent.with_suffix(".partial")
            file.download(partial)
            flush(partial)
            partial.replace(copy)
    return copy


def remove_folder(folder: Location) -> None:
    """As much of it as can be removed."""
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with contextlib.suppress(OSError):
        folder.remove_files()


def files_under(folder: Location) -> dict[str, Location]:
    """The files at any depth, by their paths in the folder."""
    files = folder.files() if isinstance(folder, Address) else filter(Path.is_file, folder.rglob("*"))
    return {path_in(folder, file): file for file in files}


def path_in(folder: Location, file: Location) -> str:
    return str(file.relative_to(folder))  # type: ignore[arg-type]


def read_range(file: Location, start: int, stop: int) -> bytes:
    if isinstance(file, Address):
        return file.read_range(start, stop)
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(stop - start)


def matches(folder: Location, pattern: str) -> list[Location]:
    """What the pattern matches under a folder, sorted. As in a shell, `**` is any depth and `*` skips hidden names."""
    if isinstance(folder, Path):
        return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True))]  # noqa: PTH207
    return sorted(set(_matches_in_store(folder, [part for part in pattern.split("/") if part not in ("", ".")])))


def _matches_in_store(path: Address, parts: Sequence[str]) -> Iterator[Address]:
    """Lists only the folders that the pattern leads to. A bucket may hold millions of other files."""
    if not parts:
        if path.exists():
            yield path
        return
    part, *rest = parts
    if glob.escape(part) == part:
        yield from _matches_in_store(path / part, rest)
        return
    if part == "**":
        yield from _matches_in_store(path, rest)
    for entry in path.iterdir():
        if not fnmatch.fnmatchcase(entry.name, part) or (entry.name.startswith(".") and not part.startswith(".")):
            continue
        if entry.is_dir():
            yield from _matches_in_store(entry, parts if part == "**" else rest)
        elif not rest:
            yield entry


def version_of(file: Location) -> tuple[int | str, ...]:
    """A value that changes whenever the file does. On a disk it has ctime, since `cp -p` and rsync carry mtime over."""
    if isinstance(file, Address):
        return (file.stat().version,)
    status = file.stat()
    return status.st_mtime_ns, status.st_ctime_ns


def flush(path: Location) -> None:
    """Put a file, or a folder's list of names, on the disk. A store has done so when it answers."""
    if isinstance(path, Address):
        return
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    finally:
        os.close(file)


def size_and_checksum(path: Location) -> list[int]:
    """Its bytes and its CRC-32."""
    with path.open("rb") as file:
        return checksum_of(file)


def checksum_of(file: IO[bytes], most: int = sys.maxsize) -> list[int]:
    """The bytes and the CRC-32 of an open file, or those of its first `most` bytes."""
    size = crc = 0
    while block := file.read(min(2**22, most - size)):
        size += len(block)
        crc = zlib.crc32(block, crc)
    return [size, crc]


def try_lock(descriptor: int) -> bool:
    """Lock an open file until it is closed or its process dies. False if another holds it."""
    return filelock.lock_descriptor(descriptor, blocking=False)
