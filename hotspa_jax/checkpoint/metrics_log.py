"""`metrics.jsonl`: one line a step."""

import contextlib
import itertools
import json
import logging
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from hotspa_jax import storage
from hotspa_jax.errors import RunError

log = logging.getLogger("hotspa_jax")


class MetricsLog:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"
        self.checksum = [0, 0]  # the bytes and CRC-32 of what has been written, for a checkpoint to store

    def check(self, step: int, checksum: list[int] | None) -> bool:
        """Whether the log begins as the checkpoint of `step` recorded. Warn if not. Older versions recorded nothing."""
        if checksum is None:
            return False
        size = checksum[0]
        found = _checksum(self.path, size) if self.path.exists() else [0, 0]
        if found != checksum:
            damage = f"has lost {size - found[0]:,} bytes" if found[0] < size else "has changed"
            outlook = "figures up to there may be wrong or missing, but training does not depend on them"
            log.warning("%s %s since step %d was saved: %s", self.path, damage, step, outlook)
        return found == checksum

    def set_aside(self) -> Path | None:
        """Give the log, if it holds anything, a name that is free, and return that."""
        if not (self.path.exists() and self.path.stat().st_size):
            return None
        names = (self.path.with_name(f"{self.path.name}.{number}") for number in itertools.count(1))
        return self.path.rename(next(name for name in names if not os.path.lexists(name)))

    def rewind(self, step: int, checksum: list[int] | None) -> None:
        """Drop what follows the checkpoint of `step`: steps that will run again, and a line that a crash cut short."""
        is_intact = self.check(step, checksum)
        with self.path.open("a+b") as file:
            keep = checksum[0] if checksum and is_intact else _end_of_step(file, step)
            if keep < file.seek(0, os.SEEK_END):
                file.truncate(keep)
        self.checksum = storage.size_and_checksum(self.path)

    def write(self, metrics: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        line = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()}
        text = json.dumps(line).encode() + b"\n"
        try:
            with self.path.open("ab") as file:
                file.write(text)
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}; the checkpoints are untouched") from None
        size, crc = self.checksum
        self.checksum = [size + len(text), zlib.crc32(text, crc)]

    def sync(self) -> None:
        """Put the lines on disk, so that even a power cut leaves no checkpoint ahead of them."""
        with self.path.open("ab"):  # a run that has made no step may have no log
            storage.flush(self.path)

    def stamp(self) -> tuple[int, int] | None:
        """Return a value that changes whenever the file does."""
        return (self.path.stat().st_size, self.path.stat().st_mtime_ns) if self.path.exists() else None


def _end_of_step(file: BinaryIO, step: int) -> int:
    """Where the last whole line of a step up to `step` ends."""
    file.seek(0)
    end = 0
    read = 0
    for line in file:
        read += len(line)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                end = read
    return end


def _checksum(path: Path, most: int) -> list[int]:
    with path.open("rb") as file:
        return storage.checksum_of(file, most)
