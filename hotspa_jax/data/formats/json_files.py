"""Reads JSON Lines and JSON arrays, a record at a time."""

import io
import json
import re
from functools import partial
from typing import Any

from pydantic_core import from_json

from hotspa_jax.data.fields import EMPTY, MAX_RECORD_BYTES, TOO_LARGE, BadPart, Rows, decode, nth_record, show
from hotspa_jax.data.reading import Reading

_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_WORD = re.compile(r"[\w\\.+-]{0,12}")
_READ = 2**18  # characters
_TOO_DEEP = "the JSON is nested too deeply, or has a number of thousands of digits"


def read_json(file: io.BufferedReader, reading: Reading) -> Rows:
    """Either kind goes by either suffix in the wild, so the first character decides."""
    return _read_array(file) if _ARRAY.match(file.peek()) else _read_lines(file)


def _read_lines(file: io.BufferedReader) -> Rows:
    empty = True
    # Lines are cut as bytes: U+2028 in a string ends no line, and a bad byte has a known line.
    for line, raw in enumerate(iter(partial(file.readline, MAX_RECORD_BYTES + 1), b""), 1):
        try:  # a third of the time of Python's parser, which takes whatever this one does not
            fields = from_json(raw, cache_strings="keys") if len(raw) <= MAX_RECORD_BYTES else None
        except ValueError:
            fields = None
        if type(fields) is not dict:
            if not (text := decode(raw, line).strip()):
                continue
            fields = _parse_line(text, line)
        empty = False
        yield line, fields
    if empty:
        raise BadPart(0, EMPTY)


def _parse_line(text: str, line: int) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        problem = _invalid(error, f" at column {error.colno}")
    except (ValueError, RecursionError):
        problem = _TOO_DEEP
    else:
        if isinstance(value, dict):
            return value
        problem = f"should be a JSON object, got {show(value)}"
    raise BadPart(line, f"{problem}; a file holds one whole object on each line, or one array of objects")


def _read_array(file: io.BufferedReader) -> Rows:
    # A bad byte is kept for now, so that it can be blamed on its record.
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        window = _Window(text)
        window.take()
        if window.peek() == "]":
            raise BadPart(0, "the array is empty")
        number = 0
        mark = ","
        while mark == ",":
            number += 1
            yield nth_record(number), window.record(nth_record(number))
            mark = window.take()

        if mark != "]":
            found = f"found {mark!r}" if mark else "the file is cut off"
            raise BadPart(nth_record(number), f"not valid JSON: a comma or ] should follow the record, but {found}")
        if window.peek():
            raise BadPart(nth_record(number), "not valid JSON: more follows the array that ends with this record")


class _Window:
    """The part of a text that is being parsed. It grows to hold one record."""

    def __init__(self, file: io.TextIOBase) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._grow():
                return ""
        self._at = found.start()
        return found.group()

    def take(self) -> str:
        mark = self.peek()
        self._at += len(mark)
        return mark

    def record(self, place: int) -> dict[str, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # The window's end may have cut a string, or a word or a number.
                if not error.msg.startswith("Unterminated") and not _WORD.fullmatch(self._text, error.pos):
                    raise BadPart(place, _invalid(error)) from None
                if len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise BadPart(place, f"the record {TOO_LARGE}") from None
                if not self._grow():
                    raise BadPart(place, f"{_invalid(error)}, where the file ends; is it cut off?") from None
            except (ValueError, RecursionError):
                raise BadPart(place, _TOO_DEEP) from None
        decode(self._text[self._at : end].encode(errors="surrogateescape"), place)
        if not isinstance(value, dict):
            raise BadPart(place, f"should be a JSON object, got {show(value)}")
        self._at = end
        return value

    def _grow(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(_READ, min(len(rest), MAX_RECORD_BYTES - len(rest))))
        self._text = rest + more
        self._at = 0
        return bool(more)


def _invalid(error: json.JSONDecodeError, where: str = "") -> str:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"not valid JSON: {error.msg.removesuffix(' at')}{where}, near {near!r}"
