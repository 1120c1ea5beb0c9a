"""Muon (Jordan et al., 2024) in the home layout: the layers' matrices follow their orthogonalized momentum.

Orthogonalizing needs a whole matrix, and at home each device has a tile of many: one for each layer and expert. So the
devices trade tiles until each has some whole matrices, and trade back. Zeros of padding change no other element.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from hotspa_jax.meshes.home import HomeArray
from hotspa_jax.meshes.layouts import WeightSpec

RMS = 0.2  # of an update, about that of AdamW's, so that both take one learning rate (Liu et al., 2025)


class MuonState(NamedTuple):
    count: Array  # type: ignore[assignment]  # Optax's name, which hides the tuple's method
    momentum: dict[str, Array]  # of the matrices
    others: Any


def is_layers_matrix(weight: WeightSpec) -> bool:
    return not weight.ends and sum(axis not in ("layers", "experts") for axis in weight.axes) == 2


def scale_by_muon(
    beta: float, matrices: Mapping[str, HomeArray], others: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Optax's Muon, with Nesterov momentum, for `matrices`, and `others` for the rest of the weights."""

    def split(tree: Any) -> tuple[dict[str, Array], dict[str, Array]]:
        return {name: tree[name] for name in matrices}, {name: x for name, x in tree.items() if name not in matrices}

    def init(weights: Any) -> MuonState:
        own, rest = split(weights)
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(own), others.init(rest))

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, MuonState]:
        own, rest = split(gradient)
        changes: Any
        changes, of_others = others.update(rest, state.others)
        count = optax.safe_increment(state.count)
        momentum = optax.tree.update_moment(own, state.momentum, beta, 1)
        past = optax.tree.bias_correction(momentum, beta, optax.safe_increment(count))
        now = optax.tree.bias_correction(own, beta, count)
        for name, home in matrices.items():
            direction = _orthogonalize(beta * past[name] + (1 - beta) * now[name], home)
            changes[name] = RMS * math.sqrt(max(home.shape[-2:])) * direction
        return changes, MuonState(count, momentum, of_others)

    return optax.GradientTransformation(init, update)


def _orthogonalize(stack: Array, home: HomeArray) -> Array:
    """[..., outputs, inputs], each matrix by itself."""
    mesh = home.sharding.mesh
    spec = home.sharding.spec
    splits = [(dim, axes) for dim, axes in zip((1, 2), spec[-2:], strict=True) if axes]

    def on_device(tile: Array) -> Array:
        x = tile.reshape(-1, *tile.shape[-2:])
        count = len(x)
        sharers = math.prod(lax.axis_size(axes) for _, axes in splits)
        x = jnp.pad(x, ((0, -count % sharers), (0, 0), (0, 0)))
        for dim, axes in splits:
            x = lax.all_to_all(x, axes, split_axis=0, concat_axis=dim, tiled=True)
        x = lax.map(_newton_schulz, x)  # [count / sharers, outputs, inputs]
        for dim, axes in reversed(splits):
            x = lax.all_to_all(x, axes, split_axis=dim, concat_axis=0, tiled=True)
        return x[:count].reshape(tile.shape)

    return jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(stack)


def _newton_schulz(matrix: Array) -> Array:
    """Optax offers the iteration only inside its Muon, which without momentum is nothing else."""
    numbers = optax.contrib.MuonDimensionNumbers()
    plain = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=numbers)
    return jnp.asarray(plain.update(matrix, plain.init(matrix))[0])
