"""Grouped matrix products as Pallas kernels for the Triton back end, for Ampere and later GPUs.

Each program makes one block of the result, so there are no atomics and results repeat exactly. Loads and stores are
masked, so a group may start at any row, and a matrix may have any shape.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from hotspa_jax.pallas.blocks import Ref
from hotspa_jax.pallas.grouped import tile_rows, tiles_of
from hotspa_jax.pallas.triton import dot

FEWEST_ROWS = 64  # that Hopper's tensor cores take at once
# A block's start and size along a dimension, and where the valid part ends.
Range = tuple[Array | int, int, Array | int]


def product(rows: Array, matrices: Array, sizes: Array, transposed: bool, interpret: bool = False) -> Array:
    groups = len(sizes)
    inputs = rows.shape[1]
    outputs = matrices.shape[2 if transposed else 1]
    width, depth = _blocks(rows)
    block = min(tile_rows(len(rows), groups, FEWEST_ROWS), width)
    # The rows past the last group are one more, whose programs add nothing up.
    tiles = tiles_of(jnp.append(sizes, len(rows) - sizes.sum()), len(rows), block)

    def grouped_product(group_ref: Ref, start_ref: Ref, stop_ref: Ref, x_ref: Ref, w_ref: Ref, out_ref: Ref) -> None:
        tile = pl.program_id(1)
        group = group_ref[tile]
        own = start_ref[tile], block, stop_ref[tile]
        columns = pl.program_id(0) * width, width, outputs

        def step(n: Array, total: Array) -> Array:
            summed = n * depth, depth, inputs
            matrix = _load(w_ref, summed, columns, group) if transposed else _load(w_ref, columns, summed, group).T
            return total + dot(_load(x_ref, own, summed), matrix)

        steps = (group < groups).astype(jnp.int32) * pl.cdiv(inputs, depth)
        _store(out_ref, lax.fori_loop(0, steps, step, jnp.zeros((block, width), jnp.float32)), own, columns)

    like = jax.ShapeDtypeStruct((len(rows), outputs), rows.dtype)
    grid = pl.cdiv(outputs, width), len(tiles.group)  # the first varies fastest, so a tile's rows stay in the cache
    return _launch(grouped_product, like, grid, interpret)(*tiles, rows, matrices)


def outer_product(left: Array, right: Array, sizes: Array, interpret: bool = False) -> Array:
    width, depth = _blocks(left)
    like = jax.ShapeDtypeStruct((len(sizes), left.shape[1], right.shape[1]), jnp.float32)

    def grouped_outer_product(start_ref: Ref, stop_ref: Ref, left_ref: Ref, right_ref: Ref, out_ref: Ref) -> None:
        group = pl.program_id(2)
        start = start_ref[group]
        stop = stop_ref[group]
        outputs = pl.program_id(1) * width, width, like.shape[1]
        inputs = pl.program_id(0) * width, width, like.shape[2]

        def step(n: Array, total: Array) -> Array:
            own = start + n * depth, depth, stop
            return total + dot(_load(left_ref, own, outputs).T, _load(right_ref, own, inputs))

        steps = lax.div(stop - start + depth - 1, jnp.int32(depth))
        _store(out_ref, lax.fori_loop(0, steps, step, jnp.zeros((width, width), jnp.float32)), outputs, inputs, group)

    stops = sizes.cumsum(dtype=jnp.int32)
    grid = pl.cdiv(like.shape[2], width), pl.cdiv(like.shape[1], width), len(sizes)
    return _launch(grouped_outer_product, like, grid, interpret)(stops - sizes, stops, left, right)


def _blocks(x: Array) -> tuple[int, int]:
    """The side of a block of the result, and how much of the summed dimension a step takes."""
    return (64, 16) if x.dtype == jnp.float32 else (128, 64)  # fp32 runs without tensor cores, out of registers


def _place(ref: Ref, rows: Range, columns: Range, leading: tuple[Array, ...]) -> tuple[Ref, Array]:
    """A block of a matrix, and which of its elements are valid."""
    valid = [start + jnp.arange(size, dtype=jnp.int32) < stop for start, size, stop in (rows, columns)]
    return ref.at[(*leading, pl.ds(*rows[:2]), pl.ds(*columns[:2]))], valid[0][:, None] & valid[1][None, :]


def _load(ref: Ref, rows: Range, columns: Range, *leading: Array) -> Array:
    block, valid = _place(ref, rows, columns, leading)
    return pl_triton.load(block, mask=valid, other=0.0)


def _store(ref: Ref, value: Array, rows: Range, columns: Range, *leading: Array) -> None:
    block, valid = _place(ref, rows, columns, leading)
    pl_triton.store(block, value.astype(ref.dtype), mask=valid)


def _launch(
    kernel: Callable[..., None], like: jax.ShapeDtypeStruct, grid: tuple[int, ...], interpret: bool
) -> Callable[..., Array]:
    settings = pl_triton.CompilerParams(num_warps=8, num_stages=3)
    return pl.pallas_call(
        kernel, out_shape=like, grid=grid, compiler_params=settings, interpret=interpret, name=kernel.__name__
    )
