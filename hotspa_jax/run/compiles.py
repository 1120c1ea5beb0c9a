"""Counts XLA compilations, and keeps their results on disk so that a restart has none."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache


@contextlib.contextmanager
def record_compiles() -> Iterator[list[float]]:
    """Yields a list that gains each compilation's seconds. A program that is read from the cache is not one."""
    durations: list[float] = []
    cached: set[int] = set()  # JAX reports a hit as a compilation too, next and from the same thread

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        thread = threading.get_ident()
        if event == "/jax/compilation_cache/cache_retrieval_time_sec":
            cached.add(thread)
        elif event == "/jax/core/compile/backend_compile_duration":
            if thread not in cached:
                durations.append(duration_secs)
            cached.discard(thread)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def disable_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()


def cache_folder(default: Path) -> str:
    """The user's own setting of JAX wins."""
    return jax.config.jax_compilation_cache_dir or str(default.resolve())


@contextlib.contextmanager
def caching(folder: str) -> Iterator[None]:
    """Cache what compiles in this block, however quickly. The caller's own programs keep the caller's settings."""
    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    if jax.__version_info__ < (0, 11):  # the autotuner's path would be in every key, so a moved folder would miss
        ours["jax_persistent_cache_enable_xla_caches"] = "none"
    theirs = {name: getattr(jax.config, name) for name in ours}
    _configure(ours)
    try:
        yield
    finally:
        _configure(theirs)


def remove_torn_entries(folder: str) -> None:
    """JAX writes an entry in place and never replaces one, so one that a crash cut short would warn for ever."""
    from jax._src.compilation_cache import compress_executable, decompress_executable

    stamp = Path(folder) / "checked"  # as old as the newest entry that is known to be whole
    with contextlib.suppress(OSError):  # a cache may be read-only, or another job's too
        since = stamp.stat().st_mtime_ns if stamp.exists() else 0
        times = {entry: entry.stat().st_mtime_ns for entry in Path(folder).glob("*-cache")}
        for entry in (entry for entry, time in times.items() if time >= since):
            data = entry.read_bytes()
            try:
                decompress_executable(data)
            except Exception:  # each compressor has its own
                if data[:1] in (b"", b"\0", compress_executable(b"")[:1]):  # else another compressor wrote it
                    entry.unlink()
        if times:
            stamp.touch()
            os.utime(stamp, ns=(max(times.values()),) * 2)


def _configure(options: dict[str, Any]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads the options once
