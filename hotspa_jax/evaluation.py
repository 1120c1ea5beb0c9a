"""Held-out loss and perplexity: forward passes through the run's buckets."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from rich.console import Console

from hotspa_jax.config import Config
from hotspa_jax.data.batches import Batch, Batches
from hotspa_jax.data.corpus import cache_dir_of, corpus_for, written_by
from hotspa_jax.data.reading import RULES
from hotspa_jax.data.sources import find_sources
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError
from hotspa_jax.model.decoder import Weights
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.feed import Work, prepare_scoring
from hotspa_jax.step.forward import total_loss

log = logging.getLogger("hotspa_jax")


class HeldOut:
    """The documents of `eval.files`, or the caller's own, read as the training data is. Every process makes one."""

    def __init__(
        self,
        config: Config,
        vocab_size: int,
        console: Console,
        documents: Iterable[Any] | None = None,
        rules: int = RULES,
    ) -> None:
        if documents is None and not config.eval.files:
            raise InputError("eval.files: is required; list the held-out files, as in eval.files=held-out.jsonl")
        self._data = config.data.model_copy(update={"shuffle": False})
        self._dispatch = config.dispatch
        with peers.together():
            self.corpus = corpus_for(config, vocab_size, console, documents, held_out=True, rules=rules)
        peers.require_same({"the digest of the held-out data": self.corpus.digest})
        if documents is None:
            _warn_of_overlap(config, rules)
        total = len(self.corpus.lengths)
        count = min(config.eval.max_documents or total, total)
        self._numbers = np.arange(count) * total // count  # evenly spaced, so that every file has its share
        if not self.corpus.targets[self._numbers].any():
            where = "eval.files" if documents is None else "documents"
            raise InputError(f"{where}: the held-out documents have no token to predict ({self.corpus.summary})")

    def score(self, step: CompiledStep, weights: Weights) -> dict[str, Any]:
        def feed(batch: Batch) -> Work:
            batch = Batch(self._numbers[batch.numbers], batch.end)
            return prepare_scoring(batch, self.corpus, self._dispatch, step.spec)

        batches = Batches(self.corpus.lengths[self._numbers], self._data, seed=0, epochs=1)
        total = 0.0
        targets = 0
        with contextlib.closing(batches.stream(0, feed)) as stream:
            for work in stream:
                watchdog.reached("evaluating")  # the timeout is for one batch, however many are held out
                total += total_loss(step, weights, work.calls)
                targets += work.targets
        loss = total / targets
        with np.errstate(over="ignore"):
            return {
                "loss": loss,
                "perplexity": float(np.exp(loss)),
                "targets": targets,
                "documents": len(self._numbers),
            }


def describe(score: dict[str, Any]) -> str:
    return "loss {loss:.4f}, perplexity {perplexity:,.2f}, on {targets:,} targets in {documents:,} documents".format(
        **score
    )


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
