"""A run's config: typed, frozen, and validated before anything compiles."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from hotspa_jax.data.settings import DataConfig, Files, weight_of
from hotspa_jax.errors import InputError
from hotspa_jax.run.settings import WatchConfig
from hotspa_jax.schema import BadKey, Folder, Length, Section, parse_yaml, read_yaml

Beta = Annotated[float, Field(ge=0, lt=1)]
Overrides = Iterable[str] | Mapping[str, Any] | None


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw8bit"] = "adamw"
    lr: NonNegativeFloat = 3e-4
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat | None = 1.0
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    min_lr: NonNegativeFloat = 0.0
    max_skipped: PositiveInt = 10  # steps in a row with a non-finite gradient that stop the job

    @model_validator(mode="after")
    def _decays_downward(self) -> Self:
        if self.schedule != "constant" and self.min_lr > self.lr:
            raise BadKey("min_lr", f"{self.min_lr} is above lr, {self.lr}")
        return self


class BucketConfig(Section):
    max_len: Length
    dp: PositiveInt | None = None
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    cp: PositiveInt = 1
    fsdp: PositiveInt = 1
    remat: Literal["none", "selective", "full"] = "none"
    row_tokens: Length | None = None
    layers_per_stage: tuple[PositiveInt, ...] | None = None
    interleave: PositiveInt = 1
    replica_shares: tuple[Annotated[float, Field(ge=1e-3, le=1e3)], ...] | None = None
    ds_parallel_config: Folder | None = None

    @model_validator(mode="after")
    def _documents_fit_rows(self) -> Self:
        if self.row_tokens is not None and self.row_tokens < self.max_len:
            raise BadKey("row_tokens", f"{self.row_tokens} cannot hold a document of max_len, {self.max_len}")
        return self


class CheckpointConfig(Section):
    every: PositiveInt = 100
    keep: PositiveInt = 3


class EvalConfig(Section):
    files: Files = ()  # with none, nothing is evaluated
    every: PositiveInt = 100
    max_documents: PositiveInt | None = None

    @model_validator(mode="after")
    def _no_mixture(self) -> Self:
        if any(map(weight_of, self.files)):
            raise BadKey("files", "takes no weights, because each held-out document counts once")
        return self


class ProfileConfig(Section):
    trace_steps: tuple[PositiveInt, ...] = ()
    memory_steps: tuple[PositiveInt, ...] = ()


class PlannerConfig(Section):
    cluster: Folder | None = None
    profile: Folder | None = None


class Config(Section):
    output_dir: Folder
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    precision: Literal["fp32", "bf16", "fp16"] = "bf16"
    cpu_devices: Annotated[int, Field(ge=1, le=256)] | None = None
    attention: Literal["auto", "portable", "triton", "mosaic"] = "auto"
    dispatch: Literal["by_length", "by_cost"] = "by_cost"
    model: dict[str, Any]
    data: DataConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    buckets: Annotated[tuple[BucketConfig, ...], Field(max_length=8)]  # none, for `auto`
    planner: PlannerConfig = PlannerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    profile: ProfileConfig = ProfileConfig()
    watch: WatchConfig = WatchConfig()
    compile_cache: Folder | None = None

    @property
    def max_len(self) -> int:
        """The longest document that is trained whole."""
        return self.data.max_len or max(bucket.max_len for bucket in self.buckets)

    def for_context(self, context: int) -> Self:
        """Under `buckets: auto`, the model's context is the default of `data.max_len`."""
        if self.buckets or self.data.max_len:
            return self
        return self.model_copy(update={"data": self.data.model_copy(update={"max_len": max(context, 2)})})

    @field_validator("buckets", mode="before")
    @classmethod
    def _auto_is_no_buckets(cls, buckets: Any) -> Any:
        if buckets == "auto":
            return ()
        if isinstance(buckets, str) or buckets == []:
            raise ValueError(f"should be auto or a list of at least one bucket, got {buckets!r}")
        return buckets

    @field_serializer("buckets", mode="wrap")
    def _no_buckets_is_auto(self, buckets: Any, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(buckets) or "auto"

    @model_validator(mode="after")
    def _one_duration(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give exactly one of steps and epochs (steps=null clears one)")
        return self

    @model_validator(mode="after")
    def _every_length_has_one_bucket(self) -> Self:
        bounds = [bucket.max_len for bucket in self.buckets]
        for index, bound in enumerate(bounds):
            if (first := bounds.index(bound)) != index:
                raise BadKey(f"buckets.{index}.max_len", f"buckets.{first} already has max_len {bound}")
        if bounds and self.max_len > max(bounds):
            raise BadKey("data.max_len", f"{self.max_len} is past the longest bucket's, {max(bounds)}")
        return self


def load_config(path: str | Path, overrides: Overrides = None) -> Config:
    """Read a YAML config. Overrides are `dotted.key=yaml` strings, or a mapping of dotted keys to values."""
    return Config.parse(overridden(read_yaml(path, "config"), overrides), str(path))


def with_overrides(config: Config, overrides: Overrides, where: str) -> Config:
    return Config.parse(overridden(config.model_dump(mode="json", exclude_unset=True), overrides), where)


def overridden(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, str):
        overrides = [overrides]
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides or ())
    for key, value in pairs:
        values = _override(values, key.split("."), _paths_as_text(value), key)
    return values


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_paths_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    if not (key and equals):
        raise InputError(f"override {override!r}: should look like key=value, as in optimizer.lr=1e-4")
    return key, parse_yaml(value, f"override {override!r}")


def _override(node: Any, path: list[str], value: Any, key: str) -> Any:
    """Return a copy of `node` with `value` at `path`. A copy, because YAML anchors share their nodes."""
    if not path:
        return value
    head, *rest = path
    if node is None or isinstance(node, dict):
        return {**(node or {}), head: _override((node or {}).get(head), rest, value, key)}
    if not isinstance(node, list):
        raise InputError(f"override {key}: {node!r} has no key {head!r}")
    if head not in map(str, range(len(node))):
        raise InputError(f"override {key}: {head!r} is not an index of a list of {len(node)}, counted from 0")
    return [_override(item, rest, value, key) if i == int(head) else item for i, item in enumerate(node)]
