"""The config's `data` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from hotspa_jax.config.schema import Length, Name, Place, Section
from hotspa_jax.errors import InputError
from hotspa_jax.storage import check_address


class Weighted(Section):
    """An entry of `files` with its share of a mixture."""

    path: Name
    weight: PositiveFloat | None = None


def _entry(entry: Any) -> Any:
    if isinstance(entry, Mapping):
        return Weighted.model_validate(entry)
    if not isinstance(entry, str | Weighted):
        raise ValueError(f"should be a path, or {{path: ..., weight: ...}}, got {entry!r}")
    check_address(path_of(entry))
    return entry


def _as_list(files: Any) -> Any:
    return [files] if isinstance(files, str | Mapping) else files


Files = Annotated[tuple[Annotated[str | Weighted, BeforeValidator(_entry)], ...], BeforeValidator(_as_list)]


def path_of(entry: str | Weighted) -> str:
    return entry if isinstance(entry, str) else entry.path


def weight_of(entry: str | Weighted) -> float | None:
    return None if isinstance(entry, str) else entry.weight


def missing_files(key: str = "data.files") -> InputError:
    return InputError(f"{key}: is required; list the files, globs or folders to train on")


class DataConfig(Section):
    files: Files = ()
    text_key: str = "text"
    tokenizer: Name | None = None
    batch_documents: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    max_len: Length | None = None
    shuffle: bool = True
    overlong: Literal["split", "truncate", "error"] = "split"
    cache_dir: Place | None = None

    @model_validator(mode="after")
    def _one_batch_size(self) -> Self:
        if (self.batch_documents is None) == (self.batch_tokens is None):
            raise ValueError("give exactly one of batch_documents and batch_tokens")
        return self
