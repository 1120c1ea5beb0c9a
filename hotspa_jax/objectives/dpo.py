"""Direct preference optimization (Rafailov et al., 2023).

A pair's loss joins two documents, which may run in different buckets. So forward passes score all answers first, the
host finds the loss's derivative by each answer's log-probability, and the step trains with that as its tokens' weight.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from rich.console import Console
from scipy.special import expit, log_expit

from hotspa_jax.config.objective import DpoConfig
from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.model.loss import TokenLoss
from hotspa_jax.objectives.objective import Lesson, Objective, Pack
from hotspa_jax.objectives.policy import Policy
from hotspa_jax.objectives.reference_sums import ReferenceSums, summed_logprobs


def tangent(logprob: Array, extras: Mapping[str, Array]) -> Array:
    """At the current weights, it has the value and the gradient of the loss that the host found."""
    return extras["value"] + extras["slope"] * (logprob - lax.stop_gradient(logprob))


class Dpo(Objective):
    loss = TokenLoss(tangent, ("slope", "value"))
    scores = True
    needs_reference = True

    def __init__(self, config: DpoConfig, reference: ReferenceSums) -> None:
        self._config = config
        self._reference = reference

    def begin(self, policy: Policy, expected: Sequence[tuple[Corpus, Iterable[Batch]]], console: Console) -> None:
        self._reference.fill(policy, expected, console)

    def prepare(self, corpus: Corpus, batch: Batch, pack: Pack) -> Callable[[Policy], Lesson]:
        return functools.partial(self._lesson, corpus, batch, pack)

    def evaluate(self, policy: Policy, corpus: Corpus, batches: Iterable[Batch]) -> dict[str, Any]:
        pairs = [batch.numbers for batch in batches]
        rewards = np.concatenate([self._rewards(policy, corpus, own) for own in pairs])
        rewards = rewards[_counted(corpus, np.concatenate(pairs))]
        losses, _ = self._losses_and_slopes(rewards)
        return {"loss": float(losses.mean()), **_metrics(rewards), "pairs": len(rewards)}

    def _lesson(self, corpus: Corpus, batch: Batch, pack: Pack, policy: Policy) -> Lesson:
        counted = _counted(corpus, batch.numbers)
        rewards = self._rewards(policy, corpus, batch.numbers)[counted]
        losses, slopes = self._losses_and_slopes(rewards)
        documents = corpus.documents_of(batch.numbers[counted])
        # The step takes a mean over targets, and DPO one over pairs.
        weights = np.outer(slopes, [1, -1]).ravel() * corpus.targets[documents].sum() / len(losses)
        value = np.asarray(losses.mean(), np.float32)
        extras = [{"slope": np.asarray(weight, np.float32), "value": value} for weight in weights]
        return Lesson(pack(Batch(documents, batch.end), corpus, extras=extras), _metrics(rewards))

    def _rewards(self, policy: Policy, corpus: Corpus, pairs: np.ndarray) -> np.ndarray:
        """[pairs, 2]: the implicit rewards of the chosen and the rejected answer."""
        documents = corpus.documents_of(pairs)
        gains = summed_logprobs(policy, corpus, documents) - self._reference.of(policy, corpus, documents)
        return self._config.beta * gains.reshape(-1, 2)

    def _losses_and_slopes(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's loss, and its derivative by the chosen answer's log-probability."""
        margins = rewards[:, 0] - rewards[:, 1]
        flipped = self._config.label_smoothing
        losses = -(1 - flipped) * log_expit(margins) - flipped * log_expit(-margins)
        return losses, self._config.beta * (flipped - expit(-margins))


def _counted(corpus: Corpus, pairs: np.ndarray) -> np.ndarray:
    """[pairs]: false where `max_len` left no token of the answers. If that is all, the step has no target."""
    has_answers = corpus.targets[corpus.documents_of(pairs)].reshape(-1, 2).any(axis=1)
    return has_answers if has_answers.any() else ~has_answers


def _metrics(rewards: np.ndarray) -> dict[str, float]:
    chosen, rejected = rewards.T
    return {
        "rewards/chosen": float(chosen.mean()),
        "rewards/rejected": float(rejected.mean()),
        "rewards/margins": float((chosen - rejected).mean()),
        "rewards/accuracies": float((chosen > rejected).mean()),
    }
