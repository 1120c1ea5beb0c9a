"""The top of a config, and its smaller sections."""

import os
from collections.abc import Mapping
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

from hotspa_jax.config.checkpoint import CheckpointConfig
from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.config.data import DataConfig, Files, weight_of
from hotspa_jax.config.objective import GrpoConfig, NextTokenConfig, ObjectiveConfig
from hotspa_jax.config.schema import BadKey, Folder, Length, Name, Place, Section
from hotspa_jax.config.watch import WatchConfig
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Address, check_address

Beta = Annotated[float, Field(ge=0, lt=1)]
Remat = Literal["none", "selective", "full"]
WITH_STAGES = ("max_len", "remat", "row_tokens", "stages", "schedule")  # the keys that a bucket with stages takes


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    lr: NonNegativeFloat = 3e-4
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    momentum: Beta = 0.95  # Muon's
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat | None = 1.0
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None  # the last ones, under wsd; by default a tenth of the run
    min_lr: NonNegativeFloat = 0.0
    lr_scales: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # by patterns of names; the last match wins
    max_skipped: PositiveInt = 10  # steps in a row with a non-finite gradient that stop the job

    @field_validator("lr_scales", mode="before")
    @classmethod
    def _patterns_with_numbers(cls, scales: Any) -> Any:
        scales = {} if scales is None else scales
        if not isinstance(scales, Mapping) or any(isinstance(scale, bool | Mapping) for scale in scales.values()):
            raise ValueError(f"should give each pattern a number, as in {{mlp.up_proj: 0.5}}, got {scales!r}")
        return scales

    @model_validator(mode="after")
    def _decays_downward(self) -> Self:
        if self.schedule != "constant" and self.min_lr > self.lr:
            raise BadKey("min_lr", f"{self.min_lr} is above lr, {self.lr}")
        return self


class StageConfig(Section):
    devices: PositiveInt
    layers: PositiveInt
    dp: PositiveInt | None = None
    tp: PositiveInt = 1
    cp: PositiveInt = 1
    fsdp: PositiveInt = 1
    ep: PositiveInt = 1
    remat: Remat | None = None  # by default the bucket's


class BucketConfig(Section):
    max_len: Length
    dp: PositiveInt | None = None
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    cp: PositiveInt = 1
    min_cp: PositiveInt | None = None
    fsdp: PositiveInt = 1
    ep: PositiveInt = 1
    remat: Remat = "none"
    row_tokens: Length | None = None
    layers_per_stage: tuple[PositiveInt, ...] | None = None
    interleave: PositiveInt = 1
    replica_shares: tuple[Annotated[float, Field(ge=1e-3, le=1e3)], ...] | None = None
    overlap_home: bool = False
    stages: Annotated[tuple[StageConfig, ...], Field(min_length=1)] | None = None
    schedule: Literal["1f1b", "zero_bubble"] = "1f1b"
    ds_parallel_config: Folder | None = None

    @model_validator(mode="after")
    def _stages_replace_the_degrees(self) -> Self:
        for key, field in type(self).model_fields.items():
            if self.stages and key not in WITH_STAGES and getattr(self, key) != field.default:
                hint = "; give it in each stage" if key in StageConfig.model_fields else ""
                raise BadKey(key, f"cannot go with stages{hint}")
        return self

    @model_validator(mode="after")
    def _documents_fit_rows(self) -> Self:
        if self.row_tokens is not None and self.row_tokens < self.max_len:
            raise BadKey("row_tokens", f"{self.row_tokens} cannot hold a document of max_len, {self.max_len}")
        return self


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
    output_dir: Place
    continue_from: Name | None = None  # a run whose weights and optimizer state this one starts from
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    precision: Literal["fp32", "bf16", "fp16"] = "bf16"
    reduce_between_hosts: Literal["fp32", "bf16"] = "fp32"
    cpu_devices: Annotated[int, Field(ge=1, le=256)] | None = None
    attention: Literal["auto", "portable", "triton", "mosaic"] = "auto"
    dispatch: Literal["by_length", "by_cost"] = "by_cost"
    model: dict[str, Any]
    compress: CompressConfig | None = None
    data: DataConfig
    objective: ObjectiveConfig = NextTokenConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    buckets: Annotated[tuple[BucketConfig, ...], Field(max_length=8)]  # none, for `auto`
    planner: PlannerConfig = PlannerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    profile: ProfileConfig = ProfileConfig()
    watch: WatchConfig = WatchConfig()
    compile_cache: Place | None = None

    @property
    def max_len(self) -> int:
        """The longest document that is trained whole."""
        return self.data.max_len or max(bucket.max_len for bucket in self.buckets)

    @property
    def step_data(self) -> DataConfig:
        """`data` as the step sees it: a batch counts documents, of which a pair has two and a prompt a group."""
        documents = self.data.batch_documents
        each = self.objective.documents_per_record
        return self.data.model_copy(update={"batch_documents": documents and documents * each})

    def for_context(self, context: int) -> Self:
        """Return this config with the model's context as the default of `data.max_len`, under `buckets: auto`."""
        if self.buckets or self.data.max_len:
            return self
        return self.model_copy(update={"data": self.data.model_copy(update={"max_len": max(context, 2)})})

    def with_buckets(self, buckets: tuple[BucketConfig, ...]) -> Self:
        """Return this config with other buckets and the same data, whose `max_len` may have followed the old ones."""
        if buckets == self.buckets:
            return self
        data = self.data.model_copy(update={"max_len": self.max_len})
        return self.model_copy(update={"data": data, "buckets": buckets})

    @model_validator(mode="before")
    @classmethod
    def _an_earlier_run_has_a_model(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and (earlier := values.get("continue_from")):
            earlier = str(earlier) if isinstance(earlier, os.PathLike | Address) else earlier
            return {**values, "continue_from": earlier, "model": values.get("model") or {}}
        return values

    @field_validator("buckets", mode="before")
    @classmethod
    def _auto_is_no_buckets(cls, buckets: Any) -> Any:
        if buckets == "auto":
            return ()
        if isinstance(buckets, str) or buckets == []:
            raise ValueError(f"should be auto or a list of at least one bucket, got {buckets!r}")
        return buckets

    @field_validator("model")
    @classmethod
    def _a_plain_address(cls, model: dict[str, Any]) -> dict[str, Any]:
        for key, value in model.items():
            try:
                check_address(str(value))
            except InputError as error:
                raise BadKey(key, str(error)) from None
        return model

    @field_serializer("buckets", mode="wrap")
    def _no_buckets_is_auto(self, buckets: Any, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(buckets) or "auto"

    @model_validator(mode="after")
    def _one_duration(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give exactly one of steps and epochs (steps=null clears one)")
        return self

    @model_validator(mode="after")
    def _prompts_are_counted(self) -> Self:
        if isinstance(self.objective, GrpoConfig) and self.data.batch_tokens:
            problem = "cannot go with grpo, whose tokens are not known ahead; batch_documents counts the prompts"
            raise BadKey("data.batch_tokens", problem)
        return self

    @model_validator(mode="after")
    def _the_best_needs_a_measure(self) -> Self:
        if self.checkpoint.keep_best and not self.eval.files:
            raise BadKey("checkpoint.keep_best", "goes by the held-out loss, so it needs eval.files")
        return self

    @model_validator(mode="after")
    def _edge_rounds_reduce_in_fp32(self) -> Self:
        for index, bucket in enumerate(self.buckets):
            if bucket.overlap_home and self.reduce_between_hosts != "fp32":
                problem = f"reduces in fp32, so it cannot go with reduce_between_hosts: {self.reduce_between_hosts}"
                raise BadKey(f"buckets.{index}.overlap_home", problem)
        return self

    @model_validator(mode="after")
    def _every_length_has_one_bucket(self) -> Self:
        bounds = [bucket.max_len for bucket in self.buckets]
        for index, bound in enumerate(bounds):
            first = bounds.index(bound)
            if first != index:
                raise BadKey(f"buckets.{index}.max_len", f"buckets.{first} already has max_len {bound}")
        if bounds and self.max_len > max(bounds):
            raise BadKey("data.max_len", f"{self.max_len} is past the longest bucket's, {max(bounds)}")
        return self
