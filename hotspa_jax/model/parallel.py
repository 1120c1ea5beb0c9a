"""The layers that know about tensor parallelism, so that a model file need not.

Between them a row's tokens are split over the tensor shards (Megatron's sequence parallelism). Inside
attention and the MLP every shard has all the tokens, and its share of the heads or hidden units.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from hotspa_jax.model.rope import rotate
from hotspa_jax.pallas.kernels import attend


@dataclasses.dataclass(frozen=True)
class Shards:
    """The tensor shards of one stage, as mesh axes. With none, this is a single device."""

    axes: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    @property
    def rank(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def gather(self, x: Array) -> Array:
        """[tokens/tp, ...] -> [tokens, ...]"""
        return lax.all_gather(x, self.axes, tiled=True) if self.axes else x

    def scatter_sum(self, x: Array) -> Array:
        """[tokens, ...], a partial sum -> [tokens/tp, ...]"""
        return lax.psum_scatter(x, self.axes, tiled=True) if self.axes else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Row:
    """What a layer needs to know of the packed row that it runs on."""

    positions: Array  # [tokens], from 0 in each document
    rotation: Array
    shards: Shards = dataclasses.field(metadata={"static": True})
    kernel: str = dataclasses.field(metadata={"static": True})

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        """Causal attention inside each document. q, k, v and the result: [tokens, heads/tp, head_dim]"""
        q, k, v = (keep(x, "attention") for x in (rotate(q, self.rotation), rotate(k, self.rotation), v))
        index = jnp.arange(len(self.positions), dtype=jnp.int32)
        return attend(q, k, v, index - self.positions, index, self.kernel)


def keep(x: Array, block: str) -> Array:
    """Mark `x` as worth keeping for the backward pass, unless the strategy recomputes this block."""
    return checkpoint_name(x, block)


class Linear(nnx.Module):
    """Maps the axis `source` to the axis `target`, each given as a logical name and a size.

    From "embed":  x: [tokens, hidden] -> [tokens, target/tp]
    To "embed":    x: [tokens, source/tp] -> [tokens/tp, hidden]
    """

    def __init__(
        self, source: tuple[str, int], target: tuple[str, int], std: float, rngs: nnx.Rngs, bias: bool = False
    ) -> None:
        axes, shape = zip(target, source, strict=True)  # [out, in], as Hugging Face stores it
        self.weight = nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=axes)
        self.bias = nnx.Param(jnp.zeros(shape[0]), axes=axes[:1]) if bias else None

    def __call__(self, x: Array, row: Row) -> Array:
        y = jnp.einsum("ti,oi->to", x, self.weight[...])
        if self.weight.axes[0] == "embed":
            y = row.shards.scatter_sum(y)
        return y if self.bias is None else y + self.bias[...]
