"""A layer's forward and backward pass as two functions, with only activations carried between them."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax import Array

from hotspa_jax.model.decoder import Weights
from hotspa_jax.model.parallel import Row

# What each recompute policy keeps beside the layer's input. Norms, activation functions and the gather
# of a row's tokens are always redone: they are cheap, and their results are large.
KEPT = {"none": ("attention", "mlp"), "selective": ("attention",), "full": ()}


class SplitLayer:
    """`jax.vjp` saves the weights and the row among its residuals. A pipeline would then hold a copy of
    them for every layer of every row in flight, so they are taken out here and put back in `backward`."""

    def __init__(
        self, layer: Callable[[Weights, Array, Row], Array], remat: str, trained: Collection[str], *like: Any
    ) -> None:
        """`like` is an example of `layer`'s arguments; only their shapes matter."""
        self._trained = trained
        policy = jax.checkpoint_policies.save_only_these_names(*KEPT[remat])
        self._layer = jax.checkpoint(layer, policy=policy, prevent_cse=False)
        self.forward = jax.jit(self._forward, inline=True)  # traced once, so the residuals keep their order
        self.saved_like: list[jax.ShapeDtypeStruct] = self.forward.eval_shape(*like)[1]

    def _forward(self, weights: Weights, x: Array, row: Row) -> tuple[Array, list[Array]]:
        trained = {name: weight for name, weight in weights.items() if name in self._trained}
        y, pullback = jax.vjp(lambda trained, x: self._layer(weights | trained, x, row), trained, x)
        residuals, self._structure = jax.tree.flatten(pullback)
        known = jax.tree.leaves((weights, row))
        saved = list({id(r): r for r in residuals if not any(r is k for k in known)}.values())
        place = {id(value): index for index, value in enumerate(known + saved)}
        self._places = [place[id(residual)] for residual in residuals]
        return y, saved

    def backward(self, weights: Weights, saved: list[Array], row: Row, dy: Array) -> tuple[Weights, Array]:
        """The gradients of the trained weights and of x."""
        values = jax.tree.leaves((weights, row)) + saved
        return jax.tree.unflatten(self._structure, [values[place] for place in self._places])(dy)
