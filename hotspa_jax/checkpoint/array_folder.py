"""A folder of arrays with a manifest, which lists their files. It counts only once that is written."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from hotspa_jax import storage
from hotspa_jax.checkpoint import arrays
from hotspa_jax.checkpoint.tiles import StoredTensor
from hotspa_jax.distributed import peers
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Address, Location

FORMAT = 2  # which added `frozen`, `state` and files with no CRC-32. A manifest that has none of them says 1.
MANIFEST = "checkpoint.json"
STATE = "state"  # the subfolder of the arrays
Files = dict[str, list[Any]]  # the bytes and CRC-32 of each, by its path in the folder


@dataclasses.dataclass(frozen=True)
class Draft:
    """A folder of arrays that is being written, by the save that is called `token`."""

    path: Location
    token: str

    @property
    def state(self) -> Location:
        """In a bucket each save has its own, so that what a replaced job still writes does not mix with it."""
        return self.path / f"{STATE}-{self.token}" if self._is_in_bucket else storage.staging(self.path) / STATE

    def seal_share(self) -> Files:
        """List the files that this process has written."""
        return self._seal(storage.files_under(self.state / arrays.share_of(peers.rank())).values())

    def commit(self, tensors: Iterable[StoredTensor], shares: Mapping[int, Files], values: Mapping[str, Any]) -> None:
        """Join all processes' shares, and put the folder in place of any earlier one. `values` go in its manifest."""
        arrays.join(self.state, tensors, [process for process, share in shares.items() if share])
        files = {name: entry for share in shares.values() for name, entry in share.items()}
        staged = storage.staging(self.path)
        files |= self._seal(
            file for name, file in storage.files_under(self.state).items() if "ocdbt.process_" not in name
        )
        version = FORMAT if self._is_in_bucket or values.get("frozen") else 1
        manifest = {"format": version, **values, "state": self.state.name, "files": dict(sorted(files.items()))}
        (staged / MANIFEST).write_text(storage.sealed(manifest))
        storage.flush(staged / MANIFEST)
        if self._is_in_bucket:
            for earlier in self.path.iterdir():
                if earlier.is_dir() and earlier != self.state:
                    storage.remove_folder(earlier)
        else:
            storage.remove_folder(self.path)
            storage.publish_folder(staged, self.path)

    def _seal(self, files: Iterable[Any]) -> Files:
        """A checksum of a file in a bucket would take a download. The store has its own, and so has each chunk."""
        sealed: Files = {}
        for file in files:
            storage.flush(file)
            name = str(file.relative_to(self.state.parent))
            sealed[name] = [file.stat().st_size, None] if self._is_in_bucket else storage.size_and_checksum(file)
        return sealed

    @property
    def _is_in_bucket(self) -> bool:
        return isinstance(self.path, Address)


def inspect(path: Location) -> tuple[dict[str, Any], str | None]:
    """A folder's manifest, or what is wrong with the folder. Every process calls this, and checks a share of it."""
    with peers.together():
        manifest, damage = _inspect_share(path)
    problems = peers.exchange(damage)
    return manifest, problems[min(problems)] if problems else None


def reader_of(path: Location, manifest: Mapping[str, Any]) -> arrays.Reader:
    return arrays.Reader(path / manifest.get("state", STATE))


def _inspect_share(path: Location) -> tuple[dict[str, Any], str | None]:
    name = MANIFEST
    try:
        manifest = json.loads((path / name).read_bytes())
        storage.check_format(manifest["format"], FORMAT, path)
        if not storage.is_intact(manifest):
            return {}, f"{name} has changed"
        files: Files = manifest["files"]
        if (index := f"{manifest.get('state', STATE)}/{arrays.INDEX}") not in files:
            return {}, f"it has no {index}, which version 0.1.0 failed to write under a path with brackets"
        own = sorted(files, key=lambda name: (files[name][0], name))[peers.rank() :: peers.count()]
        listed = storage.files_under(path)  # in a bucket, one request for a thousand sizes
        for name in own:
            stored_size, stored_checksum = files[name]
            if (size := listed.get(name, path / name).stat().st_size) != stored_size:
                return {}, f"{name} has {size:,} bytes, not {stored_size:,}"
            if stored_checksum is not None and storage.size_and_checksum(path / name)[1] != stored_checksum:
                return {}, f"{name} has changed"
        return manifest, None
    except InputError:
        raise
    except OSError as error:
        return {}, f"{name}: {error.strerror}"
    except (ValueError, LookupError, TypeError):
        return {}, f"{name} cannot be parsed"
