"""Strategies and buckets: a config's buckets, checked against the devices and the model."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from hotspa_jax.config import BucketConfig
from hotspa_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Strategy:
    dp: int = 1
    tp: int = 1
    pp: int = 1
    remat: str = "none"

    def __str__(self) -> str:
        return f"dp {self.dp}, tp {self.tp}, pp {self.pp}"


@dataclasses.dataclass(frozen=True)
class Bucket:
    max_len: int
    row_tokens: int
    strategy: Strategy


class Dimensions(Protocol):
    """What limits a model's strategies."""

    @property
    def num_hidden_layers(self) -> int: ...
    @property
    def num_attention_heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...


def resolve_buckets(buckets: Sequence[BucketConfig], devices: int, model: Dimensions) -> tuple[Bucket, ...]:
    """The buckets with every default filled in, shortest first."""
    resolved = []
    for index, bucket in enumerate(buckets):
        if problem := _find_problem(bucket, devices, model):
            raise InputError(f"buckets.{index} (max_len {bucket.max_len}): {problem}")
        strategy = Strategy(devices // (bucket.tp * bucket.pp), bucket.tp, bucket.pp, bucket.remat)
        # Sequence parallelism gives each tensor shard an equal part of a row.
        row_tokens = -(-(bucket.row_tokens or bucket.max_len) // bucket.tp) * bucket.tp
        resolved.append(Bucket(bucket.max_len, row_tokens, strategy))
    return tuple(sorted(resolved, key=lambda bucket: bucket.max_len))


def _find_problem(bucket: BucketConfig, devices: int, model: Dimensions) -> str | None:
    dp, tp, pp = bucket.dp, bucket.tp, bucket.pp
    heads, kv_heads = model.num_attention_heads, model.kv_heads
    found = "1 device (cpu_devices sets a count of CPU devices)" if devices == 1 else f"{devices} devices"
    if dp is not None and dp * tp * pp != devices:
        return f"dp {dp} x tp {tp} x pp {pp} is {dp * tp * pp}, but the job has {found}"
    if devices % (tp * pp):
        return f"tp {tp} x pp {pp} is {tp * pp}, which does not divide the job's {found}"
    if pp > model.num_hidden_layers:
        return f"pp {pp} is more stages than the model's {model.num_hidden_layers} layers"
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if tp not in fitting:
        usable = ", ".join(str(n) for n in fitting if devices % n == 0)
        return (
            f"tp {tp} does not fit {heads} attention heads with {kv_heads} key-value heads; "
            f"on {devices} devices tp can be {usable}"
        )
    return None
