"""The layers that know about tensor and context parallelism, so that a model file need not.

Between them a device's tokens are split over the tensor shards (Megatron's sequence parallelism). Inside
attention and the MLP every shard has all those tokens, and its share of the heads or hidden units.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from hotspa_jax._old_names import old_model_names
from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.layouts import ROLES
from hotspa_jax.model.compression import round_tokens
from hotspa_jax.model.context import ContextParallel
from hotspa_jax.model.quantized import Kind, Quantized
from hotspa_jax.model.rope import rotate
from hotspa_jax.pallas.kernels import attend

ONE_SHARD = Group()


@dataclasses.dataclass(frozen=True)
class Parallel:
    """How a row is shared out. The default is a single device."""

    kernel: str = "portable"
    tp: Group = dataclasses.field(default_factory=Group)
    cp: ContextParallel = dataclasses.field(default_factory=ContextParallel)
    ep: Group = dataclasses.field(default_factory=Group)


class Auxiliary(NamedTuple):
    """What a layer may return after its output. Each is a sum over this device's `counted` tokens."""

    loss: Array  # fp32. The step trains on its mean over the batch's counted tokens and the layers.
    counts: Array  # [counters]: the step adds them up over the batch, and the next step's rows have the sums


class Counting(NamedTuple):
    """What a training step tells a layer that returns an `Auxiliary`."""

    counted: Array  # [tokens/tp]: false for padding and for each document's last token, on which no loss depends
    last_counts: Array  # [counters]: this layer's, from the whole batch of the step before; at first zeros
    weight: Array  # of its loss in the gradient, which the step applies


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Row:
    """What a layer needs to know of the packed row that it runs on."""

    first: Array  # [queries]: the first and the last key that each of this device's queries sees
    last: Array
    rotation: Array
    parallel: Parallel = dataclasses.field(metadata={"static": True})
    layer: Array | int = dataclasses.field(default=0, kw_only=True)  # its number in the model
    counting: Counting | None = dataclasses.field(default=None, kw_only=True)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        """Causal attention inside each document. q, k, v and the result: [tokens/cp, heads/tp, head_dim]"""
        cp = self.parallel.cp
        by_heads = cp.to_heads(rotate(q, self.rotation), rotate(k, self.rotation), v)
        q, k, v = (save_for_backward(x, "attention") for x in by_heads)
        k, v = self._keys_and_values(cp.gather_row(k), cp.gather_row(v))
        out = attend(q, k, v, self.first, self.last, self.parallel.kernel)
        return save_for_backward(cp.to_tokens(out), "attention") if cp.ulysses.size > 1 else out

    def _keys_and_values(self, k: Array, v: Array) -> tuple[Array, Array]:
        """Return the keys and values that the queries may see. A subclass may add those of earlier tokens."""
        return k, v


def save_for_backward(x: Array, block: str) -> Array:
    """Keep `x` for the backward pass, unless the strategy recomputes its block, "attention" or "mlp"."""
    return checkpoint_name(x, block)


class Matrix(nnx.Module):
    """A module with a `weight`, [..., outputs, inputs], that it multiplies by."""

    weight: nnx.Param[Array]
    main_grad: Array | None = None  # in training, a stand-in whose cotangent is the weight's gradient, in fp32
    quantized: Quantized | None = None
    activation_bits: int | None = None
    weight_first: bool = False  # the faster form for a few tokens on a CPU
    observer: Callable[..., None] | None = None  # is shown the inputs, to calibrate on

    def quantize(self, kind: Kind) -> None:
        """Hold codes and scales in place of the weight."""
        *stacked, target, source = self.weight.axes
        self.quantized = Quantized(kind, (self.weight.shape[-2], self.weight.shape[-1]), (target, source))
        codes, scales = self.quantized.encode(self.weight[...])
        self.weight_codes = nnx.Param(codes, axes=self.weight.axes)
        self.weight_scales = nnx.Param(scales, axes=(*stacked, target, self.quantized.axis_of_blocks))
        del self.weight

    @property
    def held(self) -> nnx.Param[Array]:
        """The weight, or its codes."""
        return self.weight_codes if self.quantized else self.weight

    def widened(self, dtype: jnp.dtype, tp: Group) -> Array:
        """This tensor shard's weight. A quantized one is this wide only while a product needs it."""
        if not self.quantized:
            return self.weight[...]
        return self.quantized.decode(self.weight_codes[...], self.weight_scales[...], tp).astype(dtype)

    def inputs(self, x: Array, tp: Group, *grouping: Array) -> Array:
        """x, as it is multiplied."""
        if self.activation_bits:
            x = round_tokens(x, self.activation_bits, tp if self.held.axes[-1] in ROLES else ONE_SHARD)
        if self.observer:
            self.observer(x, *grouping)
        return x


class Linear(Matrix):
    """The weights of a map from the axis `source` to the axis `target`, each a logical name and a size."""

    def __init__(
        self, source: tuple[str, int], target: tuple[str, int], std: float, rngs: nnx.Rngs, bias: bool = False
    ) -> None:
        source_axis, inputs = source
        target_axis, outputs = target
        shape = (outputs, inputs)  # as Hugging Face stores it
        self.weight = nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=(target_axis, source_axis))
        self.bias = nnx.Param(jnp.zeros(outputs), axes=(target_axis,)) if bias else None
        self.lora_scale = 0.0

    def adapt(self, rank: int, scale: float, rngs: nnx.Rngs) -> None:
        """Add LoRA's factors. Each is split as its side of the weight is, and B starts at zero."""
        outputs, inputs = self.weight.shape
        target, source = self.weight.axes
        uniform = jax.random.uniform(rngs.params(), (rank, inputs), minval=-1)
        self.lora_A = nnx.Param(uniform * inputs**-0.5, axes=("rank", source))
        self.lora_B = nnx.Param(jnp.zeros((outputs, rank)), axes=(target, "rank"))
        self.lora_scale = scale

    def product(self, x: Array, tp: Group = ONE_SHARD) -> Array:
        """[tokens, source] -> [tokens, target], with the adapter and without the bias."""
        x = self.inputs(x, tp)
        weight = self.widened(x.dtype, tp)
        if self.main_grad is not None:
            y = _product_with_main_grad(x, weight, self.main_grad)
        else:
            y = _product_weight_first(x, weight) if self.weight_first else _product(x, weight)
        return self.add_adapter(y, x)

    def add_adapter(self, y: Array, x: Array) -> Array:
        """Add LoRA's term to `y`. A tensor shard's part of `x` or `y` gives its part of the sum, with no collective."""
        if not self.lora_scale:
            return y
        narrow = jnp.einsum("ti,ri->tr", x, self.lora_A[...]) * self.lora_scale
        return y + jnp.einsum("tr,or->to", narrow, self.lora_B[...])

    def add_bias(self, y: Array) -> Array:
        return y if self.bias is None else y + self.bias[...]


def column_parallel(x: Array, row: Row, *linears: Linear) -> list[Array]:
    """Megatron's ColumnParallelLinear, for several matrices that share one gather of the tokens.

    x: [tokens/tp, hidden] -> [tokens, target/tp] for each of `linears`
    """
    x = row.parallel.tp.all_gather(x)
    return [linear.add_bias(linear.product(x, row.parallel.tp)) for linear in linears]


def row_parallel(x: Array, row: Row, linear: Linear) -> Array:
    """Megatron's RowParallelLinear. x: [tokens, source/tp] -> [tokens/tp, hidden]"""
    tp = row.parallel.tp
    return linear.add_bias(tp.reduce_scatter(linear.product(x, tp)))


def _product(x: Array, weight: Array) -> Array:
    return jnp.einsum("ti,oi->to", x, weight)


def _product_weight_first(x: Array, weight: Array) -> Array:
    """XLA's CPU back end repacks a product's second operand at every call. The barrier keeps it from swapping them."""
    return jax.lax.optimization_barrier(jnp.einsum("oi,ti->ot", weight, x)).T


@jax.custom_vjp
def _product_with_main_grad(x: Array, weight: Array, main_grad: Array) -> Array:
    """Multiply by `weight`, and send its gradient to `main_grad` in fp32, as Megatron does.

    A weight's own cotangent must have its type, and would be rounded to 16 bits on its way to the fp32 sum.
    """
    return _product(x, weight)


def _product_forward(x: Array, weight: Array, main_grad: Array) -> tuple[Array, tuple[Array, Array]]:
    return _product(x, weight), (x, weight)


def _product_backward(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, None, Array]:
    x, weight = residuals
    dx = jnp.einsum("to,oi->ti", dy, weight).astype(x.dtype)
    return dx, None, jnp.einsum("to,ti->oi", dy, x, preferred_element_type=jnp.float32)


_product_with_main_grad.defvjp(_product_forward, _product_backward)


__getattr__ = old_model_names(__name__)
