"""Fully sharded weights: gathered just before their use, their gradients reduced just after it."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.layouts import WeightSpec
from hotspa_jax.model.decoder import Weights


class Sharded:
    """The `fsdp` group, which splits each weight's "embed" axis. With one member it does nothing."""

    def __init__(self, group: Group, specs: Mapping[str, WeightSpec], hidden: int) -> None:
        self.group, self._hidden = group, hidden
        # Counted from the end, so that it serves a stack of layers and one layer alike.
        self._dims = {n: w.axes.index("embed") - len(w.axes) for n, w in specs.items() if "embed" in w.axes}
        if group.size == 1:
            self._dims = {}

    def gather(self, weights: Weights) -> Weights:
        """[..., hidden/fsdp, ...] -> [..., hidden, ...]"""

        def gather(x: Array, dim: int) -> Array:
            return lax.slice_in_dim(self.group.gather(x, dim % x.ndim), 0, self._hidden, axis=dim)

        return {name: gather(x, self._dims[name]) if name in self._dims else x for name, x in weights.items()}

    def reduce(self, gradients: Weights) -> Weights:
        """[..., hidden, ...], from this member's row -> [..., hidden/fsdp, ...] in fp32, from all members' rows"""

        def reduce(x: Array, dim: int) -> Array:
            padding = [(0, 0)] * x.ndim
            padding[dim] = 0, -self._hidden % self.group.size
            return self.group.scatter_sum(jnp.pad(x.astype(jnp.float32), padding), dim % x.ndim)

        return {name: reduce(x, self._dims[name]) if name in self._dims else x for name, x in gradients.items()}

    def open(self, gradient: Array) -> Array:
        """An accumulator of a whole table, [vocab/tp, hidden], to hand to `close` once it has been added to."""
        return jnp.zeros((len(gradient), self._hidden), gradient.dtype) if self._dims else gradient

    def close(self, name: str, gradient: Array, whole: Array) -> Array:
        return gradient + self.reduce({name: whole})[name] if self._dims else whole
