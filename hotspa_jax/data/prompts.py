"""Checks a record that is a preference pair, or a prompt alone, in TRL's formats."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotspa_jax.data.fields import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, checked_text, show
from hotspa_jax.data.messages import Messages, checked_messages, text_of
from hotspa_jax.data.reading import Reading, Report, Trap
from hotspa_jax.data.records import CHAT_AS_TEXT, Chat, Pair, Prompt, template_variables
from hotspa_jax.data.token_ids import Tokens, checked_ids

ANSWERS = ("chosen", "rejected")
PAIR_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")
_QUESTIONS = ("question", "instruction", "input", "context", "conversations")  # where other formats keep a prompt


def prompt_of(fields: Mapping[str, Any], reading: Reading, report: Report) -> Prompt | Tokens:
    if fields.get("prompt_ids") is not None:
        return Tokens(_some_ids(fields, "prompt_ids", reading))
    prompt = fields.get("prompt")
    if not isinstance(prompt, list | str) or not prompt:
        raise BadRecord(f"'prompt' should be a text or a list of messages, got {show(prompt)}")
    if isinstance(prompt, str):
        return Prompt(_text(fields, "prompt", report))
    chat = _chat(checked_messages(prompt, "prompt"), fields)
    if chat.messages[-1]["role"] == "assistant":
        raise BadRecord("'prompt' ends with the assistant's message, but the model is to write that")
    return Prompt(chat)


def pair_of(fields: Mapping[str, Any], reading: Reading, report: Report) -> Pair:
    if fields.get("chosen_ids") is not None or fields.get("rejected_ids") is not None:
        prompt, chosen, rejected = (_some_ids(fields, key, reading) for key in PAIR_IDS)
        is_tie = np.array_equal(chosen, rejected)
        pair = Pair(Tokens(prompt), Tokens(np.append(prompt, chosen)), Tokens(np.append(prompt, rejected)))
    else:
        is_chat = any(isinstance(fields.get(key), list | Mapping) for key in ("prompt", *ANSWERS))
        pair = _chat_pair(fields, report) if is_chat else _text_pair(fields, report)
        is_tie = pair.chosen == pair.rejected
    if is_tie:
        report(Trap.TIED_PAIR)
    return pair


def _text_pair(fields: Mapping[str, Any], report: Report) -> Pair:
    """Without a `prompt`, each answer has it at its start."""
    chosen, rejected = (_text(fields, key, report) for key in ANSWERS)
    if fields.get("prompt") is not None:
        prompt = _text(fields, "prompt", report)
        if prompt and chosen.startswith(prompt) and rejected.startswith(prompt):
            report(Trap.PROMPT_TWICE)
        pair = Pair(prompt, prompt + chosen, prompt + rejected)
    else:
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (they are no paths)
        pair = Pair(shared, chosen, rejected)
    if not pair.prompt:
        raise _no_prompt(fields)
    _report_unread(fields, ("system", *_QUESTIONS), str(pair.chosen), report)
    return pair


def _chat_pair(fields: Mapping[str, Any], report: Report) -> Pair:
    """The answers go on from `prompt`, or each is the whole chat."""
    chosen, rejected = (_messages(fields, key, "assistant") for key in ANSWERS)
    if chosen[0]["role"] == "assistant" and fields.get("prompt"):
        prompt = _messages(fields, "prompt", "user")
        chosen = prompt + chosen
        rejected = prompt + rejected
    else:
        differs = [ours != theirs for ours, theirs in zip(chosen[:-1], rejected[:-1], strict=False)]
        prompt = chosen[: [*differs, True].index(True)]
        if isinstance(fields.get("prompt"), list) and _messages(fields, "prompt", "user") != prompt:
            report(Trap.UNREAD_KEY)
    if not prompt:
        raise _no_prompt(fields)
    for key, messages in zip(ANSWERS, (chosen, rejected), strict=True):
        if not any(message["role"] == "assistant" for message in messages[len(prompt) :]):
            raise BadRecord(f"{key!r} has no 'assistant' message after the prompt")
    _report_unread(fields, ("prompt", *_QUESTIONS), "\n".join(map(text_of, chosen)), report)
    return Pair(_chat(prompt, fields), _chat(chosen, fields), _chat(rejected, fields))


def _chat(messages: Messages, fields: Mapping[str, Any]) -> Chat:
    if fields.get("system") and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": checked_text(fields["system"], "system")}, *messages]
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    chat = Chat(messages, turns, template_variables(fields))
    if chat.size > MAX_RECORD_BYTES:
        raise BadRecord(f"the chat {TOO_LARGE}")
    return chat


def _messages(fields: Mapping[str, Any], key: str, role: str) -> Messages:
    """A text beside messages is one message of this role."""
    value = fields.get(key)
    if isinstance(value, str):
        value = {"role": role, "content": value}
    messages = checked_messages([value] if isinstance(value, Mapping) else value, key)
    if not messages:
        raise BadRecord(f"{key!r} has no message")
    return messages


def _text(fields: Mapping[str, Any], key: str, report: Report) -> str:
    text = checked_text(fields.get(key), key)
    if text.startswith(CHAT_AS_TEXT):
        report(Trap.MESSAGES_AS_TEXT)
    return text


def _some_ids(fields: Mapping[str, Any], key: str, reading: Reading) -> np.ndarray:
    ids = checked_ids(fields.get(key), key, reading.vocab_size)
    if not len(ids):
        raise BadRecord(f"{key} is empty")
    return ids


def _report_unread(fields: Mapping[str, Any], keys: tuple[str, ...], held: str, report: Report) -> None:
    """Many datasets repeat the prompt beside the answers, which loses nothing."""
    if any(isinstance(fields.get(key), str) and fields[key].strip() not in held for key in keys):
        report(Trap.UNREAD_KEY)


def _no_prompt(fields: Mapping[str, Any]) -> BadRecord:
    hints = [f"; if {key!r} is the prompt, name it 'prompt'" for key in _QUESTIONS if fields.get(key)]
    return BadRecord(f"the pair has no 'prompt', and 'chosen' and 'rejected' do not start with one{''.join(hints[:1])}")
