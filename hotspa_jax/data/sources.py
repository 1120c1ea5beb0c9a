"""Turns `data.files` into a list of files in a fixed order, and reads their records."""

import glob
import io
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from hotspa_jax import storage
from hotspa_jax.config.data import Weighted, path_of
from hotspa_jax.data.fields import BadPart, BadRecord, InPlace
from hotspa_jax.data.formats import COMPRESSED, READERS, REFUSED, Reader, read_rows, suffix_of
from hotspa_jax.data.formats.megatron import index_of, read_megatron
from hotspa_jax.data.formats.text import read_python_definitions
from hotspa_jax.data.kinds import Parse, parse_record
from hotspa_jax.data.reading import FIRST_RULES, RULES, Reading, Trap, Traps
from hotspa_jax.data.records import Record
from hotspa_jax.data.splits import Splits, card_splits, named_splits, pick_split, saved_splits, split_of
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Address, Location

STDLIB = "python:stdlib"
# Tests, generated tables, and packages that some distributions leave out.
_NOT_IN_STDLIB = {
    *("test", "tests", "encodings", "pydoc_data", "distutils", "ensurepip", "lib2to3", "venv"),
    *("idlelib", "tkinter", "turtle", "turtledemo"),
}
_KNOWN = f"the suffixes that are read are {', '.join(READERS)}, which .gz or .zst may follow"
CACHE_ENTRIES = r"tokens-[0-9a-f]{24}(\.lock|\.partial)?"

Written = tuple[Location, str]  # a folder, and a regular expression for the names in it that are a run's own


@dataclass(frozen=True)
class Source:
    path: Location
    reader: Reader
    size: int
    changed: tuple[int | str, ...]  # its version, and then its index's
    entry: int = field(default=0, compare=False)  # which of `files` names it

    @classmethod
    def at(cls, path: Location, reader: Reader) -> "Source":
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a regular file; save its content to one")
        changed = storage.version_of(path)
        if reader is read_megatron:
            if not index_of(path).is_file():
                raise InputError(f"{path}: a .bin is read as Megatron's, but {index_of(path).name} is not beside it")
            changed += storage.version_of(index_of(path))
        return cls(path.parent / path.name, reader, size, changed)  # a new address forgets its listing

    def place(self, line: int) -> str:
        return f"{self.path}, {'line' if line > 0 else 'record'} {abs(line)}" if line else str(self.path)


@dataclass
class Skipped:
    """What lies in the folders of `files` and is not read."""

    unknown: list[Location] = field(default_factory=list)  # hidden, or of no known format
    unused: list[Location] = field(default_factory=list)  # a dataset's descriptions and other splits
    warnings: list[str] = field(default_factory=list)


def find_sources(
    entries: Iterable[str | Weighted],
    cache_dir: Location,
    written: Iterable[Written] = (),
    key: str = "data.files",
    rules: int = RULES,
) -> tuple[list[Source], Skipped]:
    """The files to read, and what was skipped in folders. The token cache and what is `written` are in neither."""
    places = [(cache_dir, CACHE_ENTRIES), *written]
    own = re.compile("|".join(f"{re.escape(_real(folder).rstrip('/'))}/({names})(/|$)" for folder, names in places))
    finder = _Finder(own, key == "eval.files", rules)
    sources: list[Source] = []
    for number, entry in enumerate(map(path_of, entries)):
        try:
            found = _stdlib() if entry == STDLIB else finder.expand(entry)
        except OSError as error:
            raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}") from None
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        sources += [replace(source, entry=number) for source in found]
    return sources, finder.skipped


def read_records(
    sources: list[Source],
    reading: Reading,
    traps: Traps,
    advance: Callable[[int], None] = lambda size: None,
    parse: Parse[Any] = parse_record,
) -> Iterator[Record]:
    """The checked records of all sources. `advance` is told of the bytes read, now and then."""

    def report(trap: Trap) -> None:
        traps.add(trap, number, line)

    for number, source in enumerate(sources):
        line = 0
        told = 0
        try:
            with cast(io.BufferedReader, source.path.open("rb", buffering=2**20)) as file:
                rows = read_rows(file, source.path, source.reader, reading)
                for count, (line, fields) in enumerate(rows, 1):
                    if isinstance(fields, InPlace) and reading.kind != "documents":
                        raise BadPart(0, f"this format holds documents, but the objective takes {reading.kind}")
                    yield (fields if isinstance(fields, InPlace) else parse(fields, reading, report)), number, line
                    if source.reader is read_megatron or count % 1024 == 0:
                        advance((now := file.tell()) - told)
                        told = now
            if Source.at(source.path, source.reader) != source:
                raise InputError(f"{source.path} changed while it was being read; start again once it is whole")
        except BadRecord as error:
            place = source.place(error.line if isinstance(error, BadPart) else line)
            raise InputError(f"{place}: {error}") from None
        except OSError as error:
            raise InputError(f"cannot read {error.filename or source.path}: {error.strerror}") from None
        advance(source.size - told)


class _Finder:
    """Expands the entries of one list of files. `own` matches the paths that a run writes."""

    def __init__(self, own: re.Pattern[str], held_out: bool, rules: int) -> None:
        self._own = own
        self._held_out = held_out
        self._rules = rules
        self._visited: set[Location] = set()
        self.skipped = Skipped()

    def expand(self, entry: str) -> list[Source]:
        self._visited.clear()
        paths: list[Location] = []
        matches = _matches(entry)
        for match in matches:
            if match.is_dir():
                paths += self._folder(match)
            elif not self._own.match(_real(match)):
                paths.append(match.with_suffix(".bin") if match.suffix == ".idx" else match)
        if not paths:
            raise InputError(f"{entry} holds no file that can be read; {_KNOWN}")
        if len(matches) > 1:
            folder = _common_folder([*matches, *paths])
            self._warn_of_splits(folder, paths, entry, "name the folder, or narrow the pattern")
        return [_source(path) for path in dict.fromkeys(paths)]  # `**` matches a folder and its files too

    def _folder(self, folder: Location) -> list[Location]:
        if splits := self._listed_splits(folder):
            return self._pick(folder, splits, [])
        paths = list(self._walk(folder))
        if self._rules == FIRST_RULES:
            self._warn_of_splits(folder, paths, str(folder), "this run began so under an earlier version, and goes on")
            return paths
        return self._pick(folder, named_splits(folder, paths), paths)

    def _walk(self, folder: Location) -> Iterator[Location]:
        if (real := folder.resolve()) in self._visited:  # links may form a loop
            return
        self._visited.add(real)
        entries: list[Location] = list(folder.iterdir())
        for path in sorted(entries, key=lambda path: path.name):
            if self._own.match(_real(path)):
                continue
            if path.name.startswith("."):
                self.skipped.unknown.append(path)
            elif path.is_dir():
                splits = self._listed_splits(path)
                yield from self._pick(path, splits, []) if splits else self._walk(path)
            elif path.suffix.lower() in (*READERS, *COMPRESSED, *REFUSED):
                yield path
            elif not (path.suffix == ".idx" and path.with_suffix(".bin").exists()):
                self.skipped.unknown.append(path)

    def _listed_splits(self, folder: Location) -> Splits | None:
        return saved_splits(folder) or (None if self._rules == FIRST_RULES else card_splits(folder))

    def _pick(self, folder: Location, splits: Splits, paths: list[Location]) -> list[Location]:
        """One split's files. The other splits', and the rest of `paths`, are noted as unused."""
        name = pick_split(folder, splits, self._held_out)
        picked = set(splits[name])
        listed = dict.fromkeys(itertools.chain(paths, *splits.values()))
        self.skipped.unused += [path for path in listed if path not in picked]
        if not self._held_out and split_of(name) in ("validation", "test"):
            self.skipped.warnings.append(f"{folder} has only the split {name}, so that is trained on")
        return splits[name]

    def _warn_of_splits(self, folder: Location, paths: list[Location], entry: str, advice: str) -> None:
        """Where files are read that a dataset's layout would leave out."""
        splits = named_splits(folder, paths)
        training = [files for name, files in splits.items() if split_of(name) == "train"]
        meant = set(itertools.chain(*(training or splits.values())))
        others = [path for path in dict.fromkeys(paths) if path not in meant]
        if others and not self._held_out:
            self.skipped.warnings.append(
                f"{entry} takes in files that describe a dataset or belong to its other splits "
                f"({len(others):,}, first {others[0]}), and they are trained on; {advice}"
            )


def _matches(entry: str) -> list[Location]:
    if not entry or "\0" in entry:
        raise InputError(f"{entry!r} is not a path")
    if isinstance(address := storage.locate(entry), Address):
        return _matches_in_store(address)
    pattern = os.path.expanduser(entry)  # noqa: PTH111 - Path.expanduser raises on an unknown user
    # First as it stands, because a real name may hold brackets. Megatron names its pair of files by their prefix.
    for literal in (pattern, f"{pattern}.bin"):
        if os.path.lexists(literal):
            return [Path(literal)]
    matches: list[Location] = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if not matches:
        problem = "does not exist" if glob.escape(pattern) == pattern else "matches no file"
        hint = "" if Path(pattern).is_absolute() else f" (relative paths start at {Path.cwd()})"
        raise InputError(f"{entry} {problem}{hint}")
    return matches


def _matches_in_store(address: Address) -> list[Location]:
    for literal in (address, address.with_name(f"{address.name}.bin")):
        if literal.exists():
            return [literal]
    bucket, _, pattern = str(address.key).partition("/")
    if glob.escape(pattern) == pattern:
        raise InputError(f"{address} does not exist")
    if not (matches := storage.matches(storage.locate(f"{address.scheme}://{bucket}"), pattern)):
        raise InputError(f"{address} matches no file")
    return matches


def _common_folder(paths: list[Location]) -> Location:
    scheme, separator, _ = str(paths[0]).partition("://")
    prefix = scheme + separator if isinstance(paths[0], Address) else ""
    return storage.locate(prefix + os.path.commonpath([str(path).removeprefix(prefix) for path in paths]))


def _real(path: Location) -> str:
    return str(path) if isinstance(path, Address) else os.path.realpath(path)  # Path.resolve raises on a loop of links


def _source(path: Location) -> Source:
    suffix = suffix_of(path)
    if suffix not in READERS:
        problem = REFUSED.get(suffix, f"its name does not tell its format; {_KNOWN}")
        raise InputError(f"{path}: {problem}")
    source = Source.at(path, READERS[suffix])
    if not source.size:
        raise InputError(f"{path} is empty")
    return source


def _stdlib() -> list[Source]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = [
        path
        for name in sorted(sys.stdlib_module_names - _NOT_IN_STDLIB)
        for path in [root / f"{name}.py", *sorted((root / name).rglob("*.py"))]
        if path.is_file() and _NOT_IN_STDLIB.isdisjoint(path.relative_to(root).parts)
    ]
    if not paths:
        raise InputError(f"{STDLIB}: this Python has no source files in {root}")
    return [Source.at(path, read_python_definitions) for path in paths]
