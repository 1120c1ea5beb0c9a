"""Finds a corpus's folder in the token cache, and has exactly one process build it where it is missing."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from rich import filesize, progress
from rich.console import Console

from hotspa_jax.data.encode import Encoder
from hotspa_jax.data.sources import Source, read_records
from hotspa_jax.data.store import FORMAT_VERSION, FolderStore, write_store
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError


def open_cached(
    sources: list[Source],
    tokenizer: TokenizerFiles,
    *,
    text_key: str,
    vocab_size: int,
    cache_dir: Path,
    console: Console,
    key: str,
) -> FolderStore:
    files = [(str(s.path.resolve()), s.reader.__name__, s.size, s.changed) for s in sources]
    inputs = json.dumps([FORMAT_VERSION, files, tokenizer.fingerprint, text_key, vocab_size])
    folder = cache_dir.resolve() / f"tokens-{hashlib.sha256(inputs.encode()).hexdigest()[:24]}"
    size = sum(source.size for source in sources)

    def build(partial: Path) -> None:
        console.out(f"Tokenizing {filesize.decimal(size)} into {folder}", highlight=False)
        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=size)
            records = read_records(sources, text_key, vocab_size, lambda read: bar.advance(task, read))
            encoder = Encoder(tokenizer, vocab_size, lambda source, line: sources[source].place(line), key)
            write_store(partial, records, encoder, vocab_size)

    try:
        if not folder.exists():  # before the lock, so that a built cache may be read-only
            with _locked(folder, console):
                if not folder.exists():
                    with _appearing_whole(folder) as partial:
                        build(partial)
    except OSError as error:
        raise InputError(
            f"cannot write the token cache in {cache_dir}: {error.strerror or error}; "
            "set data.cache_dir to a writable folder with room"
        ) from None
    return FolderStore(folder, len(sources))


@contextmanager
def _locked(folder: Path, console: Console) -> Iterator[None]:
    """The system drops the lock when its holder dies, so a killed build blocks nobody."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        console.out(f"Waiting for another process to tokenize into {folder}", highlight=False)
        held = lock.acquire(poll_interval=0.25)
    with held:
        yield


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `folder` only on success. Needs the lock."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for other in folder.parent.glob("tokens-*.partial"):
        # One whose lock is free was left by a killed build of other inputs.
        with suppress(Timeout, OSError), FileLock(other.with_suffix(".lock"), blocking=False):
            shutil.rmtree(other)
    partial.mkdir()
    try:
        yield partial
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
