"""What a plan is made for: a model, its config, and a sample of its batches."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hotspa_jax.config import Config, DataConfig
from hotspa_jax.config.objective import GrpoConfig
from hotspa_jax.costs.memory import MemoryModel
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.data.mixture import Mixture
from hotspa_jax.errors import InputError
from hotspa_jax.model.decoder import Architecture

SAMPLE = 8192  # documents, in 2 to 32 batches
DRAWN = 2**21  # documents, from whose batches the sample is picked
MOST_DRAWN_BATCHES = 2**12
MOST_LENGTHS = 2**24


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    model: Architecture
    batches: Sequence[np.ndarray]  # each as its documents' lengths

    @classmethod
    def of(cls, config: Config, model: Architecture, lengths: np.ndarray, mixture: Mixture | None = None) -> "Job":
        """The sample is shuffled even where training is not, since a file's start may be unlike the rest."""
        mixture = mixture or Mixture((len(lengths),))
        in_run = config.epochs * len(lengths) if config.epochs else math.inf
        if isinstance(config.objective, GrpoConfig):  # the worst case: no completion ends early
            lengths = np.minimum(lengths + config.objective.max_tokens, config.max_len)
            in_run *= config.objective.group
        count = DRAWN
        while True:
            batches = _cut(_draw(lengths, mixture, int(min(count, in_run)), config.seed), config.step_data)
            if count >= in_run:
                return cls(config, model, _representatives(batches))
            if len(batches) > 2:  # the last is cut short by the draw
                return cls(config, model, _representatives(batches[:-1]))
            count *= 2

    @property
    def dtype(self) -> np.dtype:
        """Only its size matters."""
        return np.dtype(np.float32 if self.config.precision == "fp32" else np.float16)

    def memory(self, devices: int) -> MemoryModel:
        config = self.config
        return MemoryModel(shape_of(self.model), self.dtype.itemsize, config.optimizer.name, config.step_data, devices)


def _draw(lengths: np.ndarray, mixture: Mixture, count: int, seed: int) -> np.ndarray:
    """Draw `count` lengths as training does, by another and quicker shuffle: each part in passes, and evenly spread."""
    random = np.random.default_rng(seed)
    parts = np.split(lengths, np.cumsum(mixture.sizes)[:-1])
    drawn = []
    turns = []
    for part, share in zip(parts, mixture.shares, strict=True):
        wanted = math.ceil(count * share)
        passes, rest = divmod(wanted, len(part))
        if passes:
            drawn.append(random.permuted(np.tile(part, (passes, 1)), axis=1).ravel())
        # To rule out repeats NumPy may list the whole part, and in a large one they are too few to matter.
        drawn.append(part[random.choice(len(part), rest, replace=len(part) > 4 * DRAWN)])
        turns.append(np.arange(wanted) / float(share))
    order = np.argsort(np.concatenate(turns), kind="stable")[:count]
    return np.concatenate(drawn)[order].astype(np.int64)


def _cut(stream: np.ndarray, data: DataConfig) -> list[np.ndarray]:
    """Cut a stream of lengths into batches. The last may be short."""
    budget = data.batch_tokens or data.batch_documents
    spent = np.concatenate([[0], np.cumsum(stream if data.batch_tokens else np.ones_like(stream))])
    batches: list[np.ndarray] = []
    start = 0
    while start < len(stream) and len(batches) < MOST_DRAWN_BATCHES:
        stop = max(int(np.searchsorted(spent, spent[start] + budget, side="right")) - 1, start + 1)
        batches.append(stream[start:stop])
        start = stop
    return batches


def _representatives(batches: list[np.ndarray]) -> list[np.ndarray]:
    """Pick a few batches that have the mean tokens, attention pairs and longest document of all.

    A few random batches seldom hold one of the rare long documents, which cost the most. So the batches are sorted by
    their pairs into equal strata, and each stratum gives the one nearest to its mean. What that one is off by is asked
    of the next stratum. Whole batches are picked, since a step's time depends on which documents come together.
    """
    count = int(np.clip(math.ceil(SAMPLE * len(batches) / sum(map(len, batches))), 2, 32))
    if len(batches) <= count:
        return batches
    pairs = np.array([np.square(batch, dtype=float).sum() for batch in batches])
    traits = np.column_stack([[batch.sum() for batch in batches], pairs, [batch.max() for batch in batches]])
    traits /= traits.mean(axis=0)
    sample = []
    owed = np.zeros(3)
    for stratum in np.array_split(np.argsort(-pairs, kind="stable"), count):
        owed += traits[stratum].sum(axis=0) * count / len(batches)
        nearest = stratum[np.square(traits[stratum] - owed).sum(axis=1).argmin()]
        owed -= traits[nearest]
        sample.append(batches[nearest].copy())
    return sample


def read_lengths(path: Path, config: Config) -> np.ndarray:
    """A document's tokens on each line. Those past `max_len` fare as `data.overlong` says."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [line.strip() for line in itertools.islice(iter(lambda: file.readline(99), ""), MOST_LENGTHS + 1)]
    except OSError as error:
        raise InputError(f"cannot read the lengths {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: lengths should be UTF-8 text, and this is not") from None
    if len(lines) > MOST_LENGTHS:
        raise InputError(f"{path}: has more than {MOST_LENGTHS:,} lines; a random sample of them serves as well")
    longest = config.max_len
    for number, line in enumerate(lines, start=1):
        if line and not (line.isdecimal() and len(line) < 9):
            raise InputError(f"{path}, line {number}: should be one count of tokens, below 10^8, but is {line!r:.40}")
        if line and int(line) > longest and config.data.overlong == "error":
            raise InputError(f"{path}, line {number}: {line} is past max_len, {longest}, and data.overlong is error")
    lengths = np.array([int(line) for line in lines if line], np.int64)
    if config.data.overlong == "split":
        whole, rest = np.divmod(lengths, longest)
        if whole.sum() > MOST_LENGTHS:
            raise InputError(f"{path}: at max_len {longest} splits into more than {MOST_LENGTHS:,} documents")
        lengths = np.concatenate([np.full(whole.sum(), longest), rest])
    if not (lengths > 1).any():
        raise InputError(f"{path}: holds no length of 2 tokens or more")
    return np.minimum(lengths[lengths > 1], longest)
