"""Checks one record and takes its text, token ids or chat, whatever format it came in."""

import dataclasses
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.data.fields import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, InPlace, checked_text, parsed, show
from hotspa_jax.data.first_rules import as_first_read, is_plain
from hotspa_jax.data.messages import TRAINING_SWITCHES, Message, Messages, alpaca_messages, checked_messages, text_of
from hotspa_jax.data.reading import FIRST_RULES, RULES, Reading, Report, Trap
from hotspa_jax.data.token_ids import IGNORED, TOKEN_KEYS, Tokens, checked_tokens

_SHAREGPT_KEYS = ("conversations", "conversation")
# A record needs `data.text_key`, or all keys of one of these.
_KINDS = (("input_ids",), ("messages",), ("prompt", "completion"), ("instruction", "output"), *zip(_SHAREGPT_KEYS))
DOCUMENT_KEYS = frozenset(key for kind in _KINDS for key in kind)
_VERDICTS = ("label", "kto_tag")  # whether an example is to be imitated, as TRL and LLaMA-Factory spell it
_QUALIFIERS = frozenset([*TOKEN_KEYS, *_VERDICTS, "weight"])  # they say what of a record is trained
_CHAT_KEYS = ("tools", "functions", "system", "documents", "chat_template_kwargs", "input", "history")
_WORD_KEYS = ("system", "system_prompt", "context", "prompt", "completion", "instruction", "input", "output")
# All that is read, beside data.text_key.
KEYS = frozenset([*DOCUMENT_KEYS, *_QUALIFIERS, *_CHAT_KEYS, *_WORD_KEYS, "extras"])

_RESERVED_VARIABLES = {"messages", "chat_template", "add_generation_prompt", "continue_final_message"}
_MODELS_ROLES = ("gpt", "model", "bot", "chatbot", "ai", "function_call", "tool_call")
CHAT_AS_TEXT = ('[{"role"', '[{"content"', '[{"from"', '{"messages"', "[{'role'", "[{'content'")


class Chat(NamedTuple):
    messages: Messages
    turns: list[int]  # the messages to train on
    variables: dict[str, Any]  # for the template, such as `tools`
    needs_template: bool = True  # an Alpaca record can do without

    @property
    def size(self) -> int:
        return sum(len(text_of(message)) + 64 for message in self.messages)


class Completion(NamedTuple):
    prompt: str
    completion: str

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.completion)


class Prompt(NamedTuple):
    """What the model is to go on from."""

    start: str | Chat

    @property
    def size(self) -> int:
        return len(self.start) if isinstance(self.start, str) else self.start.size


class Pair(NamedTuple):
    """A preference. Each answer has the prompt at its start, and all three are of one type."""

    prompt: str | Chat | Tokens
    chosen: str | Chat | Tokens
    rejected: str | Chat | Tokens

    @property
    def size(self) -> int:
        return sum(len(part) if isinstance(part, str) else part.size for part in self)


Content = str | Tokens | Chat | Completion | InPlace | Prompt | Pair
Record = tuple[Content, int, int]  # with which of the corpus's files it is in, and its line


def content_of(fields: Mapping[str, Any], reading: Reading, report: Report) -> Content:
    """The document of the first kind that has a value. A table that mixes kinds has null in the others."""
    text = fields.get(reading.text_key)
    if type(text) is str and text and KEYS.isdisjoint(fields):  # the common case, quickly
        return _text(text, reading.text_key, report)
    if fields.get("extras") is not None:
        report(Trap.HAS_EXTRAS)
    if reading.rules == FIRST_RULES:
        return _first_content(fields, reading, report)
    content = _content(fields, reading, report)
    _check_qualifiers(fields, content, reading.text_key, report)
    if isinstance(content, Chat | Completion) and _leaves_out_words(fields, content):
        report(Trap.UNREAD_KEY)
    return content


def holds_documents(keys: Collection[str], text_key: str) -> bool:
    """Whether a table with these columns can hold documents."""
    return text_key in keys or any(all(key in keys for key in kind) for kind in _KINDS)


def lacking(text_key: str, keys: list[Any], noun: str) -> str:
    found = f"its {noun} are {', '.join(map(reprlib.repr, keys[:20]))}" if keys else "it is empty"
    if "chosen" in keys or "chosen_ids" in keys:
        found += "; preference pairs need objective.name: dpo"
    return (
        f"none of {text_key!r} (data.text_key), 'input_ids', 'messages', 'conversations', "
        f"'instruction' with 'output', and 'prompt' with 'completion'; {found}"
    )


def _first_content(fields: Mapping[str, Any], reading: Reading, report: Report) -> Content:
    """The record under the first rules, with a report where today's would give something else."""
    content = _content(as_first_read(fields, reading.text_key), reading, report)
    try:
        today = content_of(fields, dataclasses.replace(reading, rules=RULES), lambda trap: None)
    except BadRecord:
        today = None
    if isinstance(content, Tokens) and isinstance(today, Tokens):
        same = np.array_equal(content.ids, today.ids) and (today.trained is None or today.trained[1:].all())
    else:
        same = type(content) is type(today) and content == today
    if not same:
        report(Trap.KEPT_RULES)
    if isinstance(content, Chat) and (content.variables or not is_plain(content.messages)):
        report(Trap.RENDERED_ANEW)
    return content


def _content(fields: Mapping[str, Any], reading: Reading, report: Report) -> Content:
    text_key = reading.text_key
    text = fields.get(text_key)
    if fields.get("input_ids") is not None:
        tokens = checked_tokens(fields, reading.vocab_size)
        if tokens.trained is not None and tokens.size and not tokens.trained[1:].any():
            report(Trap.NO_TARGET)
        return tokens
    if text_key in ("messages", *_SHAREGPT_KEYS):
        text = parsed(text)
    if type(text) is list and text and isinstance(text[0], Mapping):
        messages = checked_messages(text, text_key)
        return _chat(_prompt_before(messages, fields), messages, fields, report)
    if text is not None and not (isinstance(text, str) and not text):
        if any(all(fields.get(key) for key in kind) for kind in _KINDS):
            report(Trap.TEXT_BESIDE_CHAT)
        return _text(text, text_key, report)

    if fields.get("messages") or (text is None and fields.get("messages") is not None):
        return _chat([], checked_messages(fields["messages"], "messages"), fields, report)
    if fields.get("prompt") is not None and fields.get("completion") is not None:
        return _completion(fields, report)
    for key in _SHAREGPT_KEYS:
        if fields.get(key) is not None:
            messages = checked_messages(fields[key], key)
            return _answered(messages, _with_whole_tools(fields), report, needs_template=True)
    is_alpaca = "instruction" in fields and "output" in fields
    if is_alpaca and any(fields.get(key) is not None for key in ("instruction", "input", "output")):
        return _answered(alpaca_messages(fields), fields, report, needs_template=False)
    if text is not None:
        return ""
    if "prompt" in fields and "completion" in fields:
        return _completion(fields, report)
    for key, kind in [(text_key, "text"), ("input_ids", "a list of integers"), ("messages", "a list of messages")]:
        if key in fields:
            raise BadRecord(f"{key!r} should be {kind}, got null")
    raise BadRecord(f"the record has {lacking(text_key, list(fields), 'keys')}")


def _prompt_before(messages: Messages, fields: Mapping[str, Any]) -> Messages:
    """In TRL's preference records, `chosen` either goes on from `prompt` or holds the whole chat."""
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and messages[0]["role"] == "assistant":
        return checked_messages(prompt, "prompt")
    return []


def _leaves_out_words(fields: Mapping[str, Any], content: Chat | Completion) -> bool:
    """Many datasets repeat a chat's prompt beside it, which loses nothing."""
    beside = [fields[key].strip() for key in _WORD_KEYS if isinstance(fields.get(key), str)]
    held = "\n".join(content if isinstance(content, Completion) else map(text_of, content.messages))
    return any(words not in held for words in beside)


def _text(text: Any, key: str, report: Report) -> str:
    if not (type(text) is str and text.isascii() and len(text) <= MAX_RECORD_BYTES):
        text = checked_text(text, key)
    if text.startswith(CHAT_AS_TEXT):
        report(Trap.CHAT_AS_TEXT)
    return text


def _completion(fields: Mapping[str, Any], report: Report) -> Chat | Completion:
    prompt = fields["prompt"]
    completion = fields["completion"]
    if isinstance(prompt, str) and prompt.startswith(CHAT_AS_TEXT):
        report(Trap.CHAT_AS_TEXT)
    if isinstance(prompt, list):
        answer = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        return _chat(checked_messages(prompt, "prompt"), checked_messages(answer, "completion"), fields, report)
    record = Completion(checked_text(prompt, "prompt"), checked_text(completion, "completion"))
    if not completion:
        raise BadRecord("the record has no answer to train on: 'completion' is empty")
    return record


def _with_whole_tools(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """ShareGPT's records list bare functions, and templates take each inside a tool."""
    tools = parsed(fields.get("tools"))
    if isinstance(tools, list) and all(isinstance(tool, dict) and "name" in tool for tool in tools):
        return {**fields, "tools": None, "functions": tools or fields.get("functions")}
    return fields


def _answered(messages: Messages, fields: Mapping[str, Any], report: Report, needs_template: bool) -> Chat | str:
    """The public ShareGPT and Alpaca sets have some records without an answer, so those are left out, not refused."""
    if not any(_says_something(message) for message in messages if message["role"] == "assistant"):
        report(Trap.NO_ANSWER)
        return ""
    return _chat([], messages, fields, report)._replace(needs_template=needs_template)


def _chat(prompt: Messages, rest: Messages, fields: Mapping[str, Any], report: Report) -> Chat:
    """The answers in `rest` are trained, and those in `prompt` are not."""
    if fields.get("system") and not any(message["role"] == "system" for message in prompt + rest):
        prompt = [{"role": "system", "content": checked_text(fields["system"], "system")}, *prompt]
    messages = prompt + rest
    turns = [turn for turn, message in enumerate(messages) if _is_trained(message) and turn >= len(prompt)]
    if not any(_says_something(messages[turn]) for turn in turns):
        roles = show(list(dict.fromkeys(message["role"] for message in rest)))
        raise BadRecord(f"the chat has no answer to train on: no 'assistant' message has text; its roles are {roles}")
    if any(message["role"] != "assistant" and _is_switched_on(message) for message in messages):
        report(Trap.WEIGHTED_QUESTION)
    if any(message["role"] in ("user", "tool") and "content" not in message for message in messages):
        report(Trap.NO_CONTENT)
    if any(message["role"].strip().lower() in _MODELS_ROLES for message in rest):
        report(Trap.UNTRAINED_ROLE)
    chat = Chat(messages, turns, template_variables(fields))
    if chat.size > MAX_RECORD_BYTES:
        raise BadRecord(f"the chat {TOO_LARGE}")
    return chat


def _says_something(message: Message) -> bool:
    return bool(text_of(message).strip() or message.get("tool_calls"))


def _is_switched_on(message: Message) -> bool:
    return any(message.get(key) for key in TRAINING_SWITCHES)


def _is_trained(message: Message) -> bool:
    for key in (*TRAINING_SWITCHES, "masked"):
        if message.get(key, 1) not in (0, 1):
            raise BadRecord(f"a message's {key!r} is {show(message[key])}, but only 0 and 1 are taken")
    if message.get("train_detail"):
        raise BadRecord("a message's 'train_detail' picks parts of it, but an answer is trained whole or not at all")
    switched_off = message.get("masked") or not all(message.get(key, 1) for key in TRAINING_SWITCHES)
    return message["role"] == "assistant" and not switched_off


def template_variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = parsed(fields.get("chat_template_kwargs")) or {}
    if not isinstance(given, Mapping):
        raise BadRecord(f"'chat_template_kwargs' should be an object, got {show(given)}")
    variables = dict(given)
    if reserved := sorted(variables.keys() & _RESERVED_VARIABLES):
        raise BadRecord(f"'chat_template_kwargs' cannot set {reserved[0]!r} in training")
    tools = parsed(fields.get("tools"))
    functions = parsed(fields.get("functions"))
    if tools is None and isinstance(functions, list) and functions:  # OpenAI's older form
        tools = [{"type": "function", "function": function} for function in functions]
    if tools not in (None, "", "null", {}):
        variables["tools"] = [parsed(tool) for tool in tools] if isinstance(tools, list | tuple) else [None]
        if not all(isinstance(tool, dict) for tool in variables["tools"]):
            raise BadRecord(f"'tools' should be a list of objects, or one written as JSON, got {show(tools)}")
    documents = parsed(fields.get("documents"))
    if isinstance(documents, list) and documents and all(isinstance(document, dict) for document in documents):
        variables["documents"] = documents
    return variables


def _check_qualifiers(fields: Mapping[str, Any], content: Content, text_key: str, report: Report) -> None:
    """Refuse the keys that would change what is trained, where they cannot be honoured."""
    given = {key: fields[key] for key in _QUALIFIERS if fields.get(key) is not None and key != text_key}
    is_text = isinstance(content, str)  # beside a text, `label`, `labels` and `weight` often serve a classifier
    for key in _VERDICTS:
        verdict = str(given.get(key)).strip().lower()
        if verdict == "false" or (not is_text and verdict in ("0", "0.0", "-1", "-1.0")):
            raise BadRecord(
                f"{key!r} is {show(given[key])}, which marks an example to avoid, but training would imitate it; "
                "leave out such records, or the key"
            )
    if str(given.get("weight", 1)).strip() not in ("1", "1.0", "True"):
        if not is_text:
            raise BadRecord(
                f"'weight' is {show(given['weight'])}, but all records count alike; weights go in data.files"
            )
        report(Trap.UNUSED_KEY)
    if isinstance(content, Tokens):
        if isinstance(parsed(given.get("label")), list):
            raise BadRecord("'label' is a list; if it has a label for each token, name it 'labels'")
        return
    for key in (key for key in TOKEN_KEYS if key in given):
        values = parsed(given[key])
        if key != "labels" or (isinstance(values, list) and (not is_text or IGNORED in values)):
            raise BadRecord(f"{key!r} speaks of tokens, but the record has no 'input_ids'; add them, or leave it out")
        report(Trap.UNUSED_KEY)
