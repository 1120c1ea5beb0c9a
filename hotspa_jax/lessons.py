"""A run's training data as a stream of lessons, each prepared as far as it can be while earlier steps run."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator

import numpy as np

from hotspa_jax.checkpoint.checkpoints import Record
from hotspa_jax.checkpoint.resume import count_steps
from hotspa_jax.config import Config
from hotspa_jax.config.data import missing_files
from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError
from hotspa_jax.objectives.objective import Lesson, Objective
from hotspa_jax.objectives.policy import Policy
from hotspa_jax.step.feed import prepare
from hotspa_jax.step.spec import StepSpec


class Lessons:
    """There is no corpus if the caller gives each step its documents."""

    _stream: Generator[Callable[[Policy], Lesson], None, None] | None = None

    def __init__(self, config: Config, objective: Objective, corpus: Corpus | None, stored: Record | None) -> None:
        if corpus is None and not (config.steps and config.buckets):
            raise InputError(f"{missing_files()}, or give steps and buckets, and pass documents to each step")
        self.corpus = corpus
        self.position = stored.position if stored else 0  # in the data, after the last batch that made an update
        self._config = config
        self._objective = objective
        self._batches = corpus and corpus.batches(config.data, config.seed, config.epochs)
        self.steps = count_steps(config, self._batches, stored) if self._batches else config.steps or 0

    def use(self, spec: StepSpec) -> None:
        """Dispatch the following batches to this step's buckets."""
        self._pack = functools.partial(prepare, policy=self._config.dispatch, spec=spec)
        self._rewind()

    def coming(self, steps: int) -> list[tuple[Corpus, Iterator[Batch]]]:
        """The corpus with the batches of so many more steps, if there is one."""
        if not (self.corpus and self._batches):
            return []
        return [(self.corpus, itertools.islice(self._batches.at(self.position), max(steps, 0)))]

    def next(self, policy: Policy, own: Corpus | None = None) -> Lesson:
        """Of the data's next batch. If the caller's `own` examples take its place, that batch stays the next."""
        watchdog.reached("reading the batch")
        if own:
            return self._objective.prepare(own, Batch(np.arange(own.examples), self.position), self._pack)(policy)
        if not (self.corpus and self._batches):
            raise InputError(f"{missing_files()}, or pass documents to `step`")
        if self._stream is None:
            ahead = functools.partial(self._objective.prepare, self.corpus, pack=self._pack)
            self._stream = self._batches.stream(self.position, ahead)
        if (finish := next(self._stream, None)) is None:
            raise RuntimeError(f"there is no batch left: all {self._config.epochs} epochs are done")
        return finish(policy)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """After an error or an interrupt, a batch that made no update is the next one again."""
        try:
            yield
        except BaseException:
            self._rewind()
            raise

    def _rewind(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None
