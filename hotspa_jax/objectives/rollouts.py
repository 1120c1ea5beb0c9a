"""Samples groups of completions from the current weights, and has them rewarded."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotspa_jax.config import Config
from hotspa_jax.config.objective import GrpoConfig
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.data.token_ids import Tokens
from hotspa_jax.decoding.engine import Completion
from hotspa_jax.decoding.text import TextCodec
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.monitor.samples import Sample, write_samples
from hotspa_jax.objectives.policy import Policy
from hotspa_jax.objectives.rewards import JUDGE, Group, Rewards

SHOWN = 16  # completions a step in the run folder, in whole groups where they are no larger


class RewardError(Exception):
    """Every process gets it, and between two updates. So the run can still be saved."""


class BadReward(RewardError, InputError):
    pass


class NoReward(RewardError, RunError):
    pass


def spread(rewards: np.ndarray) -> np.ndarray:
    """[groups, group] -> [groups]: the sample standard deviation of the rewards that are known, or 0."""
    known = np.ma.masked_invalid(rewards)
    shifted = known - known.max(axis=1, keepdims=True)  # so that equal rewards give exactly 0
    squares = ((shifted - shifted.mean(axis=1, keepdims=True)) ** 2).sum(axis=1).filled(0)
    return np.sqrt(squares / np.maximum(known.count(axis=1) - 1, 1))


@dataclasses.dataclass(frozen=True)
class Rollout:
    prompts: list[np.ndarray]
    completions: list[list[Completion]]  # a group for each prompt
    groups: list[Group]  # the same, as rewards see them
    parts: dict[str, np.ndarray]  # each reward's [prompts, group], with NaN for a verdict that could not be read

    @property
    def rewards(self) -> np.ndarray:
        return np.sum(list(self.parts.values()), axis=0)

    def join(self, other: "Rollout") -> "Rollout":
        parts = {name: np.concatenate([own, other.parts[name]]) for name, own in self.parts.items()}
        return Rollout(
            self.prompts + other.prompts, self.completions + other.completions, self.groups + other.groups, parts
        )

    def documents(self, without_cut_off: bool) -> Iterator[Tokens]:
        """Each prompt with each of its completions, whose tokens are the targets if it has a reward."""
        for prompt, group, rewards in zip(self.prompts, self.completions, self.rewards, strict=True):
            for completion, reward in zip(group, rewards, strict=True):
                ids = np.concatenate([prompt, completion.tokens])
                counts = not np.isnan(reward) and not (without_cut_off and completion.cut_off)
                yield Tokens(ids, counts & (np.arange(len(ids)) >= len(prompt)))

    def metrics(self) -> dict[str, Any]:
        completions = [completion for group in self.completions for completion in group]
        lengths = [len(completion.tokens) for completion in completions]
        cut_off = sum(completion.cut_off for completion in completions)
        rewards = self.rewards
        metrics = {
            "reward": _mean(rewards),
            "reward_std": float(spread(rewards.reshape(1, -1))[0]),
            "completions/mean_length": float(np.mean(lengths)),
            "completions/max_length": max(lengths),
            "completions/cut_off": cut_off,
            "completions/clipped_ratio": cut_off / len(completions),
        }
        if rewards.shape[1] > 1:
            metrics["frac_reward_zero_std"] = float((spread(rewards) == 0).mean())
        if len(self.parts) > 1:
            metrics |= {f"rewards/{name}/mean": _mean(part) for name, part in self.parts.items()}
        if JUDGE in self.parts:
            metrics["judge/unreadable"] = int(np.isnan(self.parts[JUDGE]).sum())
        return metrics


class Rollouts:
    """Only process 0 computes rewards, so that a judge is asked once and all processes train on the same numbers."""

    def __init__(self, config: Config, settings: GrpoConfig) -> None:
        self._settings = settings
        self._seed = config.seed
        self._max_len = config.max_len
        self._may_truncate = config.data.overlong == "truncate"
        self._folder = config.output_dir
        with peers.together():
            self._rewards = Rewards(settings) if peers.rank() == 0 else None

    def check(self, corpus: Corpus) -> None:
        room = 1 if self._may_truncate else self._settings.max_tokens
        too_long = np.flatnonzero(corpus.lengths + room > self._max_len)
        if len(too_long):
            remedy = "" if self._may_truncate else ", lower max_tokens, or set data.overlong to truncate"
            raise InputError(
                f"{corpus.place(too_long[0])}: the prompt's {corpus.lengths[too_long[0]]:,} tokens leave no room for "
                f"objective.max_tokens, {self._settings.max_tokens:,}, within max_len, {self._max_len:,} "
                f"({len(too_long):,} of {corpus.examples:,} prompts); add a longer bucket{remedy}"
            )

    def draw(self, policy: Policy, corpus: Corpus, numbers: np.ndarray, group: int, step: int) -> Rollout:
        settings = self._settings
        prompts = corpus.read(numbers)
        watchdog.reached("generating")
        completions = policy.sample(
            prompts,
            group=group,
            max_tokens=[min(settings.max_tokens, self._max_len - len(prompt)) for prompt in prompts],
            temperature=settings.temperature,
            top_k=settings.top_k,
            stop_ids=policy.completer.stop_ids(for_ids=all(corpus.columns[n].get("prompt") is None for n in numbers)),
            seed=self._seed,
            step=step,
        )
        watchdog.reached("computing the rewards")
        codec = policy.completer.codec
        groups = [_group(codec, corpus, number, own) for number, own in zip(numbers, completions, strict=True)]
        try:
            parts = peers.from_process_0(lambda: self._rewards and self._rewards(groups))
        except InputError as error:
            raise BadReward(str(error)) from error.__cause__
        except RunError as error:
            raise NoReward(str(error)) from None
        return Rollout(prompts, completions, groups, {name: np.reshape(x, (-1, group)) for name, x in parts.items()})

    def show(self, rollout: Rollout, advantages: np.ndarray, step: int) -> None:
        """Write the first groups to the run folder."""
        size = advantages.shape[1]
        samples = [
            Sample(group.prompt, group.completions[n], float(rewards[n]), float(own[n]), completions[n].cut_off)
            for group, completions, rewards, own in zip(
                rollout.groups[: max(SHOWN // size, 1)], rollout.completions, rollout.rewards, advantages, strict=False
            )
            for n in range(min(size, SHOWN))
        ]
        peers.from_process_0(lambda: write_samples(self._folder, step, samples))


def _group(codec: TextCodec, corpus: Corpus, number: int, completions: list[Completion]) -> Group:
    """As in TRL, the completions of a chat are lists of one message. Those of token ids are token ids."""
    columns = dict(corpus.columns[number])
    ids = columns.pop("prompt_ids", None)
    prompt = columns.pop("prompt", None)
    tokens = [completion.tokens.tolist() for completion in completions]
    if ids is not None and prompt is None:
        return Group(corpus.read([number])[0].tolist(), tokens, tokens, columns, lambda: corpus.place(number))
    texts: list[Any] = [codec.decode(own, prompt) for own in tokens]
    if not isinstance(prompt, str):
        texts = [[{"role": "assistant", "content": text}] for text in texts]
    return Group(prompt, texts, tokens, columns, lambda: corpus.place(number))


def _mean(rewards: np.ndarray) -> float | None:
    known = rewards[~np.isnan(rewards)]
    return float(known.mean()) if known.size else None
