"""The base of every config section: frozen, typed, and with errors that name the key."""

import datetime
import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from hotspa_jax.errors import InputError
from hotspa_jax.storage import Address, Location, check_address, locate

Length = Annotated[int, pydantic.Field(ge=2, le=2**24)]  # fp32 holds positions exactly up to 2**24


def _as_location(value: Any) -> Location:
    if not isinstance(value, str | Path | Address | int | datetime.date):  # a program may name one by a number or date
        raise ValueError(f"should be a path, got {value!r}")
    return locate(str(value))


def _as_path(value: Any) -> Location:
    if isinstance(place := _as_location(value), Address):
        raise ValueError(f"'{place}' is an address; give a path on a disk")
    return place


def _as_writable(value: Any) -> Location:
    if isinstance(place := _as_location(value), Address) and place.scheme == "hf":
        raise ValueError("hf:// can only be read; give a path, or an address at s3:// or gs://")
    return place


def _checked(name: str) -> str:
    check_address(name)
    return name


def _dump(place: Location, info: pydantic.SerializationInfo) -> Any:
    return place if isinstance(place, Path) and info.mode == "python" else str(place)


Name = Annotated[str, pydantic.AfterValidator(_checked)]  # a path, an address or a name on the hub
Folder = Annotated[Path, pydantic.BeforeValidator(_as_path)]
Place = Annotated[Location, pydantic.PlainValidator(_as_writable), pydantic.PlainSerializer(_dump)]  # or in a bucket


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any, where: str, prefix: tuple[str, ...] = ()) -> Self:
        """Validate `values`, which were found in `where` under the key `prefix`."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise InputError(f"{where}: {_describe(error.errors()[0], prefix)}") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config["extra"] == "forbid":
            refuse_unknown_keys(values, cls.model_fields)
        return values

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        takes_boolean = cls.model_fields[str(info.field_name)].annotation in (bool, Any)
        if not takes_boolean and any(isinstance(item, bool) for item in items):
            raise ValueError(f"does not take true or false, got {str(value).lower()}")
        return value


class BadKey(ValueError):
    """Raised by a section's validator to blame one of its keys."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def refuse_unknown_keys(keys: Iterable[object], known: Iterable[str]) -> None:
    known = sorted(known)
    for key in map(str, keys):
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
            raise BadKey(key, f"unknown key; {hint}")


def _describe(error: Mapping[str, Any], prefix: tuple[str, ...]) -> str:
    path = [*prefix, *map(str, error["loc"])]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, BadKey):
        path.append(cause.key)
    if cause is not None:
        problem = str(cause)
    elif error["type"] == "missing":
        problem = "is required"
    elif error["type"] == "model_type":
        problem = f"should hold keys and values, got {error['input']!r}"
    elif error["type"] == "tuple_type":
        problem = f"should be a list, got {error['input']!r}"
    else:
        problem = f"{error['msg'].removeprefix('Input ')}, got {error['input']!r}"
    return f"{'.'.join(path)}: {problem}" if path else problem
