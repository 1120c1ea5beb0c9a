"""Turns a chat, or a prompt with its completion, into tokens, and says which of them are targets."""

import datetime
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hotspa_jax.data import sandbox
from hotspa_jax.data.fields import BadRecord
from hotspa_jax.data.framing import Tokenizer
from hotspa_jax.data.messages import checked_messages, text_of
from hotspa_jax.data.reading import Report, Trap
from hotspa_jax.data.records import Chat, Completion
from hotspa_jax.data.token_ids import Tokens
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError

# Some templates write the date. In training it is fixed, so that a run has the same tokens on any day.
_TRAINING_DATE = "2025-01-01"


class ChatTemplate:
    """A tokenizer's chat templates, which Transformers renders in the sandbox. Threads may share it."""

    def __init__(self, files: TokenizerFiles) -> None:
        if files.tokenizer is None or not files.chat_templates:
            raise InputError(
                f"a chat needs a chat template, and the tokenizer {files.name} has none; set data.tokenizer to an "
                "instruction-tuned model's, or to a folder with the tokenizer and a chat_template.jinja"
            )
        self._files = files
        self._tokenizer = files.tokenizer

    def prompt(self, messages: Sequence[Mapping[str, Any]], as_in_training: bool = False) -> np.ndarray:
        """The int32 tokens after which the model writes its next answer. The date is today's, or training's."""
        try:
            chat = Chat(checked_messages(messages, "messages"), [], {})
            text = self._render(chat, _TRAINING_DATE if as_in_training else datetime.datetime.now().isoformat())["text"]
        except BadRecord as error:
            raise InputError(str(error)) from None
        return self._tokenizer.encode([text])[0].astype(np.int32)

    def before_answer(self, chat: Chat) -> np.ndarray:
        """The same for a record's chat, with its tools and other variables."""
        text = self._render(chat._replace(turns=[]), _TRAINING_DATE)["text"]
        return self._tokenizer.encode([text])[0].astype(np.int32)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
        try:
            reply = self._render(Chat(messages, [1], {}), _TRAINING_DATE)
        except BadRecord:  # it wants more of a chat than that
            return self._files.stop_ids
        ending = reply["text"].rpartition("Hello")[2]
        places = {ending.index(text): id_ for text, id_ in self._tokenizer.specials.items() if text in ending}
        return self._files.stop_ids | ({places[min(places)]} if places else set())

    def encode(self, chat: Chat, report: Report) -> Tokens:
        """As in Transformers, a token is a target if any of its characters is an answer's."""
        reply = self._render(chat, _TRAINING_DATE)
        try:
            reply["text"].encode(errors="surrogateescape" if self._files.name == "bytes" else "strict")
        except UnicodeEncodeError:
            raise BadRecord("the chat has a lone surrogate, which is not text; it is often half of an emoji") from None
        ids, offsets = self._tokenizer.locate(reply["text"])
        trained = np.zeros(len(ids), bool)
        for start, stop in reply["spans"]:
            if start < stop:
                trained |= (offsets[:, 0] < stop) & (offsets[:, 1] > start)
        if not trained[1:].any():
            raise BadRecord(f"the chat template of {self._files.name} leaves no token of an answer")
        if self._ending_ids.isdisjoint(ids[trained].tolist()):
            report(Trap.NO_STOP)
        for name in reply["traps"]:
            report(Trap[name])
        if any(token in text for text in map(text_of, chat.messages) for token in self._turn_tokens):
            report(Trap.TEMPLATED_TWICE)
        return Tokens(ids, trained)

    @cached_property
    def _ending_ids(self) -> frozenset[int]:
        """Any special token may end an answer: a tool call often has its own."""
        return self.stop_ids.union(self._tokenizer.specials.values())

    @cached_property
    def _turn_tokens(self) -> list[str]:
        """The special tokens that frame a turn. Others, such as <think>, may well stand in a message."""
        framing = {self._tokenizer.start, *self.stop_ids}
        return [token for token, id_ in self._tokenizer.specials.items() if id_ in framing]

    def _render(self, chat: Chat, now: str) -> dict[str, Any]:
        templates = self._files.chat_templates
        name = "tool_use" if "tools" in chat.variables and "tool_use" in templates else "default"
        if name not in templates:
            raise BadRecord(f"the tokenizer {self._files.name} has no default chat template, only {sorted(templates)}")
        try:
            return sandbox.render_chat(
                template=templates[name],
                variables=self._files.named_tokens | chat.variables,
                specials=list(self._tokenizer.specials),
                now=now,
                messages=chat.messages,
                turns=chat.turns,
            )
        except sandbox.SandboxError as error:
            raise BadRecord(f"the chat template of {self._files.name} fails: {str(error)!r}") from None


def encode_completion(tokenizer: Tokenizer, record: Completion) -> Tokens:
    """One text, framed as any other, whose prompt is not trained. A token that lies across the two is."""
    ids, _ = tokenizer.documents([record.prompt + record.completion])
    return Tokens(ids, np.arange(len(ids)) >= shared_start(ids[:-1], tokenizer.prompt(record.prompt)))


def as_completion(chat: Chat) -> Completion:
    """For a tokenizer without a template: the messages as paragraphs, of which the last is trained."""
    *prompt, answer = map(text_of, chat.messages)
    return Completion("".join(f"{paragraph}\n\n" for paragraph in prompt), answer)


def shared_start(a: np.ndarray, b: np.ndarray) -> int:
    """How many tokens two sequences have in common at their start."""
    size = min(len(a), len(b))
    return int(np.append(a[:size] != b[:size], True).argmax())
