"""One device's work on one row: its stage's layers, and the embedding or the loss at a pipeline's ends."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.meshes.layouts import split_bounds
from hotspa_jax.meshes.placement import Placement, axis_names
from hotspa_jax.model.decoder import EMBEDDING, Architecture, Weights, assemble
from hotspa_jax.model.parallel import Row, Shards
from hotspa_jax.model.vocabulary import Vocabulary
from hotspa_jax.step.residuals import SplitLayer


class State(NamedTuple):
    x: Array  # [tokens/tp, hidden]: the activation after a forward pass, its gradient after a backward one
    saved: list[Array]  # each [rows in flight, layers/pp, ...]
    gradient: Weights  # fp32, unreduced
    loss: Array  # a sum over targets; all devices' add up to the total


def when(condition: Array | bool, change: Callable[[State], State], state: State) -> State:
    """`change(state)` where the condition holds.

    A loop of one turn or none updates the accumulators in place, where `lax.cond` would copy them.
    """
    if isinstance(condition, bool):
        return change(state) if condition else state
    return lax.while_loop(lambda carry: carry[0], lambda carry: (False, change(carry[1])), (condition, state))[1]


class Stage:
    """Traced inside a `shard_map`. rows: [capacity, 3, tokens] of token ids, targets and positions."""

    def __init__(
        self,
        model: Architecture,
        placement: Placement,
        remat: str,
        kernel: str,
        weights: Weights,
        rows: Array,
    ) -> None:
        self.model, self.kernel, self.weights, self.rows = model, kernel, weights, rows
        self.shards = Shards(axis_names(placement.tp))
        self.vocabulary = Vocabulary(model.vocab_size, self.shards)
        self.stages = placement.size(placement.pp)
        self.index: Array | int = lax.axis_index(axis_names(placement.pp)) if placement.pp else 0
        self.is_first, self.is_last = self.index == 0, self.index == self.stages - 1
        self.layers: Array | int = model.num_hidden_layers // self.stages
        if model.num_hidden_layers % self.stages:
            self.layers = jnp.diff(split_bounds(model.num_hidden_layers, self.stages))[self.index]

        self._x = jnp.zeros((rows.shape[2] // self.shards.count, model.hidden_size), weights[EMBEDDING].dtype)
        self.layer = SplitLayer(
            lambda weights, x, row: assemble(model, weights, "layers")(x, row),
            remat,
            *(self._layer_weights(0), self._x, self._row(0)),
        )

    def start(self, gradient: Weights, loss: Array) -> State:
        """Under 1F1B no stage has more rows in flight than there are stages, however many rows run."""
        slots = self.stages, -(-self.model.num_hidden_layers // self.stages)
        return State(self._x, [jnp.zeros(slots + s.shape, s.dtype) for s in self.layer.saved_like], gradient, loss)

    def forward(self, number: Array, state: State) -> State:
        """Run row `number` forward. The last stage goes on through the loss, and ends with its gradient."""
        (tokens, targets, _), row = self.rows[number], self._row(number)

        def embed(state: State) -> State:
            return state._replace(x=self.vocabulary.embed(self.weights[EMBEDDING], tokens))

        def layer(index: Array, state: State) -> State:
            x, new = self.layer.forward(self._layer_weights(index), state.x, row)
            saved = [
                _put(ring, value, number % self.stages, index) for ring, value in zip(state.saved, new, strict=True)
            ]
            return state._replace(x=x, saved=saved)

        state = lax.fori_loop(0, self.layers, layer, when(self.is_first, embed, state))
        return when(self.is_last, lambda state: self._loss(targets, state), state)

    def backward(self, number: Array, state: State) -> State:
        """Run row `number` backward, adding each layer's gradient as it comes, so that no second one exists."""
        tokens, row = self.rows[number, 0], self._row(number)

        def layer(done: Array, state: State) -> State:
            index = self.layers - 1 - done
            saved = [ring[number % self.stages, index] for ring in state.saved]
            new, dx = self.layer.backward(self._layer_weights(index), saved, row, state.x)
            sums = {name: _put(state.gradient[name], state.gradient[name][index] + new[name], index) for name in new}
            return state._replace(x=dx, gradient=state.gradient | sums)

        def embed(state: State) -> State:
            table = self.vocabulary.embed_backward(state.gradient[EMBEDDING], tokens, state.x)
            return state._replace(gradient=state.gradient | {EMBEDDING: table})

        return when(self.is_first, embed, lax.fori_loop(0, self.layers, layer, state))

    def _loss(self, targets: Array, state: State) -> State:
        head, norm = (
            self.model.head,
            {name: w for name, w in self.weights.items() if name.startswith("norm.")},
        )
        x, pullback = jax.vjp(lambda weights, x: assemble(self.model, weights, "norm")(x), norm, state.x)
        loss, dx, table = self.vocabulary.loss_and_backward(self.weights[head], state.gradient[head], x, targets)
        new, dx = pullback(dx)
        gradient = state.gradient | {name: state.gradient[name] + new[name] for name in new} | {head: table}
        return State(dx, state.saved, gradient, state.loss + jnp.where(self.shards.rank == 0, loss, 0))

    def _row(self, number: Array | int) -> Row:
        return self.model.row(self.rows[number, 2], self.shards, self.kernel)

    def _layer_weights(self, index: Array | int) -> Weights:
        return {name: weight[index] for name, weight in self.weights.items() if name.startswith("layers.")}


def _put(stack: Array, value: Array, *index: Array) -> Array:
    return lax.dynamic_update_slice(stack, value[(None,) * len(index)], (*index, *[0] * value.ndim))
