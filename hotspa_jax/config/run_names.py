"""How a user names a stored run, or a checkpoint of it: RUN, RUN/checkpoints/step-00000100 or RUN/checkpoints/best."""

import re
from typing import NamedTuple

from hotspa_jax import storage
from hotspa_jax.storage import Location

MARKER = "run.json"
BEST = "best"


class RunName(NamedTuple):
    folder: Location
    checkpoint: int | str | None  # a step, BEST, or None for the newest

    @classmethod
    def parse(cls, name: str | Location) -> "RunName":
        path = storage.locate(name)
        if path.parent.name == "checkpoints" and not (path / MARKER).exists():
            if path.name == BEST:
                return cls(path.parent.parent, BEST)
            if step := re.fullmatch(r"step-(\d+)", path.name):
                return cls(path.parent.parent, int(step[1]))
        return cls(path, None)
