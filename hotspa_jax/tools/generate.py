"""Text from a stored run: the continuation of a prompt, or the answers in a chat."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from hotspa_jax.checkpoint.checkpoints import Checkpoint
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.data.chats import ChatTemplate
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.decoding.request import Request, checked_prompt, usable_context
from hotspa_jax.decoding.stream import Stream
from hotspa_jax.decoding.text import TextCodec, checked_utf8
from hotspa_jax.errors import InputError
from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.step.spec import DTYPES

log = logging.getLogger("hotspa_jax")
HUMAN = "<human>:"
BOT = "<bot>:"


class Writer:
    """Generates text from a stored run, and yields it in pieces as they come."""

    def __init__(
        self, run: StoredRun, files: TokenizerFiles | None, limit: int, temperature: float, top_k: int | None, seed: int
    ) -> None:
        if files is None or files.tokenizer is None:
            raise InputError(f"{run.folder} was trained on token ids, without a tokenizer; name one with --tokenizer")
        self._run = run
        self._files = files
        self._tokenizer = files.tokenizer
        self._codec = TextCodec(files, run.architecture.vocab_size)
        self._limit = limit
        self._request = functools.partial(
            Request, group=1, max_tokens=limit, temperature=temperature, top_k=top_k, seed=seed
        )
        self._context = usable_context(run.architecture, run.config.max_len)

    def complete(self, prompt: str) -> Iterator[str]:
        ids = self._codec.encode(prompt)
        return self._tokenizer.stream(self._tokens(ids, self._files.stop_ids), ids)

    def chat(self) -> Callable[[str], Iterator[str]]:
        """A function that answers the next question. One that it refuses leaves the chat as it was."""
        template = ChatTemplate(self._files) if self._files.chat_template else _OigTemplate(self._files)
        history: list[dict[str, str]] = []
        room = self._context - min(self._limit, self._context // 2)
        _ = self._stream  # the wait comes before the first question

        def answer(question: str) -> Iterator[str]:
            messages = [*history, {"role": "user", "content": checked_utf8(question)}]
            ids = template.prompt(messages)
            while len(ids) > room and len(messages) > 1:
                del messages[:2]
                ids = template.prompt(messages)
            pieces = self._tokenizer.stream(self._tokens(ids, template.stop_ids))
            for _ in range((len(history) + 1 - len(messages)) // 2):
                log.warning("the chat has filled the model's context of %d; forgetting its oldest turn", self._context)
            text = ""
            for piece in template.one_turn(pieces) if isinstance(template, _OigTemplate) else pieces:
                text += piece
                yield piece
            history[:] = [*messages, {"role": "assistant", "content": text}]

        return answer

    def _tokens(self, prompt: np.ndarray, stop_ids: frozenset[int]) -> Iterator[int]:
        """A bad prompt is refused before the weights are read."""
        checked_prompt(prompt, "the prompt", self._run.architecture.vocab_size, self._context)
        tokens = self._stream(self._request([prompt], stop_ids=stop_ids, step=self._run.step))
        return (token for token in tokens if token not in stop_ids)

    @functools.cached_property
    def _stream(self) -> Stream:
        run = self._run
        devices = jax.local_devices()
        dtype = np.dtype(DTYPES[run.config.precision])
        if devices[0].platform == "cpu":
            dtype = np.dtype(np.float32)
            devices = devices[:1]

        def read(checkpoint: Checkpoint) -> Stream:
            if run.architecture.quantize:  # merged, it might not fit
                return Stream(run.architecture, _as_held(run, checkpoint, dtype), devices, self._context)
            return Stream(run.architecture.as_merged, run.merged(checkpoint, dtype), devices, self._context)

        return run.reading(read)


def _as_held(run: StoredRun, checkpoint: Checkpoint, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    for name, spec in weight_specs(run.architecture).items():
        like = run.like([name], jax.local_devices(backend="cpu")[0])
        yield name, np.asarray(checkpoint.read({"weights": like})["weights"][name], spec.working_dtype(dtype))


class _OigTemplate:
    """Turns as OIG's texts spell them, for a tokenizer with no chat template. No token ends one."""

    def __init__(self, files: TokenizerFiles) -> None:
        assert files.tokenizer
        log.warning("the tokenizer has no chat template, so turns are written as in OIG: %s and %s", HUMAN, BOT)
        self._tokenizer = files.tokenizer
        self.stop_ids = files.stop_ids

    def prompt(self, messages: list[dict[str, str]]) -> np.ndarray:
        turns = [f"{HUMAN if turn['role'] == 'user' else BOT} {turn['content']}\n" for turn in messages]
        return self._tokenizer.prompt("".join(turns) + BOT)

    @staticmethod
    def one_turn(pieces: Iterable[str]) -> Iterator[str]:
        """The text before the model starts another turn. What may be the start of one is held back."""
        text = ""
        emitted = 0
        for piece in pieces:
            text, *ended = re.split(f"{HUMAN}|{BOT}", (text + piece).lstrip())
            if ended:
                break
            unsure = max(n for mark in (HUMAN, BOT) for n in range(len(mark)) if text.endswith(mark[:n]))
            sure = text[: len(text) - unsure].rstrip()
            yield sure[emitted:]
            emitted = len(sure)
        yield text.rstrip()[emitted:]
