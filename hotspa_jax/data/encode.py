"""Turns a stream of records into blocks of tokens, in bounded memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hotspa_jax.data.records import Record
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError

# Characters and records in one call of the tokenizer: enough to keep its threads busy.
_BLOCK_SIZE = 2**21
_BLOCK_RECORDS = 2**14

Place = Callable[[int, int], str]  # names a record's source and line in a message


class Block(NamedTuple):
    """Consecutive documents. Each field is a column of the cache."""

    tokens: np.ndarray  # [tokens], the documents end to end
    lengths: np.ndarray  # [documents]
    sources: np.ndarray  # [documents]
    lines: np.ndarray  # [documents]


class Encoder:
    """Tokenizes records, and keeps the tally of what it has seen."""

    def __init__(self, tokenizer: TokenizerFiles, vocab_size: int, place: Place) -> None:
        self._files, self._vocab_size, self._place = tokenizer, vocab_size, place
        self._token_hash, self._length_hash = hashlib.sha256(), hashlib.sha256()
        self.empty = 0  # records with no text or ids, which are left out

    @property
    def digest(self) -> str:
        """Of the tokens and boundaries so far, however they were cut into files and blocks."""
        return hashlib.sha256(self._token_hash.digest() + self._length_hash.digest()).hexdigest()

    def blocks(self, records: Iterable[Record]) -> Iterator[Block]:
        """At least one block, or an error."""
        group: list[Record] = []
        size = 0
        for record in records:
            if not len(record.content):
                self.empty += 1
                continue
            if size >= _BLOCK_SIZE or len(group) >= _BLOCK_RECORDS:
                yield self._block(group)
                group, size = [], 0
            group.append(record)
            size += len(record.content)
        if not group:
            cause = f"all {self.empty:,} records are empty" if self.empty else "none were given"
            raise InputError(f"there are no documents to train on: {cause}")
        yield self._block(group)

    def _block(self, group: list[Record]) -> Block:
        contents, sources, lines = zip(*group, strict=True)
        texts = iter(self._tokenize(group))
        documents = [next(texts) if isinstance(content, str) else content for content in contents]
        tokens = np.concatenate(documents, dtype="<i4")
        if (largest := tokens.max()) >= self._vocab_size:
            index = next(i for i, document in enumerate(documents) if largest in document)
            raise InputError(
                f"{self._place(sources[index], lines[index])}: the tokenizer {self._files.name} gives the id "
                f"{largest}, past the model's vocabulary of {self._vocab_size}; "
                "data.tokenizer and the model do not match"
            )
        lengths = np.array([len(document) for document in documents], "<i8")
        self._token_hash.update(tokens.data)
        self._length_hash.update(lengths.data)
        return Block(tokens, lengths, np.array(sources), np.array(lines))

    def _tokenize(self, group: list[Record]) -> list[np.ndarray]:
        texts = [record.content for record in group if isinstance(record.content, str)]
        if not texts:
            return []
        if self._files.tokenizer is None:
            first = next(record for record in group if isinstance(record.content, str))
            raise InputError(
                f"{self._place(first.source, first.line)}: text needs a tokenizer, and {self._files.name} "
                "has neither tokenizer.json nor vocab.json with merges.txt; "
                "set data.tokenizer to bytes, a hub name or a folder"
            )
        return self._files.tokenizer.documents(texts)
