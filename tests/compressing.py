"""Rounding, pruning and QLoRA's forms as their definitions have them, in NumPy, for the tests to compare with."""

import jax.numpy as jnp
import numpy as np
from scipy.stats import norm


def is_matrix(name):
    return name.startswith("layers.") and name.endswith("_proj.weight")


def rounded(matrix, bits, group):
    groups = matrix.reshape(*matrix.shape[:-1], -1, group)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    scales = (largest * np.float32(1 / (2 ** (bits - 1) - 0.5))).astype(jnp.bfloat16).astype(np.float64)
    codes = np.clip(np.rint(groups / np.where(scales, scales, 1)), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return (codes * scales).reshape(matrix.shape).astype(np.float32)


def without_smallest(matrix, count, among):
    """Of every `among` elements in a row, the `count` smallest are zero."""
    runs = matrix.reshape(-1, among).copy()
    np.put_along_axis(runs, np.argsort(np.abs(runs), axis=1, kind="stable")[:, :count], 0, axis=1)
    return runs.reshape(matrix.shape)


def compressed(matrix, bits=None, group="row", sparsity=None):
    size = matrix.shape[-2] * matrix.shape[-1]
    if sparsity == "2:4":
        matrix = without_smallest(matrix, 2, 4)
    elif sparsity:
        matrix = without_smallest(matrix, round(sparsity * size), size)
    return rounded(matrix, bits, matrix.shape[-1] if group == "row" else group) if bits else matrix


def quantized(matrix, kind):
    """NF4's levels are quantiles of the normal distribution, 8 above zero and 7 below."""
    matrix = matrix.astype(np.float64)
    if kind == "int8":
        steps = np.abs(matrix).max(axis=-1, keepdims=True) / 127
        return (np.rint(matrix / steps) * steps).astype(np.float32)
    above, below = (norm.ppf(np.linspace(0.9677083, 0.5, count + 1)[:-1]) for count in (8, 7))
    levels = np.concatenate([above, [0], -below]) / above[0]
    blocks = []
    for block in np.split(matrix, range(64, matrix.shape[-1], 64), axis=-1):
        largest = np.abs(block).max(axis=-1, keepdims=True)
        blocks.append(levels[np.abs((block / largest)[..., None] - levels).argmin(axis=-1)] * largest)
    return np.concatenate(blocks, axis=-1).astype(np.float32)
