"""Context parallelism: a row's tokens are split over devices, which meet only in attention.

There are two ways to meet, and a degree may be part one and part the other. Devices trade their tokens
for a share of the heads, which balances any row but cannot pass the count of key-value heads. Or they
gather all keys and values, each with queries dealt in zigzag so that the causal mask costs all the same.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.strategy import Dimensions

STRIPE = 128  # the kernels' block: narrower stripes would be skipped less


class Split(NamedTuple):
    trading_axes: int  # how many of the degree's first factors trade; the others gather
    traffic: float  # heads received by a device for each token of the row, over a layer's forward and backward pass
    traded: float  # the share of them that comes by trading


def split_context(model: Dimensions, tp: int, factors: Sequence[int]) -> Split:
    """The way to meet with the least traffic, for a degree with these prime factors."""
    heads, kv_heads = model.num_attention_heads // tp, max(model.kv_heads // tp, 1)  # a tensor shard's
    splits = []
    for axes in range(len(factors) + 1):
        trading, gathering = math.prod(factors[:axes]), math.prod(factors[axes:])
        if kv_heads % trading == 0:
            trades = 2 * 2 * (heads + kv_heads) * (trading - 1) / trading / (trading * gathering)
            gathers = 3 * 2 * kv_heads / trading * (gathering - 1) / gathering  # the backward pass gathers again
            splits.append(Split(axes, trades + gathers, trades and trades / (trades + gathers)))
    return min(splits, key=lambda split: split.traffic)


@dataclasses.dataclass(frozen=True)
class Context:
    trading: Group = dataclasses.field(default_factory=Group)
    gathering: Group = dataclasses.field(default_factory=Group)

    def queries(self, x: Array) -> Array:
        """[tokens] -> [tokens/gathering]: the tokens for which this device computes attention."""
        size, rank = self.gathering.size, self.gathering.rank
        if size == 1:
            return x
        stripes = x.reshape(self._laps(len(x)), 2 * size, -1)
        return jnp.stack([stripes[:, rank], stripes[:, 2 * size - 1 - rank]], axis=1).reshape(-1)

    def own(self, x: Array) -> Array:
        """[tokens] -> [tokens/cp]: the tokens for which this device computes all else."""
        return lax.dynamic_index_in_dim(self.queries(x).reshape(self.trading.size, -1), self.trading.rank, 0, False)

    def to_heads(self, *parts: Array) -> list[Array]:
        """Each [tokens/cp, heads, head_dim] -> [tokens/gathering, heads/trading, head_dim], in one message."""
        if self.trading.size == 1:
            return list(parts)
        shares = [x.reshape(len(x), self.trading.size, -1, x.shape[2]) for x in parts]
        traded = self.trading.trade(jnp.concatenate(shares, axis=2), split=1, join=0)[:, 0]
        return jnp.split(traded, [sum(x.shape[2] for x in shares[:n]) for n in range(1, len(parts))], axis=1)

    def to_tokens(self, x: Array) -> Array:
        """[tokens/gathering, heads/trading, head_dim] -> [tokens/cp, heads, head_dim]"""
        return self.trading.trade(x, split=0, join=1)

    def whole(self, x: Array) -> Array:
        """[tokens/gathering, ...] -> [tokens, ...], in the row's order."""
        size = self.gathering.size
        if size == 1:
            return x
        stripes = self.gathering.gather(x).reshape(size, self._laps(size * len(x)), 2, -1, *x.shape[1:])
        there_and_back = jnp.concatenate([stripes[:, :, 0], stripes[::-1, :, 1]])
        return there_and_back.swapaxes(0, 1).reshape(-1, *x.shape[1:])

    def _laps(self, tokens: int) -> int:
        """One lap balances one long document. Many short laps balance any packing of the row."""
        laps, rest = divmod(tokens, 2 * self.gathering.size * STRIPE)
        return 1 if rest else laps
