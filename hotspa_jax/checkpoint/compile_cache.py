"""Keeps compiled programs on disk, so that a restart compiles nothing."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from hotspa_jax._compat import compile_cache_in, is_torn_cache_entry
from hotspa_jax.storage import Location, is_address, locate


class Entries:
    """The cache's files, named as JAX names them. Any process may write one, and no reader finds a part of it."""

    def __init__(self, folder: str) -> None:
        self._path = locate(folder)  # JAX reads this name

    def get(self, key: str) -> bytes | None:
        try:
            return (self._path / f"{key}-cache").read_bytes()
        except FileNotFoundError:
            return None

    def put(self, key: str, value: bytes) -> None:
        entry = self._path / f"{key}-cache"
        if not isinstance(entry, Path):
            entry.write_bytes(value)
            return
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial = entry.with_name(f"{secrets.token_hex(8)}.partial")  # two stages may have the same program
        partial.write_bytes(value)
        partial.replace(entry)


def disable_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()


def is_off_or_elsewhere() -> bool:
    return not jax.config.jax_enable_compilation_cache or bool(jax.config.jax_compilation_cache_dir)


def cache_folder(default: Location) -> str:
    """Choose the cache's folder. The user's own setting of JAX wins over `default`."""
    return jax.config.jax_compilation_cache_dir or str(default.resolve())


@contextlib.contextmanager
def caching(folder: str, same_on_all: bool = False) -> Iterator[None]:
    """Cache what compiles in this block, however quickly. The caller's own programs keep the caller's settings.

    If the programs are the `same_on_all` processes, only process 0 writes them.
    """
    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    # XLA's autotuner cannot write to a bucket. Before 0.11 its path is in every key, so a moved folder would miss.
    if is_address(folder) or jax.__version_info__ < (0, 11):
        ours["jax_persistent_cache_enable_xla_caches"] = "none"
    theirs = {name: getattr(jax.config, name) for name in ours}
    is_bounded = jax.config.jax_compilation_cache_max_size != -1  # only JAX's own files evict entries
    _configure(ours)
    try:
        with compile_cache_in(None if is_bounded else Entries(folder), None if same_on_all else _writes):
            yield
    finally:
        _configure(theirs)


def _writes(devices: Iterable[jax.Device]) -> bool:
    """On GPUs a program's processes share its entry, so the first writes it. On CPUs each has a key of its own."""
    first = min(devices, key=lambda device: device.process_index)
    return first.platform == "cpu" or first.process_index == jax.process_index()


def remove_torn_entries(folder: str) -> None:
    """Delete entries that a crash or a power cut has cut short, of which JAX would warn."""
    stamp = Path(folder) / "checked"  # as old as the newest entry that is known to be whole
    with contextlib.suppress(OSError):  # a cache may be read-only, or another job's too
        since = stamp.stat().st_mtime_ns if stamp.exists() else 0
        times = {entry: entry.stat().st_mtime_ns for entry in Path(folder).glob("*-cache")}
        for entry, time in times.items():
            if time >= since and is_torn_cache_entry(entry.read_bytes()):
                entry.unlink()
        if times:
            stamp.touch()
            newest = max(times.values())
            os.utime(stamp, ns=(newest, newest))


def _configure(options: dict[str, Any]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads the options once
