"""The step's one update, in the home layout: average, clip, and apply the optimizer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hotspa_jax.model.decoder import Weights
from hotspa_jax.reshard.buffers import abstract_buffers


class TrainState(NamedTuple):
    """Global fp32 arrays with their true shapes. Nothing here knows of strategies."""

    weights: dict[str, Any]  # arrays, or their descriptions or shardings
    optimizer: Any


class Outcome(NamedTuple):
    loss: Array
    grad_norm: Array
    applied: Array


class Update:
    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        clip_norm: float | None,
        home: Mapping[str, jax.ShapeDtypeStruct],
        mesh: Mesh,
    ) -> None:
        self._optimizer, self._clip_norm, self._mesh = optax.with_extra_args_support(optimizer), clip_norm, mesh
        self._replicated = NamedSharding(mesh, P())

        def place(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            """State that is kept for each element of a weight lies where the weight does."""
            mirrored = (home.get(getattr(key, "key", "")) for key in path)
            sharding = next((w.sharding for w in mirrored if w and w.shape == leaf.shape), self._replicated)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        self.like = TrainState(dict(home), jax.tree.map_with_path(place, jax.eval_shape(optimizer.init, dict(home))))
        self.shardings: TrainState = jax.tree.map(lambda leaf: leaf.sharding, self.like)

    def start(self, weights: Weights) -> TrainState:
        return TrainState(weights, jax.jit(self._optimizer.init, out_shardings=self.shardings.optimizer)(weights))

    def compile(self) -> None:
        run = jax.jit(self._run, donate_argnums=0, out_shardings=(self.shardings, self._replicated))
        targets = jax.ShapeDtypeStruct((), np.float32, sharding=self._replicated)
        loss = abstract_buffers((1,), np.float32, self._mesh)
        self.program = run.lower(self.like, self.like.weights, loss, targets).compile()

    def __call__(self, state: TrainState, gradient: Weights, loss: Array, targets: int) -> tuple[TrainState, Outcome]:
        """`gradient` and `loss` are sums over the batch's `targets`. `state` is donated."""
        return self.program(state, gradient, loss, np.float32(targets))

    def _run(self, state: TrainState, gradient: Weights, loss: Array, targets: Array) -> tuple[TrainState, Outcome]:
        mean = 1 / jnp.maximum(targets, 1)
        loss = loss.sum() * mean
        gradient = optax.tree.scale(mean, gradient)
        norm = optax.tree.norm(gradient)
        if self._clip_norm is not None:
            gradient = optax.tree.scale(self._clip_norm / jnp.maximum(norm, self._clip_norm), gradient)
        changes, optimizer = self._optimizer.update(gradient, state.optimizer, state.weights, value=loss)
        updated = TrainState(optax.apply_updates(state.weights, changes), optimizer)
        applied = (targets > 0) & jnp.isfinite(norm)
        state = jax.tree.map(lambda new, old: jnp.where(applied, new, old).astype(old.dtype), updated, state)
        return state, Outcome(loss, norm, applied)
