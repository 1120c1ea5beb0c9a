"""`metrics.jsonl`: one line a step."""

import json
import math
from pathlib import Path
from typing import Any

from hotspa_jax.errors import InputError

Metrics = dict[str, Any]


class MetricsLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._path.write_text("")
        except OSError as error:
            raise InputError(f"output_dir: cannot write {self._path}: {error.strerror}") from None

    def write(self, metrics: Metrics) -> None:
        # JSON has no NaN.
        line = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in metrics.items()}
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
