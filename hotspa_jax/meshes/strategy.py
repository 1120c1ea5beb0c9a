"""Strategies and buckets: how devices share a bucket's work, as plain values."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hotspa_jax.config import DataConfig

DEGREES = ("dp", "fsdp", "cp", "tp", "pp")
TOKENS_PER_CALL = 2**20  # for each lane: 12 MiB to upload, whether it is filled or not

VirtualStages = tuple[tuple[int, ...], ...]  # [interleave][pp]: the count of layers in each, in the model's order


@dataclasses.dataclass(frozen=True)
class Strategy:
    """All devices run one program, unless there are `pipelines`. Then see `staged`."""

    dp: int
    tp: int
    pp: int
    cp: int
    fsdp: int
    remat: str
    virtual_stages: VirtualStages
    shares: tuple[float, ...]  # of the work, for each of the `dp_groups`
    min_cp: int  # the smallest group of its `cp` devices that runs rows of its own
    pipelines: tuple["Pipeline", ...] = ()  # whose stages each have a program of their own
    schedule: str = "1f1b"
    ep: int = 1  # of its dp x fsdp x cp devices, which share out the experts

    @property
    def dp_in_ep(self) -> int:
        """How many of the dp replicas share out the experts. `ep` takes cp devices first, and then fsdp."""
        return self.ep // math.gcd(self.ep, self.cp * self.fsdp)

    @property
    def expert_fsdp(self) -> int:
        """How many of the fsdp devices have the same experts, and so split them."""
        return self.fsdp // math.gcd(self.fsdp, self.ep // math.gcd(self.ep, self.cp))

    @property
    def dp_groups(self) -> int:
        """Sets of replicas that need not wait for each other."""
        return self.dp // self.dp_in_ep

    @property
    def stages(self) -> list["StageStrategy"]:
        """The stages of all `pipelines`."""
        return [stage for pipeline in self.pipelines for stage in pipeline]

    @property
    def lockstep(self) -> int:
        """How many rows make a round, which each of the dp groups runs together."""
        return math.gcd(*(stage.strategy.replicas for stage in self.stages)) or self.fsdp * self.dp_in_ep

    def widths(self, pipeline: "Pipeline") -> tuple[int, ...]:
        """How many rounds each stage of a pipeline runs at once."""
        return tuple(stage.strategy.replicas // self.lockstep for stage in pipeline)

    @property
    def row_unit(self) -> int:
        """The number that a row's length must be a multiple of."""
        return math.lcm(row_unit(self.tp, self.cp), *(stage.strategy.row_unit for stage in self.stages))

    @property
    def has_groups(self) -> bool:
        """Whether groups of unequal context degree run side by side."""
        return self.min_cp < self.cp

    @property
    def replicas(self) -> int:
        return self.dp_groups * self.lockstep

    @property
    def lanes(self) -> int:
        """The most rows that run side by side."""
        return self.replicas * self.cp // self.min_cp

    @property
    def devices(self) -> int:
        if self.pipelines:
            return len({device for stage in self.stages for device in stage.devices})
        return self.replicas * self.cp * self.tp * self.pp

    @property
    def interleave(self) -> int:
        """The virtual stages of each stage."""
        return len(self.virtual_stages)

    @property
    def layers_per_stage(self) -> list[int]:
        return [sum(stage) for stage in zip(*self.virtual_stages, strict=True)]

    @property
    def bars_edge_rounds(self) -> str | None:
        """The key that rules out `overlap_home`, if any does, and why."""
        if self.pp > 1 or self.pipelines:
            return "pp: a pipeline would have to fill and drain for each of its two rounds"
        if self.ep > 1:
            return "ep, under which devices hold different experts"
        if self.fsdp > 1:
            return "fsdp, which already gathers and reduces beside every row"
        if len(set(self.shares)) > 1:
            return "replica_shares: its rounds run in lockstep, at the speed of the slowest replica"
        return None

    def __str__(self) -> str:
        if self.pipelines:
            text = " beside ".join(map(_pipeline_text, self.pipelines))
            return text if self.schedule == "1f1b" else f"{text}, {self.schedule}"
        degrees = [f"{name} {getattr(self, name)}" for name in DEGREES if getattr(self, name) > 1]
        if self.ep > 1:
            degrees.append(f"ep {self.ep}")
        if self.has_groups:
            degrees.append(f"min_cp {self.min_cp}")
        return ", ".join(degrees) or "one device"


class OwnSplit(NamedTuple):
    """How a stage keeps a weight, where that is not as it computes with it. Only a `ds_parallel_config` asks for it."""

    parts: tuple[int, ...]  # of each dimension but the layers
    held: tuple[tuple[int, ...], ...]  # for each of the stage's devices, its part of each


OwnSplits = tuple[tuple[str, OwnSplit], ...]  # each after its tensor's name in such a file


@dataclasses.dataclass(frozen=True)
class StageStrategy:
    """A pipeline stage with a program of its own."""

    devices: tuple[int, ...]  # their numbers in the job: replica by replica, with tensor shards side by side
    first_layer: int
    strategy: Strategy  # as if its devices were the whole job, and its layers the whole model
    splits: OwnSplits = ()

    @property
    def layers(self) -> int:
        return sum(self.strategy.layers_per_stage)


Pipeline = tuple[StageStrategy, ...]


@dataclasses.dataclass(frozen=True)
class Bucket:
    max_len: int
    row_tokens: int
    strategy: Strategy
    overlap_home: bool = False  # whether it has a program for edge rounds


class ExpertSizes(NamedTuple):
    """Of one layer's mixture of experts."""

    number: int
    per_token: int
    width: int  # each one's hidden units


class Dimensions(Protocol):
    """What limits a model's strategies."""

    @property
    def num_hidden_layers(self) -> int: ...
    @property
    def num_attention_heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def tie_word_embeddings(self) -> bool: ...
    @property
    def expert_sizes(self) -> ExpertSizes | None: ...


def split_bounds(count: int | np.ndarray, parts: int) -> np.ndarray:
    """[parts + 1] bounds of nearly equal parts. A multiple of `parts` has these among its own, so they nest."""
    return -(-count * np.arange(parts + 1) // parts)


def split_stages(layers: np.ndarray, interleave: int) -> np.ndarray:
    """layers: [stages] -> [interleave, stages]: the layers of each virtual stage."""
    return np.diff(split_bounds(layers[:, None], interleave)).T


def tensor_degrees(model: Dimensions) -> list[int]:
    heads = model.num_attention_heads
    kv_heads = model.kv_heads
    return [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]


def row_unit(tp: int, cp: int) -> int:
    """The number that a row's length must be a multiple of: a part for each tensor shard, two for a context shard."""
    return tp * (2 * cp if cp > 1 else 1)


def virtual_stages_of(layers_per_stage: Sequence[int], interleave: int) -> VirtualStages:
    return tuple(map(tuple, split_stages(np.array(layers_per_stage), interleave).tolist()))


def even_stages(layers: int, pp: int, interleave: int) -> VirtualStages:
    return virtual_stages_of(np.diff(split_bounds(layers, pp)).tolist(), interleave)


def stage_strategy(layers: int, dp: int = 1, tp: int = 1, cp: int = 1, fsdp: int = 1, remat: str = "none") -> Strategy:
    return Strategy(dp, tp, 1, cp, fsdp, remat, ((layers,),), (1.0,) * dp, cp)


def with_ep(strategy: Strategy, ep: int) -> Strategy:
    """The same strategy with the experts over `ep` devices, and equal shares."""
    shared = dataclasses.replace(strategy, ep=ep)
    return dataclasses.replace(shared, shares=(1.0,) * shared.dp_groups)


def in_device_order(stages: Sequence[Strategy]) -> Pipeline:
    """A pipeline in which each stage takes the next devices and the next layers."""
    pipeline = []
    device = layer = 0
    for strategy in stages:
        pipeline.append(StageStrategy(tuple(range(device, device + strategy.devices)), layer, strategy))
        device += strategy.devices
        layer += pipeline[-1].layers
    return tuple(pipeline)


def staged(pipelines: Sequence[Pipeline], schedule: str = "1f1b", shares: Sequence[float] = ()) -> Strategy:
    """A strategy whose stages each have their own program and degrees.

    Its own fields say what dispatch sees: a dp group for each pipeline, and the depth and layers of the deepest.
    """
    deepest = max(pipelines, key=len)
    remats = dict.fromkeys(stage.strategy.remat for pipeline in pipelines for stage in pipeline)
    return Strategy(
        dp=len(pipelines),
        tp=1,
        pp=len(deepest),
        cp=1,
        fsdp=1,
        remat=", ".join(remats),
        virtual_stages=(tuple(stage.layers for stage in deepest),),
        shares=tuple(shares) or (1.0,) * len(pipelines),
        min_cp=1,
        pipelines=tuple(pipelines),
        schedule=schedule,
    )


def _pipeline_text(pipeline: Pipeline) -> str:
    runs = [(text, len(list(run))) for text, run in itertools.groupby(str(stage.strategy) for stage in pipeline)]
    return "stages " + " ".join(f"[{text}]" if count == 1 else f"{count} x [{text}]" for text, count in runs)


def rows_per_call(bucket: Bucket, data: DataConfig) -> int:
    """How many full rows a lane can take in one call of the bucket's program. Each call fills and drains a pipeline."""
    # Packing leaves at most one row half empty.
    most_rows = data.batch_documents or 2 * (data.batch_tokens or 0) // bucket.row_tokens + 1
    shares = bucket.strategy.shares
    lockstep = bucket.strategy.lockstep
    widest = max((max(bucket.strategy.widths(own)) for own in bucket.strategy.pipelines), default=1)
    worthwhile = widest * max(TOKENS_PER_CALL // bucket.row_tokens, 32 * (bucket.strategy.pp - 1), 1)
    return min(math.ceil(most_rows * max(shares) / sum(shares) / lockstep), worthwhile)
