"""The config's `data` section."""

from typing import Any, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from hotspa_jax.schema import Folder, Length, Section


class DataConfig(Section):
    files: tuple[str, ...] = ()
    text_key: str = "text"
    tokenizer: str | None = None
    batch_documents: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    max_len: Length | None = None
    shuffle: bool = True
    overlong: Literal["split", "truncate", "error"] = "split"
    cache_dir: Folder | None = None

    @field_validator("files", mode="before")
    @classmethod
    def _one_file_is_a_list(cls, files: Any) -> Any:
        return [files] if isinstance(files, str) else files

    @model_validator(mode="after")
    def _one_batch_size(self) -> Self:
        if (self.batch_documents is None) == (self.batch_tokens is None):
            raise ValueError("give exactly one of batch_documents and batch_tokens")
        return self
