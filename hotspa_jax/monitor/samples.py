"""Sample completions in a run's folder: `samples/step-N.jsonl`, a line each. A step that runs again replaces it."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hotspa_jax import storage
from hotspa_jax.errors import RunError

FOLDER = "samples"
FORMAT = 1


class Sample(NamedTuple):
    prompt: Any  # a text, messages or token ids, as is the completion
    completion: Any
    reward: float | None
    advantage: float
    cut_off: bool


def write_samples(run: storage.Location, step: int, samples: Iterable[Sample]) -> None:
    path = run / FOLDER / f"step-{step:08d}.jsonl"
    lines = []
    for sample in samples:
        known = sample._replace(reward=None) if math.isnan(sample.reward or 0) else sample
        lines.append(json.dumps({"format": FORMAT, "step": step, **known._asdict()}, ensure_ascii=False, default=str))
    try:
        path.parent.mkdir(exist_ok=True)
        storage.replace_file(path, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def sampled_steps(run: storage.Location) -> list[int]:
    if not (run / FOLDER).exists():
        return []
    names = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in (run / FOLDER).iterdir())
    return sorted(int(name[1]) for name in names if name)


def read_samples(run: storage.Location, step: int) -> list[Sample]:
    """A line that is damaged is left out."""
    path = run / FOLDER / f"step-{step:08d}.jsonl"
    samples = []
    for line in path.read_bytes().splitlines():
        try:
            fields = json.loads(line)
            version = int(fields["format"])
            sample = Sample(*(fields[name] for name in Sample._fields))
        except (ValueError, LookupError, TypeError):
            continue
        storage.check_format(version, FORMAT, path)
        samples.append(sample)
    return samples


def as_text(value: Any) -> str:
    """A prompt or a completion, for reading."""
    if isinstance(value, list) and all(isinstance(message, Mapping) for message in value):
        return "\n".join(f"{message.get('role')}: {message.get('content', '')}" for message in value)
    return str(value)
