"""Takes over a folder of the token cache that the first release built, where it holds what would be built now."""

import contextlib
import os

import numpy as np

from hotspa_jax.data.encode import Block, Digest
from hotspa_jax.data.reading import FIRST_RULES, Reading, Trap, Traps
from hotspa_jax.data.records import Chat
from hotspa_jax.data.sources import Source, read_records
from hotspa_jax.data.store import FolderStore, seal
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Location

_RECORDS = 2**10  # hashed at a time


def adopt(folder: Location, sources: list[Source], tokenizer: TokenizerFiles, reading: Reading) -> FolderStore | None:
    """None where the corpus has to be built anew. The records are read once more to tell, but not tokenized."""
    if tokenizer.fingerprint != tokenizer.first_fingerprint and not tokenizer.is_as_written:
        return None  # the folder's name does not cover the file that adds tokens
    with contextlib.suppress(InputError):
        return FolderStore(folder, sources)  # it has been taken over already
    traps = Traps()
    empty = 0
    can_build = os.access(str(folder.parent), os.W_OK)
    try:
        store = FolderStore(folder, sources, sealed=False)
        for content, _, _ in read_records(sources, Reading(reading.text_key, reading.vocab_size, FIRST_RULES), traps):
            if isinstance(content, Chat) and can_build:  # only rendering it finds its traps
                return None
            if Trap.KEPT_RULES in traps or Trap.RENDERED_ANEW in traps:
                return None
            empty += not (len(content) if isinstance(content, str) else content.size)
        if not tokenizer.is_as_written or store.empty != empty or _digest_of(store) != store.digest:
            return None
    except InputError:  # a build mends a damaged cache, and names a bad record
        return None
    store.traps = traps.found
    with contextlib.suppress(OSError):  # a read-only cache is checked at each start
        seal(folder, store.digest, store.empty, store.traps, [])
    return store


def old_digest(folder: Location, sources: list[Source]) -> str | None:
    """Of the tokens that the first release made of these very files, if its cache is still there."""
    with contextlib.suppress(InputError):
        return FolderStore(folder, sources, sealed=False).digest
    return None


def _digest_of(store: FolderStore) -> str:
    """The first release kept no checksums of its descriptions of the arrays, but this covers what they describe."""
    digest = Digest()
    start = 0
    for first in range(0, store.records, _RECORDS):
        last = min(first + _RECORDS, store.records)
        lengths, targets, sources, lines = (store.column(name, first, last) for name in Block._fields[2:])
        stop = start + int(lengths.sum())
        chats = np.flatnonzero(targets < lengths - 1)
        through_chats = start + int(lengths[: chats[-1] + 1].sum()) if chats.size else start
        trained = store.column("trained", start, through_chats) if chats.size else np.empty(0, bool)
        digest.add(Block(store.column("tokens", start, stop), trained, lengths, targets, sources, lines))
        start = stop
    return str(digest)
