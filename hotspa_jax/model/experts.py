"""A mixture of experts, in place of a layer's MLP: a router picks a few small MLPs for each token, and weighs them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from hotspa_jax.meshes.strategy import ExpertSizes
from hotspa_jax.model.expert_parallel import through_experts
from hotspa_jax.model.parallel import Auxiliary, Matrix, Parallel, Row, save_for_backward
from hotspa_jax.pallas.grouped import grouped_outer_product, grouped_product


class MixtureOfExperts(nnx.Module):
    """With `normalized`, a token's weights for its experts add up to 1."""

    def __init__(self, hidden: int, sizes: ExpertSizes, normalized: bool, std: float, rngs: nnx.Rngs) -> None:
        self.number = sizes.number
        self.per_token = sizes.per_token
        self.normalized = normalized
        self.gate = Router(hidden, sizes.number, std, rngs)
        self.experts = Experts(hidden, sizes, std, rngs)

    def __call__(self, x: Array, row: Row) -> tuple[Array, Auxiliary]:
        """x: [tokens/tp, hidden]"""
        probabilities = self.gate(x)
        chosen = save_for_backward(jax.lax.top_k(probabilities, self.per_token)[1], "routing")
        is_chosen = chosen[:, :, None] == jnp.arange(self.number)  # [tokens/tp, per_token, experts]
        gates = (probabilities[:, None] * is_chosen).sum(axis=2)
        if self.normalized:
            gates /= gates.sum(axis=1, keepdims=True)

        # Padding would all go to the same experts, so a token that is not counted goes to none.
        counted = jnp.ones(len(x), bool) if row.counting is None else row.counting.counted
        chosen = jnp.where(counted[:, None], chosen, self.number)
        y = through_experts(self.experts, x, chosen, gates, row.parallel)

        counts = (is_chosen & counted[:, None, None]).sum(axis=(0, 1))
        return y, Auxiliary(self._balance_loss(probabilities * counted[:, None], row), counts)

    def _balance_loss(self, probabilities: Array, row: Row) -> Array:
        """Switch Transformer's: each expert's probability, times how often it is chosen, times the count of experts.

        How often is taken from all of the batch before, so the loss is a sum over tokens, wherever they run. It is
        `per_token` for a token where the load is even, which it is taken to be at first.
        """
        counts = jnp.zeros(self.number) if row.counting is None else row.counting.last_counts
        shares = jnp.where(counts.any(), counts / jnp.maximum(counts.sum(), 1), 1 / self.number)
        return self.number * self.per_token * (probabilities * shares).sum()


class Router(nnx.Module):
    def __init__(self, hidden: int, experts: int, std: float, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(std * jax.random.normal(rngs.params(), (experts, hidden)), axes=("router", "embed"))

    def __call__(self, x: Array) -> Array:
        """[tokens, hidden] -> [tokens, experts]: probabilities, in fp32"""
        return jax.nn.softmax(jnp.einsum("th,eh->te", x, self.weight[...], preferred_element_type=jnp.float32))


class Experts(nnx.Module):
    """Gated MLPs. A device has its `ep` share of them, and its `tp` share of each one's hidden units."""

    def __init__(self, hidden: int, sizes: ExpertSizes, std: float, rngs: nnx.Rngs) -> None:
        linear = functools.partial(GroupedLinear, sizes.number, std=std, rngs=rngs)
        embed = ("embed", hidden)
        mlp = ("mlp", sizes.width)
        self.gate_proj = linear(embed, mlp)
        self.up_proj = linear(embed, mlp)
        self.down_proj = linear(mlp, embed)

    @property
    def own(self) -> int:
        """How many this device has."""
        return self.gate_proj.held.shape[0]

    def __call__(self, x: Array, gates: Array, sizes: Array, parallel: Parallel) -> Array:
        """x: [rows, hidden], sorted by expert -> their outputs times `gates`, as a partial sum over tensor shards

        A gate comes before the last product, so that the backward pass has no need of that product's result.
        """
        gate, up = (save_for_backward(linear(x, sizes, parallel), "mlp") for linear in (self.gate_proj, self.up_proj))
        active = (jax.nn.silu(gate) * up).astype(jnp.float32) * gates[:, None]
        return self.down_proj(active.astype(x.dtype), sizes, parallel)


class GroupedLinear(Matrix):
    """A matrix for each expert, from the axis `source` to the axis `target`."""

    def __init__(
        self, experts: int, source: tuple[str, int], target: tuple[str, int], std: float, rngs: nnx.Rngs
    ) -> None:
        shape = experts, target[1], source[1]
        self.weight = nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=("experts", target[0], source[0]))

    def __call__(self, x: Array, sizes: Array, parallel: Parallel) -> Array:
        x = self.inputs(x, parallel.tp, sizes)
        return _product(parallel.kernel, x, self.widened(x.dtype, parallel.tp), self.main_grad, sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(kernel: str, x: Array, weight: Array, main_grad: Array | None, sizes: Array) -> Array:
    """The weight's gradient goes to `main_grad` in fp32, if there is one, as a `Linear`'s does."""
    return grouped_product(x, weight, sizes, kernel)


def _product_forward(kernel: str, x: Array, weight: Array, main_grad: Array | None, sizes: Array) -> tuple[Array, Any]:
    return grouped_product(x, weight, sizes, kernel), (x, weight, sizes, None if main_grad is None else ())


def _product_backward(kernel: str, residuals: Any, dy: Array) -> tuple[Array, Array | None, Array | None, None]:
    x, weight, sizes, main_grad = residuals
    dx = grouped_product(dy, weight, sizes, kernel, transposed=True)
    gradient = grouped_outer_product(dy, x, sizes, kernel)
    return (dx, gradient.astype(weight.dtype), None, None) if main_grad is None else (dx, None, gradient, None)


_product.defvjp(_product_forward, _product_backward)
