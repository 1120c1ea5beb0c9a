"""A file or folder in an object store, with as much of `pathlib.Path`'s interface as a store can have."""

import dataclasses
import errno
import glob
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from hotspa_jax.errors import InputError
from hotspa_jax.storage.clients import client, requesting

SCHEMES = ("s3", "gs", "hf")
READ_BYTES = 2**23  # fetched at a time by an open file
_ADDRESS = re.compile(r"([A-Za-z][\w+.-]*)://(.*)", re.DOTALL)
_NEARLY_AN_ADDRESS = re.compile(rf"\s*({'|'.join(SCHEMES)}):[/\\]")  # as `pathlib.Path` leaves one
_QUERY = re.compile(r"\?[\w-]+=")

# What is called before each write under a folder. A `Lease` on the folder raises there once it is lost.
fences: dict["Address", Callable[[], None]] = {}


class Status(NamedTuple):
    st_size: int
    version: str  # changes with the content


@dataclasses.dataclass(frozen=True)
class Address:
    """Such as s3://bucket/runs/mine. A folder exists while there is a file under it."""

    scheme: str
    key: PurePosixPath  # from the bucket's name on
    # Like `os.DirEntry`, an address from a listing answers from that listing, which saves a request for each file.
    listed: dict[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str | PurePosixPath) -> "Address":
        return Address(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "Address":
        return Address(self.scheme, self.key.parent)

    def with_name(self, name: str) -> "Address":
        return Address(self.scheme, self.key.with_name(name))

    def with_suffix(self, suffix: str) -> "Address":
        return Address(self.scheme, self.key.with_suffix(suffix))

    def relative_to(self, folder: Any) -> PurePosixPath:
        return self.key.relative_to(folder.key)

    def resolve(self) -> "Address":
        return self

    def __lt__(self, other: Any) -> bool:
        """In the order of paths on a disk, so that the same files make the same corpus."""
        return self.key.parts < other.key.parts

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def stat(self) -> Status:
        info = self._info()
        return Status(info["size"], str(info.get("ETag") or info.get("generation") or info.get("blob_id")))

    def modified(self) -> float:
        """When it was written, in seconds on the store's clock."""
        return self._request("modified").timestamp()

    def iterdir(self) -> Iterator["Address"]:
        """Nothing, where there is no such folder."""
        try:
            return self._entries(self._request("ls", detail=True))
        except FileNotFoundError:
            return iter(())

    def files(self) -> Iterator["Address"]:
        """Those at any depth under this folder."""
        return self._entries(self._request("find", detail=True).values())

    def open(self, mode: Literal["rb"], buffering: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        return io.BufferedReader(_Download(self), buffering)

    def read_bytes(self) -> bytes:
        return self._request("cat_file")

    def read_range(self, start: int, stop: int) -> bytes:
        return self._request("cat_file", start=start, end=stop)

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def write_bytes(self, data: bytes) -> None:
        self._change("pipe_file", data)

    def write_past_fences(self, data: bytes) -> None:
        """For the lease's own files."""
        self._request("pipe_file", data)

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.write_bytes(text.encode(encoding, errors))

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists, and return whether it holds `data` now. Of several writers, one wins."""
        try:
            self._change("pipe_file", data, mode="create")
        except Exception:  # stores refuse in several ways, and a retry may meet what its own first attempt wrote
            if not Address(self.scheme, self.key).is_file():
                raise
        return self.read_bytes() == data

    def upload(self, source: Path) -> None:
        self.check_fences()
        with requesting(str(self)):
            client(self.scheme).put_file(str(source), str(self.key))

    def download(self, target: Path) -> None:
        with self.open("rb") as source, target.open("wb") as file:
            shutil.copyfileobj(source, file, READ_BYTES)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """There is nothing to make."""

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._change("rm_file")
        except FileNotFoundError:
            if not missing_ok:
                raise

    def remove_files(self) -> None:
        """Those at any depth under this folder, many to a request."""
        self.check_fences()
        keys = [str(file.key) for file in self.files()]
        store = client(self.scheme)
        with requesting(str(self)):
            if plain := [key for key in keys if glob.escape(key) == key]:
                store.rm(plain)
            for key in set(keys).difference(plain):  # `rm` would take it for a pattern
                store.rm_file(key)

    def check_fences(self) -> None:
        """Raise unless this process may write here."""
        if self.scheme == "hf":
            raise OSError(errno.EROFS, "hf:// is only read", str(self))
        for folder, check in list(fences.items()):
            if folder.scheme == self.scheme and self.key.is_relative_to(folder.key):
                check()

    def _entries(self, infos: Any) -> Iterator["Address"]:
        # Some tools mark a folder with an empty file of its name and a slash.
        entries = (Address(self.scheme, PurePosixPath(info["name"]), info) for info in infos)
        return (entry for entry in entries if entry != self and not _marks_folder(entry._info()))

    def _kind(self) -> str | None:
        try:
            return self._info()["type"]
        except FileNotFoundError:
            return None

    def _info(self) -> dict[str, Any]:
        return self.listed or self._request("info")

    def _change(self, method: str, *arguments: Any, **options: Any) -> None:
        self.check_fences()
        self._request(method, *arguments, **options)

    def _request(self, method: str, *arguments: Any, **options: Any) -> Any:
        with requesting(str(self)):
            return getattr(client(self.scheme), method)(str(self.key), *arguments, **options)


Location = Path | Address


def is_address(text: object) -> bool:
    return isinstance(text, str) and bool(_ADDRESS.match(text))


def check_address(text: str) -> None:
    """Refuse what is not the plain address of a store. The message does not repeat it: it may hold a credential."""
    if not (found := _ADDRESS.match(text)):
        if nearly := _NEARLY_AN_ADDRESS.match(text):  # a run would go to this host's disk, and be lost with it
            raise InputError(f"an address starts with {nearly[1]}://; in Python give a str, since a Path drops a slash")
        return
    scheme, key = found.groups()
    if scheme not in SCHEMES:
        raise InputError(f"{scheme}:// cannot be used; give a path, or an address at s3://, gs:// or hf://")
    if not re.fullmatch(r"[\w.-]+", key.partition("/")[0]) or _QUERY.search(key):
        raise InputError(
            f"an address is {scheme}://BUCKET/PATH, with no key, password, port or query, since a run stores its "
            "config; the store's own variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL, give those"
        )
    if ".." in key.split("/"):
        raise InputError(f"{text}: an address cannot hold ..")


def locate(text: str | os.PathLike[str] | Address) -> Location:
    """What a user means by this path or address."""
    text = str(text) if isinstance(text, Address) else os.fspath(text)
    check_address(text)
    if found := _ADDRESS.match(text):
        return Address(found[1], PurePosixPath(found[2]))
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)


def _marks_folder(info: dict[str, Any]) -> bool:
    return info["type"] == "file" and info["name"].endswith("/")


class _Download(io.RawIOBase):
    """An open file, which fetches the ranges that are read."""

    def __init__(self, address: Address) -> None:
        self.name = str(address)
        self._file = address._request("open", "rb", block_size=READ_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with requesting(self.name):
            return self._file.readinto(buffer)
