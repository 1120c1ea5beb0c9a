"""Text from a stored run: the continuation of a prompt, or the answers in a chat."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from hotspa_jax.data.chats import ChatTemplate
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError
from hotspa_jax.model.generation import Generator, Sampler
from hotspa_jax.run.stored import StoredRun
from hotspa_jax.step.hot import DTYPES

log = logging.getLogger("hotspa_jax")


class Writer:
    """Each method yields pieces of text as they come."""

    def __init__(self, run: StoredRun, files: TokenizerFiles | None, sampler: Sampler, limit: int) -> None:
        if files is None or files.tokenizer is None:
            raise InputError(f"{run.folder} was trained on token ids, without a tokenizer; name one with --tokenizer")
        self._run, self._files, self._tokenizer = run, files, files.tokenizer
        self._sampler, self._limit = sampler, limit
        self._context = max(run.architecture.context, run.config.max_len)

    def complete(self, prompt: str) -> Iterator[str]:
        ids = self._tokenizer.prompt(_checked(prompt)).tolist()
        return self._tokenizer.stream(self._tokens(ids, self._files.stop_ids), ids)

    def chat(self, questions: Iterable[str]) -> Iterator[Iterator[str]]:
        """An answer to each question. The oldest turns are forgotten when the context has no room for an answer."""
        template, messages = ChatTemplate(self._files), []
        room = self._context - min(self._limit, self._context // 2)
        _ = self._generator  # the wait comes before the first question
        for question in questions:
            messages.append({"role": "user", "content": _checked(question)})
            while len(ids := template.prompt(messages).tolist()) > room and len(messages) > 1:
                log.warning("the chat has filled the model's context of %d; forgetting its oldest turn", self._context)
                del messages[:2]
            shown, kept = itertools.tee(self._tokenizer.stream(self._tokens(ids, template.stop_ids)))
            yield shown
            messages.append({"role": "assistant", "content": "".join(kept)})

    def _tokens(self, prompt: list[int], stops: frozenset[int]) -> Iterator[int]:
        if not prompt:
            raise InputError(f"the prompt is empty, and the tokenizer {self._files.name} has no start token")
        if len(prompt) >= self._context:
            raise InputError(f"the prompt has {len(prompt):,} tokens, but the model's context is {self._context:,}")
        if max(prompt) >= (size := self._run.architecture.vocab_size):
            raise InputError(f"the tokenizer {self._files.name} gives the id {max(prompt)}, but vocab_size is {size}")
        tokens = self._generator(prompt, min(self._limit, self._context - len(prompt)), self._sampler)
        return itertools.takewhile(lambda token: token not in stops, tokens)

    @functools.cached_property
    def _generator(self) -> Generator:
        run, devices = self._run, jax.local_devices()
        dtype = np.dtype(DTYPES[run.config.precision])
        if devices[0].platform == "cpu":
            dtype, devices = np.dtype(np.float32), devices[:1]
        return run.reading(lambda checkpoint: Generator(run.architecture, run.merged(checkpoint, dtype), devices))


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not UTF-8, at character {error.start + 1}") from None
    return text
