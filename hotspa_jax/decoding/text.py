"""Between a user's prompts and token ids. Texts and chats are tokenized as the training data is."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hotspa_jax.data.chats import ChatTemplate, as_completion
from hotspa_jax.data.fields import BadRecord, show
from hotspa_jax.data.framing import Tokenizer
from hotspa_jax.data.messages import checked_messages
from hotspa_jax.data.records import Chat
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError

Prompt = Any  # a text, a chat as a list of messages, or token ids


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(message, Mapping) for message in prompt)


def is_ids(prompt: Prompt) -> bool:
    return not (isinstance(prompt, str) or is_chat(prompt))


class TextCodec:
    def __init__(self, files: TokenizerFiles, vocab_size: int) -> None:
        self._files = files
        self._vocab_size = vocab_size

    def encode(self, prompt: Prompt) -> np.ndarray:
        """The tokens to continue: a text after its start token, or a chat up to where the next answer begins."""
        if is_ids(prompt):
            return _token_ids(prompt)
        ids = self._chat(prompt) if is_chat(prompt) else self._tokenizer.prompt(checked_utf8(prompt))
        if not len(ids):
            raise InputError(f"the prompt is empty, and the tokenizer {self._files.name} has no start token")
        if (largest := ids.max()) >= self._vocab_size:
            raise InputError(
                f"the tokenizer {self._files.name} gives the id {largest}, but vocab_size is {self._vocab_size}"
            )
        return ids

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a text, and the one that ends an answer in the chat template."""
        return self._template.stop_ids if self._template else self._files.stop_ids

    def decode(self, tokens: Iterable[int], prompt: Prompt) -> str:
        """The text of a completion of `prompt`, without its stop token or any other special token."""
        return "".join(self.stream(tokens, prompt))

    def stream(self, tokens: Iterable[int], prompt: Prompt) -> Iterator[str]:
        """The same in pieces, as the tokens come."""
        # A text goes on from its prompt, perhaps with a space. An answer starts afresh.
        context: Sequence[int] | np.ndarray = () if is_chat(prompt) else self.encode(prompt)
        return self._tokenizer.stream((token for token in tokens if token not in self.stop_ids), context)

    def _chat(self, messages: Sequence[Mapping[str, Any]]) -> np.ndarray:
        try:
            checked = checked_messages(messages, "messages")
        except BadRecord as error:
            raise InputError(str(error)) from None
        if self._template:
            return self._template.prompt(checked, as_in_training=True)
        unanswered = Chat([*checked, {"role": "assistant", "content": ""}], [], {})
        return self._tokenizer.prompt(as_completion(unanswered).prompt)

    @functools.cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate(self._files) if self._files.chat_templates else None

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._files.tokenizer is None:
            raise InputError(
                f"text needs a tokenizer, and {self._files.name} has none; give token ids, or set data.tokenizer"
            )
        return self._files.tokenizer


def checked_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not UTF-8, at character {error.start + 1}") from None
    return text


def _token_ids(prompt: Prompt) -> np.ndarray:
    values = np.asarray(prompt).tolist() if hasattr(prompt, "__array__") else prompt
    is_list = isinstance(values, list | tuple | range)
    if not (is_list and all(isinstance(id_, int | np.integer) and abs(int(id_)) < 2**31 for id_ in values)):
        raise InputError(f"a prompt should be a text, a list of messages or a list of token ids, got {show(values)}")
    return np.array(values, np.int32)
