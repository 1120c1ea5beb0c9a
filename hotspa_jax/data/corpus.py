"""A corpus: numbered documents of at most `max_len` tokens, read on demand."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console

from hotspa_jax.config import Config, DataConfig
from hotspa_jax.config.data import missing_files, path_of, weight_of
from hotspa_jax.config.objective import RecordKind
from hotspa_jax.data.batches import Batches
from hotspa_jax.data.cache import old_folder, open_cached
from hotspa_jax.data.encode import Encoder
from hotspa_jax.data.extras import Extras, Origin, by_document, digest_of, extras_of
from hotspa_jax.data.index import Index
from hotspa_jax.data.kinds import Parse, checked_iterable, own_records, parse_record
from hotspa_jax.data.mixture import Mixture
from hotspa_jax.data.old_cache import old_digest
from hotspa_jax.data.reading import FIRST_RULES, RULES, Place, Reading, Trap, Traps, trap_warnings
from hotspa_jax.data.sources import CACHE_ENTRIES, Skipped, Source, Written, find_sources, read_records
from hotspa_jax.data.store import MemoryStore, Store
from hotspa_jax.data.token_ids import Tokens
from hotspa_jax.data.tokenizer import KEPT, TokenizerFiles, tokenizer_name
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")
_BLOCK = 2**20  # records at a time
_UNCUTTABLE = "it cannot be cut, so shorten it or add a longer bucket"


class Corpus:
    """A store's documents with `overlong` applied. Each is a range of the store's tokens.

    An *example* is what a batch counts: a document or a prompt, or a pair, which is two documents in a row.
    """

    lengths: np.ndarray  # [documents], int32
    targets: np.ndarray  # [documents], int32: the tokens that are trained
    mixture: Mixture  # for `Batches`
    parts: list[tuple[str, int, int]]  # each entry of `files` in a mixture, with its documents and tokens
    digest: str  # changes with the tokens, their boundaries and the mixture, not with paths or times
    summary: str  # one line for the user
    rules: int = RULES  # by which it was read
    differs_from_first_release: bool  # whether that release may have made other tokens of these same records
    per_example = 1  # documents
    extras: Sequence[Extras] = ()  # each document's, where the caller's own loss takes some
    columns: Sequence[Mapping[str, Any]] = ()  # each prompt's record

    def __init__(
        self,
        store: Store,
        max_len: int,
        overlong: str,
        place: Place,
        skipped: Skipped | None = None,
        remedy: str = "",
    ) -> None:
        self._store = store
        self._place = place
        self.differs_from_first_release = Trap.RENDERED_ANEW.name in store.traps
        self._index = (index := Index(store, max_len, overlong))
        self._starts, self.lengths, self.targets = (index.entries[name] for name in ("start", "length", "targets"))
        self.mixture = Mixture((len(self.lengths),))
        self.parts = []
        self.digest = store.digest

        if (first := index.first_long) is not None:
            if overlong == "error":
                source, line, length = (store.column(c, first, first + 1)[0] for c in ("sources", "lines", "lengths"))
                raise InputError(
                    f"{place(source, line)}: the document has {length} tokens, past max_len, {max_len} "
                    f"({index.long:,} of {store.records:,} are); {remedy}"
                )
            self.digest = _digest(store.digest, overlong, max_len)
        total = f"{_count(self.lengths.size, 'document')}, {_count(int(index.tokens.sum()), 'token')}"
        longer = f"longer than {max_len:,}"
        cut = index.long - index.split
        notes = [
            (index.chats, f"{index.chats:,} trained on answers only, leaving {_count(index.targets, 'target')} in all"),
            (index.split, f"{index.split:,} {longer} split into {index.pieces:,}"),
            (cut, f"{cut:,} {longer} truncated, losing {_count(index.lost, 'token')}"),
            (index.answerless, f"{index.answerless:,} truncated before the answer, with no target"),
            (index.single, f"{index.single:,} of one token, with no target"),
            (store.empty, f"{_count(store.empty, 'empty record')} left out"),
        ]
        if unknown := skipped and skipped.unknown:
            notes.append((True, f"{_count(len(unknown), 'hidden or unknown file')} skipped, first {unknown[0]}"))
        if unused := skipped and skipped.unused:
            files = _count(len(unused), "file")
            notes.append((True, f"{files} of other splits or about the dataset skipped, first {unused[0]}"))
        self.summary = "; ".join([total, *(note for count, note in notes if count)])

    @classmethod
    def of_tokens(cls, documents: Iterable[Tokens], vocab_size: int, max_len: int) -> "Corpus":
        """Of documents that the run has made itself."""
        encoder = Encoder(TokenizerFiles("bytes"), vocab_size, _own_place, "documents")
        store = MemoryStore(((document, 0, line) for line, document in enumerate(documents)), encoder)
        return cls(store, max_len, "error", _own_place)

    @property
    def examples(self) -> int:
        return len(self.lengths) // self.per_example

    def batches(self, config: DataConfig, seed: int, epochs: int | None) -> Batches:
        """Of the examples' numbers."""
        if self.per_example == 1:
            return Batches(self.lengths, config, seed=seed, epochs=epochs, mixture=self.mixture)
        lengths = self.lengths.reshape(-1, self.per_example).sum(axis=1)
        sizes = tuple(size // self.per_example for size in self.mixture.sizes)
        return Batches(
            lengths, config, seed=seed, epochs=epochs, mixture=dataclasses.replace(self.mixture, sizes=sizes)
        )

    def documents_of(self, examples: np.ndarray) -> np.ndarray:
        return (examples[:, None] * self.per_example + np.arange(self.per_example)).ravel()

    def read(self, numbers: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        """The int32 tokens of these documents, in this order."""
        return self._store.read(*self._ranges(numbers))

    def trained(self, numbers: Sequence[int] | np.ndarray) -> list[np.ndarray | None]:
        """For each document, which of its tokens are trained, or None where all are."""
        index = np.asarray(numbers, np.int64)
        chats = self.targets[index] < self.lengths[index] - 1
        masks = iter(self._store.trained(*self._ranges(index[chats])))
        return [next(masks) if chat else None for chat in chats]

    def place(self, number: int) -> str:
        """The file and line of a document. It walks the records before it, so it suits the first few."""
        store = self._store
        offset = 0
        for first in range(0, store.records, _BLOCK):
            stops = offset + np.cumsum(store.column("lengths", first, min(first + _BLOCK, store.records)))
            record = first + int(np.searchsorted(stops, self._starts[number], side="right"))
            if record < first + len(stops):
                break
            offset = stops[-1]
        source, line = (store.column(name, record, record + 1)[0] for name in ("sources", "lines"))
        return self._place(source, line)

    def _origins(self) -> Iterator[Origin]:
        store = self._store
        sources, lines, lengths = (store.column(name, 0, store.records) for name in ("sources", "lines", "lengths"))
        stops = np.cumsum(lengths)
        records = np.searchsorted(stops, self._starts, side="right")
        starts = self._starts - (stops - lengths)[records]
        columns = sources[records], lines[records], lengths[records], starts, self.lengths
        return map(Origin, *(column.tolist() for column in columns))

    def _take_the_rest(
        self, reading: Reading, wants_extras: bool, read_again: Callable[[Parse[Any]], Iterable[Any]]
    ) -> None:
        """Keep in memory what the records hold beside their tokens, which the cache does not."""

        def by_record(parse: Parse[Any]) -> dict[tuple[int, int], Any]:
            return {(source, line): value for value, source, line in read_again(parse) if isinstance(value, Mapping)}

        self.rules = reading.rules
        if reading.kind == "pairs":
            self.per_example = 2
            self.summary = f"{_count(self.examples, 'pair')} of {self.summary}"
        elif reading.kind == "prompts":
            records = by_record(lambda fields, *_: fields)
            self.columns = [records[origin.source, origin.line] for origin in self._origins()]
            self.summary = f"{_count(self.examples, 'prompt')}, {_count(int(self.lengths.sum()), 'token')}"
        elif wants_extras and Trap.HAS_EXTRAS.name in self._store.traps:
            self.extras = by_document(by_record(extras_of), self._origins(), self._place)
            self.digest = _digest(self.digest, digest_of(self.extras))

    def _ranges(self, numbers: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        index = np.asarray(numbers, np.int64)
        return self._starts[index], self._starts[index] + self.lengths[index]

    def _mix(self, config: DataConfig, sources: list[Source], key: str) -> None:
        entries = [source.entry for source in sources]
        sizes, tokens = (
            np.bincount(entries, x).astype(int).tolist() for x in (self._index.documents, self._index.tokens)
        )
        self.parts = list(zip(map(path_of, config.files), sizes, tokens, strict=True))
        if 0 in sizes:
            raise InputError(f"{key}: {self.parts[sizes.index(0)][0]} has a weight, but all its records are empty")
        self.mixture = Mixture.of(sizes, [weight_of(entry) or 1 for entry in config.files], self.rules)
        self.digest = _digest(self.digest, *sizes, *self.mixture.shares)
        self.summary += f"; a mixture of {len(sizes)} sources"


def corpus_for(
    config: Config,
    vocab_size: int,
    console: Console,
    documents: Iterable[Any] | None = None,
    held_out: bool = False,
    rules: int = RULES,
    wants_extras: bool = False,
    tokenizer: TokenizerFiles | None = None,
) -> Corpus:
    """A run's training or held-out corpus, with the defaults that depend on the rest of its config."""
    return open_corpus(
        config.data.model_copy(update={"files": config.eval.files}) if held_out else config.data,
        tokenizer=tokenizer or tokenizer_name(config),
        vocab_size=vocab_size,
        max_len=config.max_len,
        cache_dir=cache_dir_of(config),
        console=console,
        documents=documents,
        written=written_by(config),
        key="eval.files" if held_out else "data.files",
        rules=rules,
        kind=config.objective.records,
        wants_extras=wants_extras,
    )


def whole_documents(
    config: Config, vocab_size: int, documents: Iterable[Any], tokenizer: TokenizerFiles
) -> Corpus | None:
    """The caller's documents, one for one, with every token but the first as a target. None if there are none."""
    records = list(own_records(documents, Reading(config.data.text_key, vocab_size), Traps(), parse_record))
    for content, _, index in records:
        if not (len(content) if isinstance(content, str) else content.size):
            raise InputError(f"documents[{index}]: is empty")
    if not records:
        return None
    store = MemoryStore(records, Encoder(tokenizer, vocab_size, _own_place, "documents"))
    given = Corpus(store, config.max_len, "error", _own_place, remedy=_UNCUTTABLE)
    return Corpus.of_tokens(map(Tokens, given.read(np.arange(given.examples))), vocab_size, config.max_len)


def cache_dir_of(config: Config) -> Location:
    return config.data.cache_dir or config.output_dir / "tokens"


def written_by(config: Config) -> list[Written]:
    """A run's own files, which are not data. By name, because data may lie beside them."""
    folder = config.output_dir
    programs = r"[^/]+-(cache|atime)|xla_gpu_[^/]+|checked|\.lockfile"
    return [
        (folder, r"run\.json|plan\.(json|partial)|metrics\.jsonl(\.\d+|\.parts)?|report\.html"),
        (folder / "lease", r"\d+|clock"),
        (folder / "tensorboard", r"events\.out\.tfevents\.[^/]+"),
        (folder, r"reference\.(npz|partial)"),
        (folder / "samples", r"step-\d[^/]*"),
        (folder / "wandb", r"[^/]+"),
        (folder / KEPT, r"[^/]+"),
        (folder / "checkpoints", r"step-\d[^/]*|(frozen|reference)(\.partial)?"),
        (folder / "profile", r"step-\d+"),
        (folder / "tokens", CACHE_ENTRIES),  # the default places too, which an earlier job may have used
        (folder / "compiled", programs),
        (config.compile_cache or folder / "compiled", programs),
    ]


def open_corpus(
    config: DataConfig,
    *,
    tokenizer: str | TokenizerFiles,
    vocab_size: int,
    max_len: int,
    cache_dir: Location,
    console: Console,
    documents: Iterable[Any] | None = None,
    written: Iterable[Written] = (),
    key: str = "data.files",
    rules: int = RULES,
    kind: RecordKind = "documents",
    wants_extras: bool = False,
) -> Corpus:
    """Open `config.files` through the token cache, or tokenize the caller's own `documents` into memory."""
    reading = Reading(config.text_key, vocab_size, rules, kind)
    overlong, remedy = _overlong(config, kind)
    if documents is None and not config.files:
        raise missing_files(key)
    if documents is not None:
        # They are then read twice, and a second pass over a loader may come in another order.
        own = list(checked_iterable(documents)) if wants_extras or kind == "prompts" else documents
        encoder = Encoder(_loaded(tokenizer), vocab_size, _own_place, "documents")
        memory = MemoryStore(own_records(own, reading, encoder.traps, parse_record), encoder)
        _warn_of_traps(memory, _own_place, wants_extras)
        corpus = Corpus(memory, max_len, overlong, _own_place, remedy=remedy)
        corpus._take_the_rest(reading, wants_extras, lambda parse: own_records(own, reading, Traps(), parse))
        return corpus
    sources, skipped = find_sources(config.files, cache_dir, written, key, rules)
    files = _loaded(tokenizer)
    store = open_cached(sources, files, reading, cache_dir, console, key)

    def place(source: int, line: int) -> str:
        return sources[source].place(line)

    _warn(skipped.warnings)
    _warn_of_traps(store, place, wants_extras)
    corpus = Corpus(store, max_len, overlong, place, skipped, remedy)
    corpus._take_the_rest(reading, wants_extras, lambda parse: read_records(sources, reading, Traps(), parse=parse))
    if rules == FIRST_RULES and (first := old_digest(old_folder(sources, files, reading, cache_dir), sources)):
        corpus.differs_from_first_release = first != store.digest
    if len(config.files) > 1 and any(map(weight_of, config.files)):
        corpus._mix(config, sources, key)
    return corpus


def _loaded(tokenizer: str | TokenizerFiles) -> TokenizerFiles:
    return TokenizerFiles(tokenizer) if isinstance(tokenizer, str) else tokenizer


def _overlong(config: DataConfig, kind: RecordKind) -> tuple[str, str]:
    """What becomes of a document that is too long, and the advice if it is refused. Only plain ones can be split."""
    if kind == "prompts":
        return "error", _UNCUTTABLE
    if kind == "pairs":
        return "error" if config.overlong == "error" else "truncate", "set data.overlong to truncate"
    return config.overlong, "set data.overlong to split or truncate"


def _warn_of_traps(store: Store, place: Place, wants_extras: bool) -> None:
    traps = {name: found for name, found in store.traps.items() if not (wants_extras and name == Trap.HAS_EXTRAS.name)}
    _warn(trap_warnings(traps, place))


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


def _digest(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()


def _own_place(source: int, index: int) -> str:
    return f"documents[{index}]"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
