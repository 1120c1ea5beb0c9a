"""A corpus: numbered documents of at most `max_len` tokens, read on demand."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from hotspa_jax.config import Config, DataConfig
from hotspa_jax.data.cache import open_cached
from hotspa_jax.data.encode import Encoder, Place
from hotspa_jax.data.records import own_records
from hotspa_jax.data.sources import CACHE_ENTRIES, Written, find_sources
from hotspa_jax.data.store import MemoryStore, Store
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError


class Corpus:
    """A store's documents with `overlong` applied. Each is a range of the store's tokens."""

    lengths: np.ndarray  # [documents]
    digest: str  # changes with the tokens and their boundaries, not with paths or times
    summary: str  # one line for the user

    def __init__(self, store: Store, max_len: int, overlong: str, place: Place, skipped: Sequence[Path] = ()) -> None:
        whole = store.column("lengths")
        starts = np.cumsum(whole) - whole
        long = np.flatnonzero(whole > max_len)
        self._store, self._starts, self.lengths, self.digest = store, starts, whole, store.digest

        notes = []
        if long.size:
            if overlong == "error":
                where = place(store.column("sources")[long[0]], store.column("lines")[long[0]])
                raise InputError(
                    f"{where}: the document has {whole[long[0]]} tokens, past max_len, {max_len} "
                    f"({long.size:,} of {whole.size:,} are); set data.overlong to split or truncate"
                )
            if overlong == "split":
                self._starts, self.lengths = _split(starts, whole, max_len)
                outcome = f"split into {long.size + self.lengths.size - whole.size:,}"
            else:
                self.lengths = np.minimum(whole, max_len)
                outcome = f"truncated, losing {_count(whole.sum() - self.lengths.sum(), 'token')}"
            notes.append(f"{long.size:,} longer than {max_len:,} {outcome}")
            self.digest = hashlib.sha256(f"{store.digest} {overlong} {max_len}".encode()).hexdigest()
        if untrained := np.count_nonzero(self.lengths == 1):
            notes.append(f"{untrained:,} of one token, with no target")
        if store.empty:
            notes.append(f"{_count(store.empty, 'empty record')} left out")
        if skipped:
            notes.append(f"{_count(len(skipped), 'hidden or unknown file')} skipped, first {skipped[0]}")
        total = f"{_count(self.lengths.size, 'document')}, {_count(self.lengths.sum(), 'token')}"
        self.summary = "; ".join([total, *notes])

    def read(self, numbers: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        """The int32 tokens of these documents, in this order."""
        index = np.asarray(numbers, np.int64)
        return self._store.read(self._starts[index], self._starts[index] + self.lengths[index])


def corpus_for(config: Config, vocab_size: int, console: Console, documents: Iterable[Any] | None = None) -> Corpus:
    """A run's corpus, with the defaults that depend on the rest of its config."""
    return open_corpus(
        config.data,
        tokenizer=config.data.tokenizer or config.model.get("from_pretrained") or "bytes",
        vocab_size=vocab_size,
        max_len=config.max_len,
        cache_dir=cache_dir_of(config),
        console=console,
        documents=documents,
        written=written_by(config),
    )


def cache_dir_of(config: Config) -> Path:
    return config.data.cache_dir or config.output_dir / "tokens"


def written_by(config: Config) -> list[Written]:
    """A run's own files, which are not data. By name, because data may lie beside them."""
    folder, programs = config.output_dir, r"[^/]+-(cache|atime)|xla_gpu_[^/]+|checked|\.lockfile"
    return [
        (folder, r"run\.json|metrics\.jsonl(\.\d+)?"),
        (folder / "checkpoints", r"step-\d[^/]*"),
        (folder / "profile", r"step-\d+"),
        (folder / "tokens", CACHE_ENTRIES),  # the default places too, which an earlier job may have used
        (folder / "compiled", programs),
        (config.compile_cache or folder / "compiled", programs),
    ]


def open_corpus(
    config: DataConfig,
    *,
    tokenizer: str,
    vocab_size: int,
    max_len: int,
    cache_dir: Path,
    console: Console,
    documents: Iterable[Any] | None = None,
    written: Iterable[Written] = (),
) -> Corpus:
    """Open `config.files` through the token cache, or tokenize the caller's own `documents` into memory."""
    if documents is not None:
        encoder = Encoder(TokenizerFiles(tokenizer), vocab_size, _own_place)
        memory = MemoryStore(own_records(documents, config.text_key, vocab_size), encoder)
        return Corpus(memory, max_len, config.overlong, _own_place)
    if not config.files:
        raise InputError("data.files: is required; list the files, globs or folders to train on")
    sources, skipped = find_sources(config.files, cache_dir, written)
    store = open_cached(
        sources,
        TokenizerFiles(tokenizer),
        text_key=config.text_key,
        vocab_size=vocab_size,
        cache_dir=cache_dir,
        console=console,
    )
    return Corpus(store, max_len, config.overlong, lambda source, line: sources[source].place(line), skipped)


def _split(starts: np.ndarray, lengths: np.ndarray, max_len: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of each document's consecutive pieces."""
    pieces = -(-lengths // max_len)
    owner = np.repeat(np.arange(lengths.size), pieces)
    offset = (np.arange(owner.size) - (np.cumsum(pieces) - pieces)[owner]) * max_len
    return starts[owner] + offset, np.minimum(lengths[owner] - offset, max_len)


def _own_place(source: int, index: int) -> str:
    return f"documents[{index}]"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
