"""Finds a corpus's folder in the token cache, and has exactly one process build it where it is missing."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from rich import filesize, progress
from rich.console import Console

from hotspa_jax import storage
from hotspa_jax.data.encode import Encoder
from hotspa_jax.data.old_cache import adopt
from hotspa_jax.data.reading import Reading
from hotspa_jax.data.sources import Source, read_records
from hotspa_jax.data.store import FORMAT_VERSION, METADATA, FolderStore, write_store
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Address, Lease, Location

POLL_SECONDS = 0.25  # at another process's build


def open_cached(
    sources: list[Source], tokenizer: TokenizerFiles, reading: Reading, cache_dir: Location, console: Console, key: str
) -> FolderStore:
    folder = _folder(sources, tokenizer, reading, cache_dir)
    size = sum(source.size for source in sources)

    def build(partial: Location) -> None:
        console.out(f"Tokenizing {filesize.decimal(size)} into {folder}", highlight=False)
        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=size)
            encoder = Encoder(tokenizer, reading.vocab_size, lambda source, line: sources[source].place(line), key)
            records = read_records(sources, reading, encoder.traps, lambda read: bar.advance(task, read))
            write_store(partial, records, encoder, reading.vocab_size)

    try:
        if not _is_built(folder):  # before the lock, so that a built cache may be read-only
            old = old_folder(sources, tokenizer, reading, cache_dir)
            if reading.kind == "documents" and old.exists() and (store := adopt(old, sources, tokenizer, reading)):
                return store
            if isinstance(folder, Address):
                _build_in_bucket(folder, build, console)
            else:
                _build_on_disk(folder, build, console)
    except OSError as error:
        raise InputError(
            f"cannot write the token cache in {cache_dir}: {error.strerror or error}; "
            "set data.cache_dir to a writable folder with room"
        ) from None
    return FolderStore(folder, sources)


def old_folder(sources: list[Source], tokenizer: TokenizerFiles, reading: Reading, cache_dir: Location) -> Location:
    """Where the first release kept the tokens of these files."""
    return _named(cache_dir, _inputs(sources, tokenizer.first_fingerprint, reading))


def _folder(sources: list[Source], tokenizer: TokenizerFiles, reading: Reading, cache_dir: Location) -> Location:
    kind = [] if reading.kind == "documents" else [reading.kind]  # so that caches of documents keep their names
    return _named(cache_dir, [*_inputs(sources, tokenizer.fingerprint, reading), reading.rules, *kind])


def _inputs(sources: list[Source], fingerprint: object, reading: Reading) -> list[object]:
    files = [(str(source.path.resolve()), source.reader.__name__, source.size, source.changed) for source in sources]
    return [FORMAT_VERSION, files, fingerprint, reading.text_key, reading.vocab_size]


def _named(cache_dir: Location, inputs: list[object]) -> Location:
    return cache_dir.resolve() / f"tokens-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:24]}"


def _is_built(folder: Location) -> bool:
    return (folder / METADATA).exists() if isinstance(folder, Address) else folder.exists()


def _build_on_disk(folder: Path, build: Callable[[Location], None], console: Console) -> None:
    with _locked(folder, console):
        if not _is_built(folder):
            with _appearing_whole(folder) as partial:
                build(partial)


def _build_in_bucket(folder: Address, build: Callable[[Location], None], console: Console) -> None:
    """Where it will lie, since it counts only once its metadata is written."""
    is_waiting = False
    while not (lease := Lease.take(folder.with_suffix(".lock"), guarded=folder)):
        if _is_built(folder):
            return
        if not is_waiting:
            console.out(f"Waiting for another process to tokenize into {folder}", highlight=False)
        is_waiting = True
        time.sleep(POLL_SECONDS)
    try:
        if not _is_built(folder):
            storage.remove_folder(folder)  # what a killed build left
            build(folder)
    finally:
        lease.release()


@contextmanager
def _locked(folder: Path, console: Console) -> Iterator[None]:
    """The system drops the lock when its holder dies, so a killed build blocks nobody."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        console.out(f"Waiting for another process to tokenize into {folder}", highlight=False)
        held = lock.acquire(poll_interval=POLL_SECONDS)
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
        storage.publish_folder(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
