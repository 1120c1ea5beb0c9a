"""A weight as the model computes with it: widened, with its adapter added, or pruned and rounded. It is on the host."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.meshes.groups import Group
from hotspa_jax.model.compression import by_groups, prune_smallest, pruned_count
from hotspa_jax.model.decoder import Architecture, layer_matrices, weight_specs
from hotspa_jax.model.lora import FACTORS
from hotspa_jax.model.quantized import CODES, SCALES, Quantized, on_host


def held_as(model: Architecture, name: str) -> list[str]:
    """The model's own weights that make up this one of `model.as_merged`."""
    others = [name.removesuffix("weight") + end for end in (CODES, SCALES, *FACTORS)]
    return [own for own in (name, *others) if own in weight_specs(model)]


def merged_weight(model: Architecture, name: str, held: Mapping[str, np.ndarray], share: float) -> np.ndarray:
    """In fp32, from the weights that `held_as` names, or one layer's. `share` is what `compress` prunes by now."""
    module = name.removesuffix("weight")
    if name in held:
        weight = np.asarray(held[name], np.float32)
    else:
        weight = on_host(_widened, layer_matrices(model)[name].quantized, held[module + CODES], held[module + SCALES])
    if model.lora and module + FACTORS[0] in held:
        a, b = (np.asarray(held[module + factor], np.float32) for factor in FACTORS)
        return weight + model.lora.scale * b @ a
    if model.compress and name in layer_matrices(model):
        return on_host(_compressed, model.compress, weight, pruned_count(share, weight.shape))
    return weight


@functools.partial(jax.jit, static_argnums=0)
def _widened(form: Quantized, codes: Array, scales: Array) -> Array:
    return form.decode(codes, scales, Group())


@functools.partial(jax.jit, static_argnums=0)
def _compressed(settings: CompressConfig, matrix: Array, count: Array) -> Array:
    if isinstance(settings.sparsity, float):
        matrix = prune_smallest(matrix, count)
    return by_groups(matrix, settings, matrix.shape[-1])
