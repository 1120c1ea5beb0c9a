"""Predicting the next token, in pretraining and in supervised fine-tuning."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array

from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.model.loss import CROSS_ENTROPY, LOG_Z, TokenLoss
from hotspa_jax.objectives.objective import Lesson, Objective, Pack
from hotspa_jax.objectives.policy import Policy


def with_z_loss(factor: float, logprob: Array, extras: Mapping[str, Array]) -> Array:
    """PaLM's term, which keeps the logits from drifting."""
    return -logprob + factor * extras[LOG_Z] ** 2


class NextToken(Objective):
    def __init__(self, z_loss: float = 0.0) -> None:
        self.loss = TokenLoss(functools.partial(with_z_loss, z_loss)) if z_loss else CROSS_ENTROPY

    def prepare(self, corpus: Corpus, batch: Batch, pack: Pack) -> Callable[[Policy], Lesson]:
        extras = [corpus.extras[number] for number in batch.numbers] if corpus.extras else []
        lesson = Lesson(pack(batch, corpus, extras=extras), {})
        return lambda policy: lesson

    def evaluate(self, policy: Policy, corpus: Corpus, batches: Iterable[Batch]) -> dict[str, Any]:
        """Plain cross-entropy, whatever the loss, so that runs can be compared."""
        total = 0.0
        targets = 0
        documents = 0
        for batch in batches:
            total += policy.cross_entropy(corpus, batch.numbers)
            targets += int(corpus.targets[batch.numbers].sum())
            documents += len(batch.numbers)
        loss = total / targets
        with np.errstate(over="ignore"):
            return {"loss": loss, "perplexity": float(np.exp(loss)), "targets": targets, "documents": documents}
