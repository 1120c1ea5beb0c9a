"""What a caller asks to have sampled, checked and turned into samples."""

import collections
import dataclasses
import hashlib
import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from hotspa_jax.decoding.sampling import sample_key
from hotspa_jax.decoding.scheduler import Sample
from hotspa_jax.errors import InputError
from hotspa_jax.model.decoder import Architecture


@dataclasses.dataclass(frozen=True)
class Request:
    prompts: Sequence[np.ndarray]
    group: int
    max_tokens: int | Sequence[int] | np.ndarray
    temperature: float
    top_k: int | None
    stop_ids: Collection[int]
    seed: int
    step: int

    def samples(self, vocab_size: int, context: int) -> list[Sample]:
        """Prompt by prompt. A prompt that stands twice goes on numbering its group."""
        self._check_settings()
        numbered: collections.Counter[bytes] = collections.Counter()
        samples = []
        for index, (given, limit) in enumerate(zip(self.prompts, self._limits(), strict=True)):
            name = "the prompt" if len(self.prompts) == 1 else f"prompts[{index}]"
            prompt = checked_prompt(np.asarray(given), name, vocab_size, context)
            first = numbered[prompt.tobytes()]
            numbered[prompt.tobytes()] += self.group
            for number in range(first, first + self.group):
                key = sample_key(self.seed, self.step, prompt, number)
                samples.append(Sample(prompt, min(limit, context - len(prompt)), key))
        return samples

    def summary(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """For processes to compare."""
        return {
            "temperature": float(self.temperature),
            "top_k": self.top_k and int(self.top_k),
            "stop_ids": sorted(map(int, self.stop_ids)),
            "seed": int(self.seed),
            "max_tokens": [sample.limit for sample in samples],
            "the digest of the prompts": hashlib.sha256(b"".join(sample.key for sample in samples)).hexdigest(),
        }

    def _limits(self) -> list[int]:
        is_list = isinstance(self.max_tokens, list | tuple | np.ndarray)
        limits: Any = self.max_tokens if is_list else [self.max_tokens] * len(self.prompts)
        if len(limits) != len(self.prompts):
            raise InputError(f"max_tokens: has {len(limits)} values, but there are {len(self.prompts)} prompts")
        return [_whole(limit, "max_tokens", least=1) for limit in limits]

    def _check_settings(self) -> None:
        _whole(self.group, "group", least=1)
        _whole(self.seed, "seed", least=0)
        if self.top_k is not None:
            _whole(self.top_k, "top_k", least=1)
        if not (isinstance(self.temperature, numbers.Real) and 0 <= float(self.temperature) < math.inf):
            raise InputError(f"temperature: should be a number from 0 up, but is {self.temperature!r}")


def usable_context(model: Architecture, max_len: int) -> int:
    """The most tokens of a prompt with its completion. A run may train on more than the model was made for."""
    return model.context if model.has_position_table else max(model.context, max_len)


def checked_prompt(prompt: np.ndarray, name: str, vocab_size: int, context: int) -> np.ndarray:
    """Its ids as int32, if the model can continue them."""
    if not prompt.size:
        raise InputError(f"{name} is empty; a model needs at least one token to continue")
    if prompt.ndim != 1 or not np.issubdtype(prompt.dtype, np.integer):
        raise InputError(f"{name} should be a list of token ids, but is {prompt.dtype} of the shape {prompt.shape}")
    if len(prompt) >= context:
        raise InputError(f"{name} has {len(prompt):,} tokens, but the model's context is {context:,}")
    if (outside := prompt[(prompt < 0) | (prompt >= vocab_size)]).size:
        raise InputError(f"{name} has the token id {outside[0]}, but the model's ids are 0 to {vocab_size - 1}")
    return prompt.astype(np.int32)


def _whole(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name}: should be a whole number from {least} up, but is {value!r}")
    return int(value)
