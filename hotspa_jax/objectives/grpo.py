"""Group relative policy optimization (Shao et al., 2024), with the mean over the batch's tokens of DAPO.

A step samples a group of completions for each prompt, and trains on each by how far its reward is from its group's.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hotspa_jax.config.objective import GrpoConfig
from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.model.loss import TokenLoss
from hotspa_jax.objectives.objective import Lesson, Objective, Pack
from hotspa_jax.objectives.policy import Policy
from hotspa_jax.objectives.rollouts import Rollouts, spread

log = logging.getLogger("hotspa_jax")
LEAST_SPREAD = 1e-4  # added to the rewards' standard deviation, as in TRL


def clipped_surrogate(config: GrpoConfig, logprob: Array, extras: Mapping[str, Array]) -> Array:
    """With one update a step, the policy that sampled is the current one."""
    ratio = jnp.exp(logprob - extras.get("old_logprob", lax.stop_gradient(logprob)))
    clipped = jnp.clip(ratio, 1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
    loss = -jnp.minimum(ratio * extras["advantage"], clipped * extras["advantage"])
    if config.beta:  # with the ratio, the estimate's gradient is that of the divergence too
        gap = extras["reference_logprob"] - logprob
        loss += config.beta * ratio * (jnp.expm1(gap) - gap)
    return loss


def advantages_of(rewards: np.ndarray, scale: str) -> np.ndarray:
    """rewards: [prompts, group]. A NaN is a reward that is not known: it takes no part, and has the advantage 0."""
    known = np.ma.masked_invalid(rewards)
    advantages = known - known.mean(axis=1, keepdims=True)
    if scale != "none":
        advantages /= spread(rewards if scale == "group" else rewards.reshape(1, -1))[:, None] + LEAST_SPREAD
    is_tied = spread(rewards) == 0  # the mean of equal numbers may be off by a rounding error
    return np.where(is_tied[:, None], 0, advantages.filled(0))


class Grpo(Objective):
    def __init__(self, config: GrpoConfig, rollouts: Rollouts) -> None:
        self._config = config
        self._rollouts = rollouts
        self._has_drawn = False
        self.updates = config.num_iterations
        self.needs_reference = config.beta > 0
        self.scores = self.needs_reference or self.updates > 1
        extras = ("advantage", *["old_logprob"] * (self.updates > 1), *["reference_logprob"] * self.needs_reference)
        self.loss = TokenLoss(functools.partial(clipped_surrogate, config), extras, config.temperature)

    def check(self, corpus: Corpus) -> None:
        self._rollouts.check(corpus)

    def check_held_out(self, corpus: Corpus) -> None:
        self._rollouts.check(corpus)

    def prepare(self, corpus: Corpus, batch: Batch, pack: Pack) -> Callable[[Policy], Lesson]:
        return functools.partial(self._lesson, corpus, batch, pack)

    def evaluate(self, policy: Policy, corpus: Corpus, batches: Iterable[Batch]) -> dict[str, Any]:
        """Every evaluation draws the same noise, so that only the weights differ."""
        group = self._config.eval_group
        rollouts = [self._rollouts.draw(policy, corpus, batch.numbers, group, step=0) for batch in batches]
        rollout = functools.reduce(lambda first, second: first.join(second), rollouts)
        metrics = rollout.metrics()
        reward = metrics["reward"]
        return {"loss": None if reward is None else -reward, **metrics, "prompts": len(rollout.rewards)}

    def _lesson(self, corpus: Corpus, batch: Batch, pack: Pack, policy: Policy) -> Lesson:
        config = self._config
        step = policy.steps_done + 1
        rollout = self._rollouts.draw(policy, corpus, batch.numbers, config.group, step)
        advantages = advantages_of(rollout.rewards, config.scale_rewards)
        if not (self._has_drawn or advantages.any()):
            log.warning("in step %d each group's rewards are equal, so it teaches nothing; look at samples/", step)
        self._has_drawn = True
        self._rollouts.show(rollout, advantages, step)
        documents = policy.corpus_of(rollout.documents(without_cut_off=config.mask_truncated_completions))
        metrics = rollout.metrics()
        targets = int(documents.targets.sum())

        # Without a KL term, a completion with no advantage adds nothing to the gradient, so it need not run.
        matters = (documents.targets > 0) & (self.needs_reference | (advantages.ravel() != 0))
        numbers = np.flatnonzero(matters) if matters.any() else np.arange(1)
        columns = {"advantage": [np.asarray(advantage, np.float32) for advantage in advantages.ravel()[numbers]]}
        if self.scores:
            columns["old_logprob"] = policy.logprobs(documents, numbers)
        if self.needs_reference:
            columns["reference_logprob"] = policy.reference().logprobs(documents, numbers)
            gap = np.concatenate(columns["reference_logprob"]) - np.concatenate(columns["old_logprob"], dtype=float)
            metrics["kl"] = float((np.expm1(gap) - gap).sum() / max(targets, 1))
        extras = [{name: columns[name][index] for name in self.loss.extras} for index in range(len(numbers))]
        work = pack(Batch(numbers, batch.end), documents, extras=extras)
        return Lesson(dataclasses.replace(work, targets=targets), metrics)
