"""Turns a stream of records into blocks of tokens, in bounded memory."""

import hashlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from hotspa_jax.data.chats import ChatTemplate, as_completion, encode_completion, shared_start
from hotspa_jax.data.fields import BadRecord, InPlace
from hotspa_jax.data.framing import Tokenizer
from hotspa_jax.data.reading import Place, Trap, Traps
from hotspa_jax.data.records import Chat, Completion, Pair, Prompt, Record
from hotspa_jax.data.token_ids import Tokens
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError

# Characters and records in one call of the tokenizer: enough to keep its threads busy.
_BLOCK_SIZE = 2**21
_BLOCK_RECORDS = 2**14
_AHEAD = 2  # blocks being tokenized while the next is read and the last is written


class Block(NamedTuple):
    """Consecutive documents. Each field is a column of the cache."""

    tokens: np.ndarray  # [tokens], the documents end to end
    trained: np.ndarray  # [tokens], false in prompts; or [0], where there is no prompt
    lengths: np.ndarray  # [documents]
    targets: np.ndarray  # [documents]
    sources: np.ndarray  # [documents]
    lines: np.ndarray  # [documents]


class Digest:
    """Of the tokens, boundaries and prompts so far, however they were cut into files and blocks."""

    def __init__(self) -> None:
        self._tokens = hashlib.sha256()
        self._lengths = hashlib.sha256()
        self._prompts = hashlib.sha256()
        self._count = 0
        self._has_prompts = False

    def add(self, block: Block) -> None:
        prompts = self._count + np.flatnonzero(~block.trained)
        self._tokens.update(block.tokens.astype("<i4", copy=False).data)
        self._lengths.update(block.lengths.astype("<i8").data)
        self._prompts.update(prompts.astype("<i8").data)
        self._count += len(block.tokens)
        self._has_prompts |= len(prompts) > 0

    def __str__(self) -> str:
        prompts = self._prompts.digest() if self._has_prompts else b""
        return hashlib.sha256(self._tokens.digest() + self._lengths.digest() + prompts).hexdigest()


class Encoder:
    """Tokenizes records, and keeps the tally of what it has seen."""

    def __init__(self, tokenizer: TokenizerFiles, vocab_size: int, place: Place, key: str) -> None:
        self._files = tokenizer
        self._vocab_size = vocab_size
        self._place = place
        self._key = key
        self._loading = threading.Lock()
        self._template: ChatTemplate | None = None
        self.digest = Digest()
        self.traps = Traps()
        self.empty = 0  # records with no text or ids, which are left out
        self.in_place: dict[int, str] = {}  # the dtype of each source whose tokens stay in their file

    def blocks(self, records: Iterable[Record]) -> Iterator[Block]:
        """At least one block, or an error."""
        pending: deque[Future[Block]] = deque()
        pool = ThreadPoolExecutor(_AHEAD)
        try:
            for group in self._groups(records):
                pending.append(pool.submit(self._block, group))
                if len(pending) > _AHEAD:
                    yield self._hashed(pending.popleft().result())
            while pending:
                yield self._hashed(pending.popleft().result())
            if self._files.is_loaded and not self._files.is_as_written:
                self.traps.add(Trap.RENDERED_ANEW, 0, 0)
        finally:
            pool.shutdown(cancel_futures=True)

    def _groups(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        """A run of documents that are read in place is a group of its own."""
        group: list[Record] = []
        total = 0
        for record in records:
            content = record[0]
            size = len(content) if isinstance(content, str) else content.size
            in_place = isinstance(content, InPlace)
            if isinstance(content, InPlace):
                self.empty += int((content.lengths == 0).sum())
            elif not size:
                self.empty += 1
            if not size:
                continue
            if group and (in_place or total >= _BLOCK_SIZE or len(group) >= _BLOCK_RECORDS):
                yield group
                group = []
                total = 0
            group.append(record)
            total += _BLOCK_SIZE if in_place else size
        if not group:
            cause = f"all {self.empty:,} records are empty" if self.empty else "none were given"
            if Trap.NO_ANSWER in self.traps:
                cause += ", or have no answer to train on"
            raise InputError(f"{self._key}: there are no documents: {cause}")
        yield group

    def _hashed(self, block: Block) -> Block:
        self.digest.add(block)
        return block

    def _block(self, group: list[Record]) -> Block:
        contents, sources, lines = zip(*group, strict=True)
        if isinstance(contents[0], InPlace):
            return self._in_place(contents[0], sources[0])
        texts = [record for record in group if type(record[0]) is str]
        tokens = np.empty(0, np.int32)
        lengths = np.empty(0, np.int64)
        trained = np.empty(0, bool)
        if texts:
            tokens, lengths = self._tokenizer(texts[0]).documents([record[0] for record in texts])  # type: ignore[misc]
        targets = lengths - 1
        if len(texts) < len(group):
            encoded = iter(np.split(tokens, np.cumsum(lengths)))
            each = [[Tokens(next(encoded))] if type(r[0]) is str else self._documents(r) for r in group]
            documents = [document for own in each for document in own]
            sources, lines = (np.repeat(column, list(map(len, each))).tolist() for column in (sources, lines))
            tokens = np.concatenate([ids for ids, _ in documents], dtype="<i4", casting="unsafe")
            lengths = np.array([len(ids) for ids, _ in documents])
            targets = np.array([len(ids) - 1 if mask is None else mask[1:].sum() for ids, mask in documents])
            if (targets < lengths - 1).any():
                masks = [np.ones(len(ids), bool) if mask is None else mask for ids, mask in documents]
                trained = np.concatenate(masks)
                trained[np.cumsum(lengths) - lengths] = True  # never a target, so it must not tell documents apart
        if (largest := tokens.max()) >= self._vocab_size:
            index = np.searchsorted(np.cumsum(lengths), tokens.argmax(), side="right")
            raise InputError(
                f"{self._place(sources[index], lines[index])}: the tokenizer {self._files.name} gives the id "
                f"{largest}, past the model's vocabulary of {self._vocab_size}; "
                "data.tokenizer and the model do not match, or it adds tokens and model.vocab_size must grow"
            )
        return Block(tokens, trained, lengths, targets, np.array(sources), np.array(lines))

    def _in_place(self, run: InPlace, source: int) -> Block:
        if run.tokens.min() < 0 or run.tokens.max() >= self._vocab_size:
            first = np.flatnonzero((run.tokens < 0) | (run.tokens >= self._vocab_size))[0]
            line = run.lines[np.searchsorted(np.cumsum(run.lengths), first, side="right")]
            raise InputError(
                f"{self._place(source, line)}: the document has the id {run.tokens[first]}, "
                f"but the model's vocabulary of {self._vocab_size} has ids 0 to {self._vocab_size - 1}"
            )
        self.in_place[source] = run.tokens.dtype.str
        kept = run.lengths > 0
        lengths = run.lengths[kept]
        sources = np.full(len(lengths), source)
        return Block(run.tokens.astype("<i4"), np.empty(0, bool), lengths, lengths - 1, sources, run.lines[kept])

    def _documents(self, record: Record) -> list[Tokens]:
        """A pair makes two, which are trained from where either parts from the prompt, as in TRL."""
        content, source, line = record
        if not isinstance(content, Pair):
            return [self._document(record)]
        prompt = content.prompt if isinstance(content.prompt, Tokens) else Prompt(content.prompt)
        prompt_ids = self._document((prompt, source, line)).ids
        chosen = self._document((content.chosen, source, line)).ids
        rejected = self._document((content.rejected, source, line), may_be_empty=True).ids
        start = min(shared_start(ids[:-1], prompt_ids) for ids in (chosen, rejected))
        return [Tokens(ids, np.arange(len(ids)) >= start) for ids in (chosen, rejected)]

    def _document(self, record: Record, may_be_empty: bool = False) -> Tokens:
        content, source, line = record
        if isinstance(content, Tokens):
            return content
        tokenizer = self._tokenizer(record)
        if isinstance(content, str):
            return Tokens(tokenizer.documents([content])[0])
        if isinstance(content, Completion):
            return encode_completion(tokenizer, content)

        def report(trap: Trap) -> None:
            if not (may_be_empty and trap is Trap.EMPTY_ANSWER):
                self.traps.add(trap, source, line)

        try:
            if isinstance(content, Prompt):
                start = content.start
                return Tokens(tokenizer.prompt(start) if isinstance(start, str) else self._chats().before_answer(start))
            assert isinstance(content, Chat)
            with self._loading:
                if not content.needs_template and not self._files.chat_templates:
                    return encode_completion(tokenizer, as_completion(content))
            return self._chats().encode(content, report)
        except (BadRecord, InputError) as error:
            raise InputError(f"{self._place(source, line)}: {error}") from None

    def _chats(self) -> ChatTemplate:
        with self._loading:
            self._template = self._template or ChatTemplate(self._files)
            return self._template

    def _tokenizer(self, record: Record) -> Tokenizer:
        with self._loading:
            if tokenizer := self._files.tokenizer:
                return tokenizer
        raise InputError(
            f"{self._place(*record[1:])}: text needs a tokenizer, and {self._files.name} "
            "has neither tokenizer.json nor vocab.json with merges.txt; "
            "set data.tokenizer to bytes, a hub name or a folder"
        )
