"""Finds a tokenizer's files, has Transformers load them, and copies them into runs and exports."""

import codecs
import contextlib
import hashlib
import json
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hotspa_jax import hub, storage
from hotspa_jax.config import Config
from hotspa_jax.data import byte_tokens, sandbox
from hotspa_jax.data.framing import Tokenizer
from hotspa_jax.errors import InputError

KEPT = "tokenizer_copy"  # in a run's folder
_GPT2_BOUNDARY = "<|endoftext|>"
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token
_NAMED_TEMPLATES = "additional_chat_templates"
_TOOL_TEMPLATE = f"{_NAMED_TEMPLATES}/tool_use.jinja"

BYTES = Tokenizer(
    encode=byte_tokens.encode,
    locate=byte_tokens.locate,
    decode=byte_tokens.decode,
    spell=byte_tokens.spell,
    size=256,
    start=byte_tokens.START,
    end=byte_tokens.END,
    specials=byte_tokens.SPECIALS,
)


def tokenizer_name(config: Config) -> str:
    return config.data.tokenizer or config.model.get("from_pretrained") or "bytes"


def extended_size(config: Config) -> int:
    """The size of `data.tokenizer`, if that is the pretrained model's with any tokens added, and otherwise 0."""
    source = config.model.get("from_pretrained")
    if not isinstance(source, str) or config.data.tokenizer in (None, "bytes"):
        return 0
    try:
        own, original = (TokenizerFiles(name).tokenizer for name in (tokenizer_name(config), source))
    except InputError:  # reading the data will tell, if it needs this tokenizer
        return 0
    if own and original:
        sample = range(0, min(own.size, original.size), max(original.size // 64, 1))
        if sum(own.spell([id_]) != original.spell([id_]) for id_ in sample) > len(sample) / 2:
            return 0
    return own.size if own else 0


def keep_tokenizer(config: Config) -> dict[str, bytes]:
    """Copy a run's tokenizer into its folder, which then serves on any machine and from any working directory.

    Returns its files. A reader may be at the copy, so each is replaced at once, and only if it differs.
    """
    contents = TokenizerFiles(tokenizer_name(config)).contents("config.json", "generation_config.json")
    folder = config.output_dir / KEPT
    if not contents:
        storage.remove_folder(folder)
    present = storage.files_under(folder)
    for name in present.keys() - contents.keys():
        present[name].unlink()
    for name, content in contents.items():
        if name not in present or present[name].read_bytes() != content:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            storage.replace_file(folder / name, content)
    return contents


def run_tokenizer(run_dir: storage.Location, config: Config) -> "TokenizerFiles":
    """The copy that `keep_tokenizer` made, or else the tokenizer that the config names."""
    return TokenizerFiles(str(run_dir / KEPT) if (run_dir / KEPT).is_dir() else tokenizer_name(config))


class TokenizerFiles:
    """A tokenizer by name. It is loaded only for text, which a built cache and `input_ids` do not need."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._paths = {} if name == "bytes" else self._find("tokenizer.json") or self._find_vocabulary()
        if name != "bytes" and not self._paths and (base := hub.base_model(name)) != name:
            self.name = name = base  # an adapter may have no tokenizer of its own
            self._paths = self._find("tokenizer.json") or self._find_vocabulary()
        if self._paths:
            self._paths |= self._find(*_SETTINGS, "config.json")
            self._paths |= self._find_rare("added_tokens.json", _TOOL_TEMPLATE, *hub.list_files(name, _NAMED_TEMPLATES))

    @property
    def is_loaded(self) -> bool:
        return "tokenizer" in vars(self)

    @property
    def fingerprint(self) -> dict[str, str] | str:
        """The same for the same content, wherever it lies."""
        hashes = {name: hashlib.sha256(_read(path)).hexdigest() for name, path in self._paths.items()}
        return "bytes" if self.name == "bytes" else hashes

    @property
    def first_fingerprint(self) -> dict[str, str] | str:
        """`fingerprint` as the first release took it, which read neither named templates nor added_tokens.json."""
        hashes = self.fingerprint
        if isinstance(hashes, str):
            return hashes
        return {name: hashes[name] for name in hashes if name != "added_tokens.json" and "/" not in name}

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None where the folder or repository holds no tokenizer."""
        if self.name == "bytes":
            return BYTES
        if not self._paths:
            return None
        backend = self._backend
        end = self._boundary("eos")
        if end is None:
            raise InputError(
                f"the tokenizer {self.name} has no end token; name one as eos_token in tokenizer_config.json"
            )
        specials = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items() if token.special}
        if name := self._boundary_name("eos"):
            specials[name] = end
        return Tokenizer(
            encode=self._encode,
            locate=self._locate,
            decode=lambda ids: backend.decode([*map(int, ids)]),
            spell=lambda ids: backend.decode([*map(int, ids)], skip_special_tokens=False),
            size=max([backend.get_vocab_size(), *(id_ + 1 for id_ in specials.values())]),
            start=self._boundary("bos"),
            end=end,
            specials=specials,
        )

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a generated text."""
        ids = {self.tokenizer.end} if self.tokenizer else set()
        found = self._find("config.json", "generation_config.json") if self.name != "bytes" else {}
        for path in found.values():
            listed = storage.read_json(path).get("eos_token_id")
            ids |= {id_ for id_ in (listed if isinstance(listed, list) else [listed]) if type(id_) is int}
        return frozenset(ids)

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and the like, which a chat template may write."""
        return byte_tokens.NAMED if self.name == "bytes" else self._loaded["named_tokens"]

    @property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name. A tokenizer's only one is named "default"."""
        if self.name == "bytes":
            return {"default": byte_tokens.CHAT_TEMPLATE}
        return self._loaded["templates"] if self._paths else {}

    @property
    def chat_template(self) -> str | None:
        """The template for a chat without tools."""
        return self.chat_templates.get("default")

    @cached_property
    def is_as_written(self) -> bool:
        """Whether the other files add nothing to tokenizer.json. Texts are then spared loading Transformers."""
        if "tokenizer.json" not in self._paths:
            return not self._paths
        settings = self._json("tokenizer_config.json")
        names = self._json("special_tokens_map.json")
        if settings.get("split_special_tokens") or settings.get("fix_mistral_regex"):
            return False
        if any(_content(names[key]) != _content(settings[key]) for key in names.keys() & settings.keys()):
            return False
        written = {token.content: token for token in self._written.get_added_tokens_decoder().values()}
        for token in [*_declared_tokens(settings), *_declared_tokens(names), *self._json("added_tokens.json")]:
            flags = token if isinstance(token, dict) else {}
            known = written.get(_content(token))
            if known is None or any(getattr(known, flag) != flags[flag] for flag in _FLAGS if flag in flags):
                return False
        return True

    def contents(self, *more: str) -> dict[str, bytes]:
        """All the tokenizer's files by name, and those of `more` that lie beside them."""
        if not self._paths:
            return {}
        paths = {name: path for name, path in self._paths.items() if name != "config.json"}
        paths |= self._find(*more) | self._find_rare("chat_template.json")  # a processor's
        return {name: _read(path) for name, path in paths.items()}

    def save(self, folder: Path) -> None:
        """Write the files from which Transformers loads this tokenizer, with all its templates."""
        if self.name == "bytes":
            for name, content in byte_tokens.transformers_files().items():
                (folder / name).write_text(json.dumps(content))
        _write(self.contents(), folder)

    @cached_property
    def _loaded(self) -> dict[str, Any]:
        """Transformers sees a copy of just the files that `fingerprint` covers."""
        contents = {name: _read(path) for name, path in self._paths.items() if name != "config.json"}
        contents = {name: content.removeprefix(codecs.BOM_UTF8) for name, content in contents.items()}
        settings = {"tokenizer_class": "GPT2Tokenizer"} | self._json("tokenizer_config.json")
        contents["tokenizer_config.json"] = json.dumps(settings).encode()
        try:
            with tempfile.TemporaryDirectory() as folder:
                _write(contents, Path(folder))
                return sandbox.load_tokenizer(folder)
        except OSError as error:
            raise InputError(f"cannot copy the tokenizer to a temporary folder (TMPDIR): {error.strerror}") from None
        except sandbox.SandboxError as error:
            for name in contents:
                if name.endswith(".json"):
                    self._json(name)  # names the file, if it is not even JSON
            raise self._invalid(error) from None

    def _invalid(self, error: Exception) -> InputError:
        return InputError(f"{next(iter(self._paths.values()))}: not a valid tokenizer: {error}")

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return self._json("special_tokens_map.json") | self._json("tokenizer_config.json")

    @cached_property
    def _written(self) -> Any:
        import tokenizers

        content = _read(self._paths["tokenizer.json"]).removeprefix(codecs.BOM_UTF8)
        try:
            return tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # the library raises nothing narrower
            raise self._invalid(error) from None

    @cached_property
    def _backend(self) -> Any:
        import tokenizers

        if self.is_as_written:
            backend = self._written
        else:
            backend = tokenizers.Tokenizer.from_str(self._loaded["backend"])
            backend.encode_special_tokens = self._loaded["split_special_tokens"]
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._call(self._backend.encode_batch_fast, texts)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _locate(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        (encoding,) = self._call(self._backend.encode_batch, [text])
        return np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def _call(self, encode: Any, texts: list[str]) -> list[Any]:
        try:
            return encode(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the tokenizer {self.name} cannot encode the text: {error}") from None

    def _boundary_name(self, role: str) -> str | None:
        key = f"{role}_token"
        if not self.is_as_written:
            return self.named_tokens.get(key)
        return _content(self._settings.get(key))

    def _boundary(self, role: str) -> int | None:
        """The id of the start ("bos") or end ("eos") token, from the most specific place that gives one."""
        backend = self._backend
        key = f"{role}_token"
        if name := self._boundary_name(role):
            return backend.token_to_id(name)
        wrapping = backend.encode("").ids  # what the post-processor puts around a text
        if wrapping:
            edge = backend.encode("a").ids[0 if role == "bos" else -1]
            if edge in wrapping:
                return edge
        if key in self._settings:  # null, as in Qwen: there is none, whatever config.json says
            return None
        token = self._json("config.json").get(f"{key}_id")
        if isinstance(token, list) and token:  # chat models list several end tokens, the plain one first
            token = token[0]
        return token if type(token) is int and token >= 0 else backend.token_to_id(_GPT2_BOUNDARY)

    def _find(self, *names: str) -> dict[str, Path]:
        return {name: path for name in names if (path := hub.find_file(self.name, name))}

    def _find_rare(self, *names: str) -> dict[str, Path]:
        """Files that few tokenizers have. Where the hub is out of reach, one that is not in its cache is absent."""
        paths: dict[str, Path] = {}
        for name in dict.fromkeys(names):
            with contextlib.suppress(InputError):
                paths |= self._find(name)
        return paths

    def _find_vocabulary(self) -> dict[str, Path]:
        paths = self._find("vocab.json", "merges.txt")
        return paths if len(paths) == 2 else {}

    def _json(self, name: str) -> dict[str, Any]:
        return storage.read_json(self._paths[name]) if name in self._paths else {}


def _content(token: Any) -> str | None:
    """A special token's text, which config files give bare or inside an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _declared_tokens(settings: dict[str, Any]) -> list[Any]:
    """Each token that a file of settings names, as a text or as an object with flags."""
    tokens = []
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, str | dict):
            tokens.append(value)
        elif key.endswith(("_tokens", "_tokens_decoder")) and isinstance(value, list | dict):
            tokens += value.values() if isinstance(value, dict) else value
    return tokens


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _write(contents: dict[str, bytes], folder: Path) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
