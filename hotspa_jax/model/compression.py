"""Rounding and pruning, for training under `compress` and for exports. Matrices are fp32, [..., outputs, inputs].

Every choice rests on an exact comparison, so any device and any layout gives the same values.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.errors import InputError
from hotspa_jax.meshes.groups import Group

GROUPS = (128, 64, 32)  # the sizes that inference kernels take, in the order of preference
PATTERN = 4  # of 2:4 sparsity
LARGEST_KEY = 2**31 - 1


class Rounded(NamedTuple):
    """A matrix as integers. Each group of neighbouring inputs, in one row, has a scale."""

    codes: Array  # [..., outputs, inputs]: whole numbers, in fp32
    scales: Array  # [..., outputs, groups]

    @property
    def values(self) -> Array:
        return (in_groups(self.codes, self.scales.shape[-1]) * self.scales[..., None]).reshape(self.codes.shape)


def fitted(settings: CompressConfig, inputs: Mapping[str, int], group_key: str = "compress.group") -> CompressConfig:
    """The settings with their group chosen, for matrices of so many inputs. It refuses one that they do not fit."""
    dividing = [size for size in GROUPS if not any(count % size for count in inputs.values())]
    for name, count in inputs.items():
        if isinstance(settings.group, int) and count % settings.group:
            others = " or ".join([*map(str, dividing), "row"])
            raise InputError(
                f"{group_key}: {settings.group} does not divide the {count} inputs of {name}; use {others}"
            )
        if settings.sparsity == "2:4" and count % PATTERN:
            raise InputError(f"compress.sparsity: 2:4 needs a multiple of 4 inputs, but {name} has {count}")
    if settings.group or not settings.bits:
        return settings
    return settings.model_copy(update={"group": dividing[0] if dividing and settings.bits < 8 else "row"})


def group_size(settings: CompressConfig, inputs: int) -> int:
    return settings.group if isinstance(settings.group, int) else inputs


def in_groups(matrix: Array, groups: int) -> Array:
    return matrix.reshape(*matrix.shape[:-1], groups, -1)


def scales_for(largest: Array, bits: int) -> Array:
    """Symmetric scales, as compressed-tensors chooses them. They have bf16's precision, so any export can hold them."""
    scales = lax.reduce_precision(largest * (2 / (2**bits - 1)), exponent_bits=8, mantissa_bits=7)
    return jnp.where(scales == 0, 1, scales)


def nearest_codes(x: Array, scales: Array, bits: int) -> Array:
    """Round half to even. A GPU's quotient may be off in its last bits, but the product with a scale is exact."""
    below = jnp.floor(x / scales)
    middle = (below + 0.5) * scales
    goes_up = (x > middle) | ((x == middle) & (below % 2 != 0))
    return jnp.clip(below + goes_up, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def round_to_nearest(matrix: Array, bits: int, group: int) -> Rounded:
    groups = in_groups(matrix, matrix.shape[-1] // group)
    scales = scales_for(jnp.abs(groups).max(axis=-1), bits)
    return Rounded(nearest_codes(groups, scales[..., None], bits).reshape(matrix.shape), scales)


def prune_two_of_four(matrix: Array) -> Array:
    """Keep the two largest of every four neighbouring inputs. Of equal ones, the later are kept."""
    fours = in_groups(matrix, matrix.shape[-1] // PATTERN)
    own = jnp.abs(fours)
    place = jnp.arange(PATTERN)
    others = [own[..., n, None] for n in range(PATTERN)]
    larger = sum(((other > own) | ((other == own) & (n > place))).astype(jnp.int8) for n, other in enumerate(others))
    return jnp.where(larger < 2, fours, 0).reshape(matrix.shape)


def by_groups(matrix: Array, settings: CompressConfig, inputs: int) -> Array:
    """Prune to 2:4 and then round, as far as `settings` ask, whole groups of a matrix that has so many `inputs`."""
    if settings.sparsity == "2:4":
        matrix = prune_two_of_four(matrix)
    return round_to_nearest(matrix, settings.bits, group_size(settings, inputs)).values if settings.bits else matrix


def prune_smallest(
    matrix: Array, count: Array | int, places: Array | None = None, total: Callable[[Array], Array] = lambda x: x
) -> Array:
    """Set each matrix's `count` smallest weights to zero. Of equal ones, the later are kept.

    For a shard, `places` numbers its elements in the whole matrix, with LARGEST_KEY for padding, and `total` adds up
    counts over all shards.
    """
    if places is None:
        places = jnp.arange(matrix.shape[-2] * matrix.shape[-1]).reshape(matrix.shape[-2:])

    def counted(chosen: Array) -> Array:
        return total(chosen.sum(axis=(-2, -1), keepdims=True, dtype=jnp.int32))

    def bound(keys: Array, count: Array | int) -> Array:
        """The largest number that has at most `count` keys below it, found a bit at a time."""

        def try_bit(turn: Array, found: Array) -> Array:
            higher = found | (1 << (30 - turn))
            return jnp.where(counted(keys < higher) <= count, higher, found)

        return lax.fori_loop(0, 31, try_bit, jnp.zeros((*keys.shape[:-2], 1, 1), jnp.int32))

    # The bits of positive floats are in the order of their values.
    sizes = jnp.where(places == LARGEST_KEY, LARGEST_KEY, jnp.abs(matrix).view(jnp.int32))
    threshold = bound(sizes, count)
    ties = jnp.where(sizes == threshold, places, LARGEST_KEY)
    is_pruned = (sizes < threshold) | (ties < bound(ties, count - counted(sizes < threshold)))
    return jnp.where(is_pruned, 0, matrix)


def pruned_count(share: float, shape: tuple[int, ...]) -> int:
    return round(share * shape[-2] * shape[-1])


def round_tokens(x: Array, bits: int, shards: Group) -> Array:
    """Round each token of x, [tokens, inputs/shards], by a scale of its own. The gradient passes straight through."""
    wide = lax.stop_gradient(x).astype(jnp.float32)
    largest = shards.all_gather(jnp.abs(wide).max(axis=1)[None]).max(axis=0)[:, None]
    # The largest input is a whole number of steps. Half-way between two, its last bit would decide its rounding.
    step = jnp.where(largest == 0, 1, largest) / (2 ** (bits - 1) - 1)
    return (jnp.round(wide / step) * step).astype(x.dtype) + (x - lax.stop_gradient(x))
