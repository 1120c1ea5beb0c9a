"""The index of a corpus: each document's range of a store's tokens under `overlong`. It is mapped, not held."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from hotspa_jax.data.store import Store
from hotspa_jax.errors import InputError

ENTRY = np.dtype([("start", "<i8"), ("length", "<i4"), ("targets", "<i4")])
_BLOCK = 2**14  # records at a time


class Index:
    """The entries, and a tally of what became of the store's records."""

    def __init__(self, store: Store, max_len: int, overlong: str) -> None:
        self._store = store
        self._max_len = max_len
        self._splits = overlong == "split"
        if store.folder is None:
            self.entries = np.concatenate(list(self._blocks()))
        elif isinstance(store.folder, Path):
            self.entries = self._mapped(store.folder / f"index-{overlong}-{max_len}")
        else:  # a file in a bucket cannot be mapped
            self.entries = self._temporary("")

    def _mapped(self, path: Path) -> np.ndarray:
        """The file is checked against the store, whose columns have checksums, and written where it differs."""
        if (entries := self._stored(path)) is not None:
            return entries
        # One writer, because on NFS a file that is replaced is lost to the hosts that have it mapped.
        with suppress(OSError), FileLock(path.with_suffix(".lock")):
            if (entries := self._stored(path)) is None:
                partial = path.with_suffix(".partial")
                try:
                    with partial.open("w+b") as file:
                        entries = self._write(file)
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
            return entries
        return self._temporary(f"{path.parent} or in ")  # the cache is read-only

    def _temporary(self, tried: str) -> np.ndarray:
        try:
            with tempfile.TemporaryFile() as unnamed:
                return self._write(unnamed)
        except OSError as error:
            places = f"{tried}a temporary folder (TMPDIR)"
            raise InputError(f"cannot write the index of the documents in {places}: {error.strerror}") from None

    def _stored(self, path: Path) -> np.ndarray | None:
        with suppress(OSError), path.open("rb") as file:
            if all(file.read(block.nbytes) == block.tobytes() for block in self._blocks()) and not file.read(1):
                return np.asarray(np.memmap(file, ENTRY, "r"))
        return None

    def _write(self, file: IO[bytes]) -> np.ndarray:
        file.writelines(block.tobytes() for block in self._blocks())
        file.flush()
        return np.asarray(np.memmap(file, ENTRY, "r"))

    def _blocks(self) -> Iterator[np.ndarray]:
        store = self._store
        max_len = self._max_len
        offset = 0
        self.first_long: int | None = None  # a record's number
        self.long = self.split = self.pieces = self.lost = self.chats = self.answerless = self.single = self.targets = 0
        self.documents, self.tokens = np.zeros((2, store.sources), np.int64)  # by source
        for first in range(0, store.records, _BLOCK):
            span = first, min(first + _BLOCK, store.records)
            lengths, targets, sources = (store.column(name, *span) for name in ("lengths", "targets", "sources"))
            starts = offset + np.cumsum(lengths) - lengths
            offset += int(lengths.sum())

            chat = targets < lengths - 1
            long = lengths > max_len
            split = long & ~chat & self._splits  # an answer without its question would teach the wrong thing
            cut = np.flatnonzero(long & chat)
            for some in filter(len, np.array_split(cut, len(cut) * max_len // 2**24 + 1)):
                targets[some] = [mask.sum() for mask in store.trained(starts[some] + 1, starts[some] + max_len)]
            pieces = np.where(split, -(-lengths // max_len), 1)
            owner = np.repeat(np.arange(lengths.size), pieces)
            skip = (np.arange(owner.size) - (np.cumsum(pieces) - pieces)[owner]) * max_len
            kept = np.minimum(lengths[owner] - skip, max_len)
            block = np.empty(owner.size, ENTRY)
            block["start"] = starts[owner] + skip
            block["length"] = kept
            block["targets"] = np.where(chat[owner], targets[owner], kept - 1)

            if self.first_long is None and long.any():
                self.first_long = first + int(long.argmax())
            self.long += int(long.sum())
            self.split += int(split.sum())
            self.pieces += int(pieces[split].sum())
            self.lost += int(lengths.sum() - kept.sum())
            self.chats += int(chat.sum())
            self.answerless += int((targets[cut] == 0).sum())
            self.single += int((kept == 1).sum())
            self.targets += int(block["targets"].sum())
            self.documents += np.bincount(sources[owner], minlength=store.sources)
            self.tokens += np.bincount(sources[owner], kept, store.sources).astype(np.int64)
            yield block
