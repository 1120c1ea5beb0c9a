"""Held-out examples, which the run's objective scores."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from rich.console import Console

from hotspa_jax.config import Config
from hotspa_jax.data.batches import Batch, Batches
from hotspa_jax.data.corpus import cache_dir_of, corpus_for, written_by
from hotspa_jax.data.reading import RULES
from hotspa_jax.data.sources import find_sources
from hotspa_jax.distributed import peers
from hotspa_jax.errors import InputError
from hotspa_jax.objectives.objective import Objective
from hotspa_jax.objectives.policy import Policy

log = logging.getLogger("hotspa_jax")


class HeldOut:
    """The examples of `eval.files`, or the caller's own, read as the training data is. Every process makes one."""

    def __init__(
        self,
        config: Config,
        objective: Objective,
        vocab_size: int,
        console: Console,
        documents: Iterable[Any] | None = None,
        rules: int = RULES,
    ) -> None:
        if documents is None and not config.eval.files:
            raise InputError("eval.files: is required; list the held-out files, as in eval.files=held-out.jsonl")
        self._data = config.data.model_copy(update={"shuffle": False})
        self._objective = objective
        with peers.together():
            self.corpus = corpus_for(config, vocab_size, console, documents, held_out=True, rules=rules)
        peers.require_same({"the digest of the held-out data": self.corpus.digest})
        if documents is None:
            _warn_of_overlap(config, rules)
        total = self.corpus.examples
        count = min(config.eval.max_documents or total, total)
        self._numbers = np.arange(count) * total // count  # evenly spaced, so that every file has its share
        self._documents = self.corpus.documents_of(self._numbers)
        objective.check_held_out(self.corpus)
        if config.objective.records != "prompts" and not self.corpus.targets[self._documents].any():
            where = "eval.files" if documents is None else "documents"
            raise InputError(f"{where}: the held-out documents have no token to predict ({self.corpus.summary})")

    def batches(self) -> Iterator[Batch]:
        lengths = self.corpus.lengths[self._documents].reshape(len(self._numbers), -1).sum(axis=1)
        for batch in Batches(lengths, self._data, seed=0, epochs=1).at(0):
            yield Batch(self._numbers[batch.numbers], batch.end)

    def score(self, policy: Policy) -> dict[str, Any]:
        return self._objective.evaluate(policy, self.corpus, self.batches())


def _warn_of_overlap(config: Config, rules: int) -> None:
    """As when the held-out file lies in the folder that is trained on."""
    with contextlib.suppress(InputError):  # a checkpoint can be evaluated without its training data
        places = cache_dir_of(config), written_by(config)
        trained, held_out = (
            {source.path.resolve() for source in find_sources(files, *places, key, rules)[0]}
            for key, files in {"data.files": config.data.files, "eval.files": config.eval.files}.items()
        )
        if both := trained & held_out:
            log.warning("%s is in both data.files and eval.files, so it is not held out", min(both))
