"""Flash attention as Pallas kernels for the Triton back end, for Ampere and later GPUs.

Each program holds one block of one head and streams the blocks that it meets past it. The forward and dq
kernels hold queries, and the dk/dv kernel holds keys. No two programs write the same place, so there are no
atomics and results repeat exactly. Scores are in base 2, the GPU's native exponential.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton
from jax.extend.backend import get_default_device

from hotspa_jax.pallas.blocks import (
    LOG2_E,
    LOWEST_SCORE,
    Ref,
    apply_mask,
    block_masks,
    block_ranges,
    pad_to_multiple,
    schedule,
)

State = TypeVar("State")


class Tiling(NamedTuple):
    held: int  # Tokens in the block that a program keeps
    streamed: int  # Tokens in each block that it loops over; divides `held`
    warps: int
    stages: int


def _tilings(x: Array) -> tuple[Tiling, Tiling]:
    """Choose the forward and the backward tiling.

    For 16-bit heads of up to 128, they are large tiles that spill no registers on A100 or H100. All but Hopper's fit
    the 99 KiB of shared memory that the smallest Ampere GPUs have.
    """
    hopper = getattr(get_default_device(), "compute_capability", None) == "9.0"
    width = _width(x)
    if x.dtype == jnp.float32:  # Full-precision dots run without tensor cores, out of registers
        tiling = Tiling(32, 32, 8, 1) if width <= 64 else Tiling(16, 16, 8, 1)
        return tiling, tiling
    if width <= 64:
        return Tiling(128, 64, 4, 3), Tiling(128, 64 if hopper else 32, 8, 3)
    if width <= 128:
        return Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3) if hopper else Tiling(64, 64, 8, 2)
    return Tiling(64, 32, 4, 2), Tiling(32, 32, 8, 1)


def forward(
    q: Array, k: Array, v: Array, first: Array, last: Array, *, tiling: Tiling | None = None, interpret: bool = False
) -> tuple[Array, Array]:
    """Returns the output, [queries, heads, head_dim], and the log-sum-exp, [queries, heads]."""
    queries, heads, head_dim = q.shape
    tiling = tiling or _tilings(q)[0]
    q, k, v = (_pad(x, tiling) for x in (q, k, v))
    first, last = block_ranges(first, last, tiling.held)
    work = schedule(*block_masks(first, last, len(k), tiling.streamed))
    lse = jax.ShapeDtypeStruct((heads, len(q)), jnp.float32)
    launch = functools.partial(_launch, tiling=tiling, scale=head_dim**-0.5, interpret=interpret)
    out, lse = launch(_attention_forward, work, (q, k, v, first.ravel(), last.ravel()), (q, lse))
    return out[:queries, :, :head_dim], lse.T[:queries] / LOG2_E


def backward(
    q: Array,
    k: Array,
    v: Array,
    first: Array,
    last: Array,
    lse: Array,
    delta: Array,
    d_out: Array,
    *,
    tiling: Tiling | None = None,
    interpret: bool = False,
) -> tuple[Array, Array, Array]:
    """Returns the gradients of q, k and v. lse, delta: [queries, heads]."""
    queries = len(q)
    keys = len(k)
    head_dim = q.shape[2]
    tiling = tiling or _tilings(q)[1]
    q, k, v, d_out = (_pad(x, tiling) for x in (q, k, v, d_out))
    lse, delta = (pad_to_multiple(x, tiling.held).T for x in (lse * LOG2_E, delta))
    first, last = block_ranges(first, last, tiling.held)
    inputs = (q, k, v, first.ravel(), last.ravel(), lse, delta, d_out)
    launch = functools.partial(_launch, tiling=tiling, scale=head_dim**-0.5, interpret=interpret)

    (dq,) = launch(_attention_dq, schedule(*block_masks(first, last, len(k), tiling.streamed)), inputs, (q,))

    first, last = (x.reshape(-1, tiling.streamed) for x in (first, last))
    touched, covered = block_masks(first, last, len(k), tiling.held)
    dk, dv = launch(_attention_dkv, schedule(touched.T, covered.T), inputs, (k, v))
    return dq[:queries, :, :head_dim], dk[:keys, :, :head_dim], dv[:keys, :, :head_dim]


def _attention_forward(work: Ref, *refs: Ref, tiling: Tiling, scale: float) -> None:
    q_ref, k_ref, v_ref, first_ref, last_ref, out_ref, lse_ref = refs
    head, queries, bounds = _assignment(work, tiling)
    kv_head = lax.div(head, jnp.int32(q_ref.shape[1] // k_ref.shape[1]))
    q = q_ref[queries, head, :]
    first = first_ref[queries]
    last = last_ref[queries]

    def step(keys: pl.Slice, state: tuple[Array, ...], masked: bool) -> tuple[Array, Array, Array]:
        out, peak, total = state
        scores = dot(q, k_ref[keys, kv_head, :].T) * (scale * LOG2_E)
        if masked:
            scores = apply_mask(scores, first[:, None], _positions(keys)[None, :], last[:, None])
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights = jnp.exp2(scores - new_peak[:, None])
        decay = jnp.exp2(peak - new_peak)
        out = out * decay[:, None] + dot(weights, v_ref[keys, kv_head, :])
        return out, new_peak, total * decay + weights.sum(axis=1)

    zero = jnp.zeros(tiling.held, jnp.float32)
    out, peak, total = _sweep(bounds, tiling, step, (jnp.zeros(q.shape, jnp.float32), zero + LOWEST_SCORE, zero))
    out_ref[queries, head, :] = (out / total[:, None]).astype(out_ref.dtype)
    lse_ref[head, queries] = peak + jnp.log(total) * LOG2_E


def _attention_dq(work: Ref, *refs: Ref, tiling: Tiling, scale: float) -> None:
    q_ref, k_ref, v_ref, first_ref, last_ref, lse_ref, delta_ref, d_out_ref, dq_ref = refs
    head, queries, bounds = _assignment(work, tiling)
    kv_head = lax.div(head, jnp.int32(q_ref.shape[1] // k_ref.shape[1]))
    q = q_ref[queries, head, :]
    d_out = d_out_ref[queries, head, :]
    first = first_ref[queries]
    last = last_ref[queries]
    lse = lse_ref[head, queries]
    delta = delta_ref[head, queries]

    def step(keys: pl.Slice, dq: Array, masked: bool) -> Array:
        k = k_ref[keys, kv_head, :]
        v = v_ref[keys, kv_head, :]
        scores = dot(q, k.T) * (scale * LOG2_E)
        if masked:
            scores = apply_mask(scores, first[:, None], _positions(keys)[None, :], last[:, None])
        weights = jnp.exp2(scores - lse[:, None])
        return dq + dot(weights * (dot(d_out, v.T) - delta[:, None]), k)

    dq = _sweep(bounds, tiling, step, jnp.zeros(q.shape, jnp.float32))
    dq_ref[queries, head, :] = (dq * scale).astype(dq_ref.dtype)


def _attention_dkv(work: Ref, *refs: Ref, tiling: Tiling, scale: float) -> None:
    q_ref, k_ref, v_ref, first_ref, last_ref, lse_ref, delta_ref, d_out_ref, dk_ref, dv_ref = refs
    kv_head, keys, bounds = _assignment(work, tiling)
    group = q_ref.shape[1] // k_ref.shape[1]
    k = k_ref[keys, kv_head, :]
    v = v_ref[keys, kv_head, :]

    def step(head: Array, queries: pl.Slice, state: tuple[Array, ...], masked: bool) -> tuple[Array, ...]:
        dk, dv = state
        q = q_ref[queries, head, :]
        d_out = d_out_ref[queries, head, :]
        # Scores are [keys, queries] here, so that no computed tile has to be transposed.
        scores = dot(k, q.T) * (scale * LOG2_E)
        if masked:
            first = first_ref[queries]
            last = last_ref[queries]
            scores = apply_mask(scores, first[None, :], _positions(keys)[:, None], last[None, :])
        weights = jnp.exp2(scores - lse_ref[head, queries][None, :])
        d_scores = weights * (dot(v, d_out.T) - delta_ref[head, queries][None, :])
        return dk + dot(d_scores, q), dv + dot(weights, d_out)

    def query_head(head: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        return _sweep(bounds, tiling, functools.partial(step, head), state)

    zero = jnp.zeros(k.shape, jnp.float32)
    dk, dv = lax.fori_loop(kv_head * group, (kv_head + 1) * group, query_head, (zero, zero))
    dk_ref[keys, kv_head, :] = (dk * scale).astype(dk_ref.dtype)
    dv_ref[keys, kv_head, :] = dv.astype(dv_ref.dtype)


def _assignment(work: Ref, tiling: Tiling) -> tuple[Array, Any, list[Array]]:
    """This program's head, the slice of tokens that it holds, and the bounds of its sweep."""
    block, *bounds = (work[pl.program_id(1), column] for column in range(work.shape[1]))
    return pl.program_id(0), pl.ds(block * tiling.held, tiling.held), bounds


def _sweep(bounds: list[Array], tiling: Tiling, step: Callable[[Any, State, bool], State], state: State) -> State:
    """Fold `step` over the streamed blocks: the inner ones unmasked, then both edges masked."""
    start, inner_start, inner_stop, stop = bounds
    inner_count = inner_stop - inner_start

    def inner(block: Array, state: State) -> State:
        return step(pl.ds(block * tiling.streamed, tiling.streamed), state, False)

    def edge(index: Array, state: State) -> State:
        block = jnp.where(index < inner_start, index, index + inner_count)
        return step(pl.ds(block * tiling.streamed, tiling.streamed), state, True)

    state = lax.fori_loop(inner_start, inner_stop, inner, state)
    return lax.fori_loop(start, stop - inner_count, edge, state)


def _positions(tokens: pl.Slice) -> Array:
    return tokens.start + jnp.arange(tokens.size, dtype=jnp.int32)


def dot(a: Array, b: Array) -> Array:
    """Multiply in b's type and add in fp32. By default, Triton would round fp32 operands to TF32."""
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32)


def _width(x: Array) -> int:
    """The head size as Triton needs it: a power of two, and at least 16 for a dot."""
    return max(16, pl.next_power_of_2(x.shape[2]))


def _pad(x: Array, tiling: Tiling) -> Array:
    return pad_to_multiple(pad_to_multiple(x, tiling.held), _width(x), axis=2)


def _launch(
    kernel: Callable[..., None],
    work: Array,
    inputs: Sequence[Array],
    outputs_like: Sequence[Any],
    *,
    tiling: Tiling,
    scale: float,
    interpret: bool,
) -> Any:
    # Programs index whole arrays, since `work` picks their block. Pallas uses 64-bit offsets past 4 GiB.
    # The grid's first axis varies fastest, so every head's longest program starts before any shorter one.
    return pl.pallas_call(
        functools.partial(kernel, tiling=tiling, scale=scale),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs_like],
        grid=(outputs_like[0].shape[1], len(work)),
        compiler_params=pl_triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=interpret,
        name=kernel.__name__.lstrip("_"),
    )(work, *inputs)
