"""Keeps compiled programs on disk, so that a restart compiles nothing."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from hotspa_jax._compat import is_torn_cache_entry
from hotspa_jax.storage import Location, is_address


def disable_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()


def cache_folder(default: Location) -> str:
    """Choose the cache's folder. The user's own setting of JAX wins over `default`."""
    return jax.config.jax_compilation_cache_dir or str(default.resolve())


@contextlib.contextmanager
def caching(folder: str) -> Iterator[None]:
    """Cache what compiles in this block, however quickly. The caller's own programs keep the caller's settings."""
    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    # XLA's autotuner cannot write to a bucket. Before 0.11 its path is in every key, so a moved folder would miss.
    if is_address(folder) or jax.__version_info__ < (0, 11):
        ours["jax_persistent_cache_enable_xla_caches"] = "none"
    theirs = {name: getattr(jax.config, name) for name in ours}
    _configure(ours)
    try:
        yield
    finally:
        _configure(theirs)


def remove_torn_entries(folder: str) -> None:
    """Delete entries that a crash cut short. JAX never replaces an entry, so it would warn of them for ever."""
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
