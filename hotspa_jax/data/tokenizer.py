"""The tokenizers: UTF-8 bytes, and Hugging Face's from tokenizer.json or vocab.json with merges.txt."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hotspa_jax import hub
from hotspa_jax.errors import InputError

_GPT2_BOUNDARY = "<|endoftext|>"


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], list[np.ndarray]]  # adds no special tokens
    start: int | None
    end: int

    def documents(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's int32 tokens, between one start token and one end token."""
        return [self._frame(ids) for ids in self.encode(texts)]

    def _frame(self, ids: np.ndarray) -> np.ndarray:
        first, last = 0, len(ids)
        while first < last and ids[first] == self.start:
            first += 1
        if first < last and ids[-1] == self.end:
            last -= 1
        head = int(self.start is not None)
        framed = np.empty(head + last - first + 1, np.int32)
        framed[0] = self.start or 0
        framed[head:-1] = ids[first:last]
        framed[-1] = self.end
        return framed


# UTF-8 never uses the bytes 254 and 255.
BYTES = Tokenizer(lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts], 254, 255)


class TokenizerFiles:
    """A tokenizer by name. It is loaded only for text, which a built cache and `input_ids` do not need."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._paths = {} if name == "bytes" else self._find("tokenizer.json") or self._find_gpt2()
        if self._paths:
            self._paths |= self._find("tokenizer_config.json", "special_tokens_map.json", "config.json")

    @property
    def fingerprint(self) -> dict[str, str] | str:
        """The same for the same content, wherever it lies."""
        hashes = {name: hashlib.sha256(_read(path)).hexdigest() for name, path in self._paths.items()}
        return "bytes" if self.name == "bytes" else hashes

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None where the folder or repository holds no tokenizer."""
        if self.name == "bytes":
            return BYTES
        if not self._paths:
            return None
        settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        spec = self._json("tokenizer.json") if "tokenizer.json" in self._paths else self._gpt2_spec(settings)
        backend, encode = self._compile(spec)
        start, end = (self._boundary(role, backend, settings) for role in ("bos", "eos"))
        if end is None:
            raise InputError(
                f"the tokenizer {self.name} has no end token; name one as eos_token in tokenizer_config.json"
            )
        return Tokenizer(encode, start, end)

    def _find(self, *names: str) -> dict[str, Path]:
        return {name: path for name in names if (path := hub.find_file(self.name, name))}

    def _find_gpt2(self) -> dict[str, Path]:
        paths = self._find("vocab.json", "merges.txt")
        return paths if len(paths) == 2 else {}

    def _json(self, name: str) -> dict[str, Any]:
        return hub.read_json(self._paths[name]) if name in self._paths else {}

    def _gpt2_spec(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The tokenizer.json that vocab.json and merges.txt stand for."""
        vocab = self._json("vocab.json")
        try:
            lines = _read(self._paths["merges.txt"]).decode("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise InputError(f"{self._paths['merges.txt']}: not UTF-8: {error.reason}") from None
        merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]

        names = [_GPT2_BOUNDARY, _content(settings.get("bos_token")), _content(settings.get("eos_token"))]
        added = {vocab[name]: {"content": name} for name in names if name in vocab}
        added |= {int(id_): token for id_, token in settings.get("added_tokens_decoder", {}).items()}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
        prefix = bool(settings.get("add_prefix_space"))
        byte_level = {
            "type": "ByteLevel",
            "add_prefix_space": prefix,
            "trim_offsets": True,
            "use_regex": True,
        }
        return {
            "version": "1.0",
            "added_tokens": [{**flags, **token, "id": id_} for id_, token in sorted(added.items())],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }

    def _compile(self, spec: dict[str, Any]) -> tuple[Any, Callable[[list[str]], list[np.ndarray]]]:
        import tokenizers

        try:
            backend: Any = tokenizers.Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
            compiles = hasattr(backend, "compile")  # tokenizers 1.0 and later
            backend = backend.compile() if compiles else backend
        except Exception as error:  # tokenizers before 1.0 raises nothing narrower
            raise InputError(f"{next(iter(self._paths.values()))}: not a valid tokenizer: {error}") from None

        def encode(texts: list[str]) -> list[np.ndarray]:
            try:
                if compiles:
                    encodings = backend.encode_batch(texts, add_special_tokens=False)
                    return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
                encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
                return [np.array(encoding.ids, np.int32) for encoding in encodings]
            except Exception as error:
                raise InputError(f"the tokenizer {self.name} cannot encode the text: {error}") from None

        return backend, encode

    def _boundary(self, role: str, backend: Any, settings: dict[str, Any]) -> int | None:
        """The id of the start ("bos") or end ("eos") token, from the most specific place that gives one."""
        key = f"{role}_token"
        if name := _content(settings.get(key)):
            if (token := backend.token_to_id(name)) is None:
                raise InputError(f"the tokenizer {self.name} names {name!r} as {key}, but has no such token")
            return token
        wrapping = backend.encode("").ids  # what the post-processor puts around a text
        if wrapping:
            edge = backend.encode("a").ids[0 if role == "bos" else -1]
            if edge in wrapping:
                return edge
        if key in settings:  # null, as in Qwen: there is none, whatever the model's config says
            return None
        token = self._json("config.json").get(f"{key}_id")
        if isinstance(token, list) and token:  # chat models list several end tokens, the plain one first
            token = token[0]
        return token if type(token) is int and token >= 0 else backend.token_to_id(_GPT2_BOUNDARY)


def _content(token: Any) -> str | None:
    """A special token's text, which config files give bare or inside an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
