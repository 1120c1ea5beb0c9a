"""A new model's random weights, drawn where they will lie. A seed gives the same values in every layout."""

from collections.abc import Mapping

import jax

from hotspa_jax.meshes.home import HomeArray, HomeTensor, Value
from hotspa_jax.model.decoder import Architecture, Weights, random_weights
from hotspa_jax.reshard.parts import from_parts


def draw_weights(config: Architecture, seed: int, home: Mapping[str, HomeTensor]) -> dict[str, Value]:
    """Draw the weights that `home` names."""
    stages = []
    for arrays in zip(*(tensor.arrays for tensor in home.values()), strict=True):
        own = {name: array for name, array in zip(home, arrays, strict=True) if array and array.is_local}
        stages.append(_draw(config, seed, own) if own else {})
    return {name: from_parts([drawn.get(name) for drawn in stages]) for name in home}


def _draw(config: Architecture, seed: int, arrays: Mapping[str, HomeArray]) -> Weights:
    stack = next(array for name, array in arrays.items() if name.startswith("layers."))
    layers = slice(stack.first_layer, stack.first_layer + stack.shape[0])

    def draw(seed: jax.Array) -> Weights:
        weights = random_weights(config, seed, layers)
        return {name: array.pad(weights[name].astype(array.dtype)) for name, array in arrays.items()}

    return jax.jit(draw, out_shardings={name: array.sharding for name, array in arrays.items()})(seed)
