"""`Trainer.generate`: a completion for each of the caller's prompts, in the form that the prompt has."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import BYTES, TokenizerFiles
from hotspa_jax.decoding.engine import Decoding
from hotspa_jax.decoding.text import Prompt, TextCodec, is_ids
from hotspa_jax.distributed import peers
from hotspa_jax.errors import InputError
from hotspa_jax.model.decoder import Weights
from hotspa_jax.step.spec import StepSpec


class Completer:
    """A run's tokenizer, with decoding under its present buckets."""

    def __init__(self, config: Config, spec: StepSpec, tokenizer: TokenizerFiles) -> None:
        self._spec = spec
        self.codec = TextCodec(tokenizer, spec.model.vocab_size)
        is_named = config.data.tokenizer or config.model.get("from_pretrained")
        self._ids_have_an_end = is_named or spec.model.vocab_size == BYTES.size

    @functools.cached_property
    def decoding(self) -> Decoding:
        return Decoding(self._spec)

    def stop_ids(self, for_ids: bool) -> Collection[int]:
        """A run on token ids need name no tokenizer, and the default's end token then means nothing to its model."""
        return self.codec.stop_ids if self._ids_have_an_end or not for_ids else ()

    def __call__(self, master_weights: Weights, prompts: Iterable[Prompt], **settings: Any) -> list[str | list[int]]:
        """`settings` are those of `Decoding.sample`."""
        with peers.together():
            if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
                raise InputError(f"prompts: should be a list, even of one prompt, but is a {type(prompts).__name__}")
            prompts = list(prompts)
            encoded = []
            for index, prompt in enumerate(prompts):
                try:
                    encoded.append(self.codec.encode(prompt))
                except InputError as error:
                    raise InputError(f"prompts[{index}]: {error}") from None
            stop_ids = self.stop_ids(for_ids=all(map(is_ids, prompts)))
        groups = self.decoding.sample(master_weights, encoded, group=1, stop_ids=stop_ids, **settings)
        return [
            completion.tokens.tolist() if is_ids(prompt) else self.codec.decode(completion.tokens, prompt)
            for prompt, [completion] in zip(prompts, groups, strict=True)
        ]
