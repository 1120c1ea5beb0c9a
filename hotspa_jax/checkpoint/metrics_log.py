"""`metrics.jsonl`, which has one line a step, and other logs of JSON lines that name their step."""

import contextlib
import itertools
import json
import logging
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from hotspa_jax import storage
from hotspa_jax.errors import RunError
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")
METRICS = "metrics.jsonl"


class MetricsLog:
    def __init__(self, folder: Location, name: str = METRICS) -> None:
        self.path = folder / name
        self.file = storage.appended_file(self.path)
        self.checksum = [0, 0]  # the bytes and CRC-32 of what has been written, for a checkpoint to store

    def check(self, step: int, checksum: list[int] | None) -> bool:
        """Whether the log begins as the checkpoint of `step` recorded. Warn if not. Older versions recorded nothing."""
        if checksum is None:
            return False
        size = checksum[0]
        found = self._checksum(size)
        if found != checksum:
            damage = f"has lost {size - found[0]:,} bytes" if found[0] < size else "has changed"
            outlook = "figures up to there may be wrong or missing, but training does not depend on them"
            log.warning("%s %s since step %d was saved: %s", self.path, damage, step, outlook)
        return found == checksum

    def set_aside(self) -> Location | None:
        """Give the log, if it holds anything, a name that is free, and return that."""
        if not self._checksum(1)[0]:
            return None
        names = (self.path.with_name(f"{self.path.name}.{number}") for number in itertools.count(1))
        aside = next(name for name in names if not (name.exists() or (isinstance(name, Path) and name.is_symlink())))
        self.file.close()
        storage.rename(self.path, aside)
        return aside

    def rewind(self, step: int, checksum: list[int] | None) -> None:
        """Drop what follows the checkpoint of `step`: steps that will run again, and a line that a crash cut short."""
        is_intact = self.check(step, checksum)
        if not self.path.exists():
            storage.replace_file(self.path, b"")
        with self.file.open() as file:
            keep = checksum[0] if checksum and is_intact else _end_of_step(file, step)
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            self.checksum = storage.checksum_of(file, keep)
        if keep < size:
            self.file.truncate(keep)

    def write(self, metrics: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        line = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()}
        text = json.dumps(line).encode() + b"\n"
        try:
            self.file.append(text)
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}; the checkpoints are untouched") from None
        size, crc = self.checksum
        self.checksum = [size + len(text), zlib.crc32(text, crc)]

    def _checksum(self, most: int) -> list[int]:
        if not self.path.exists():
            return [0, 0]
        with self.file.open() as file:
            return storage.checksum_of(file, most)


def _end_of_step(file: IO[bytes], step: int) -> int:
    """Where the last whole line of a step up to `step` ends."""
    end = 0
    read = 0
    for line in file:
        read += len(line)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                end = read
    return end
