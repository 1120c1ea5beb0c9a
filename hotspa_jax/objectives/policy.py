"""The model in training, as an objective sees it: it scores and samples, under the run's strategies."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from hotspa_jax.config import Config
from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.data.token_ids import Tokens
from hotspa_jax.decoding.completer import Completer
from hotspa_jax.decoding.engine import Completion
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.model.decoder import Weights
from hotspa_jax.objectives.reference import Reference
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.feed import Work, prepare_scoring
from hotspa_jax.step.forward import logprobs_by_place, total_loss


@dataclasses.dataclass(frozen=True)
class Policy:
    """It serves until the next update, which takes `master` over. Every process makes the same calls."""

    config: Config
    step: CompiledStep
    completer: Completer
    start: Reference
    master: Weights
    steps_done: int
    steps: int
    caching: Callable[[], AbstractContextManager[None]] = nullcontext  # the run's compile cache

    @functools.cached_property
    def weights(self) -> Weights:
        """Those that every pass starts from: the master weights, pruned and rounded if `compress` says so."""
        return self.step.cast(self.master, self.steps_done, self.steps)

    def reference(self) -> "Policy":
        """The policy that the run started from. Its weights are on the devices only while it is held."""
        return dataclasses.replace(self, master=self.master | self.start.weights(self.step.spec), steps_done=0)

    def logprobs(self, corpus: Corpus, numbers: np.ndarray) -> list[np.ndarray]:
        """For each document, that of each token but the first, or 0 where it is no target."""
        counts = corpus.lengths[numbers] - 1
        work = self._scoring(corpus, numbers)
        return np.split(logprobs_by_place(self.step, self.weights, work.calls, counts.sum()), np.cumsum(counts)[:-1])

    def cross_entropy(self, corpus: Corpus, numbers: np.ndarray) -> float:
        """Summed over the documents' targets."""
        work = self._scoring(corpus, numbers)
        return total_loss(self.step, self.weights, work.calls)

    def sample(self, prompts: Sequence[np.ndarray], **settings: Any) -> list[list[Completion]]:
        """`settings` are those of `Decoding.sample`."""
        with self.caching():
            return self.completer.decoding.sample(self.weights, prompts, **settings)

    def corpus_of(self, documents: Iterable[Tokens]) -> Corpus:
        return Corpus.of_tokens(documents, self.step.spec.model.vocab_size, self.config.max_len)

    def _scoring(self, corpus: Corpus, numbers: np.ndarray) -> Work:
        if not self.step.evaluation:
            with self.caching(), watchdog.paused("compiling"):
                self.step.compile(training=False, evaluation=True)
        watchdog.reached("evaluating")  # the timeout is for one batch, however many are scored
        return prepare_scoring(Batch(numbers, 0), corpus, self.config.dispatch, self.step.spec)
