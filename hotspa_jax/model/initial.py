"""A new model's random weights, drawn where they will lie. A seed gives the same values in every layout."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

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
        def one_layer(number: jax.Array) -> Weights:
            weights = random_weights(config, seed, number[None])
            layer = {name: weights[name][0] for name in arrays if name.startswith("layers.")}
            # Each device draws the whole layer. Where tiles cut a quantized matrix's blocks, XLA would otherwise add
            # all-to-alls to this loop, and over Gloo those hang.
            return jax.lax.with_sharding_constraint(layer, jax.NamedSharding(stack.sharding.mesh, jax.P()))

        weights = random_weights(config, seed, layers)
        if config.quantize:  # a whole stack might not fit before it is quantized
            weights |= jax.lax.map(one_layer, jnp.arange(layers.start, layers.stop))
        return {name: array.pad(weights[name].astype(array.dtype)) for name, array in arrays.items()}

    return jax.jit(draw, out_shardings={name: array.sharding for name, array in arrays.items()})(seed)
