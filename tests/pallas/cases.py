"""Inputs for the kernels, and plain attention to hold them against."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hotspa_jax.pallas.kernels import attend
from hotspa_jax.pallas.support import obstacle

_TOO_OLD = obstacle("mosaic", "9.0", "bfloat16", 128)
needs_mosaic = pytest.mark.skipif(_TOO_OLD is not None, reason=f"Mosaic cannot be used, because {_TOO_OLD}")

TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}


def packed(*lengths):
    first = np.repeat(np.cumsum(lengths) - lengths, lengths).astype(np.int32)
    return first, np.arange(len(first), dtype=np.int32)


def random_inputs(queries, keys, heads=4, kv_heads=2, head_dim=8, dtype="float32", seed=0):
    """q, k, v and the output's gradient."""
    random = np.random.default_rng(seed)
    shapes = [(queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)]
    return [random.normal(size=(*shape, head_dim)).astype(jnp.dtype(dtype)) for shape in shapes]


def plain(q, k, v, first, last):
    key = jnp.arange(len(k))
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = jnp.einsum("qhd,khd->hqk", q, k, precision="highest") / np.sqrt(q.shape[2])
    weights = jax.nn.softmax(scores, where=(first[:, None] <= key) & (key <= last[:, None]))
    return jnp.einsum("hqk,khd->qhd", weights, v, precision="highest")


@functools.partial(jax.jit, static_argnums=0)
def both_passes(kernel, q, k, v, d_out, first, last):
    function = plain if kernel == "plain" else functools.partial(attend, kernel=kernel)
    out, pull_back = jax.vjp(lambda q, k, v: function(q, k, v, first, last), q, k, v)
    return out, *pull_back(d_out)


def assert_matches_plain(kernel, inputs, ranges, tolerance=None):
    dtype = inputs[0].dtype
    expected = both_passes("plain", *(x.astype(np.float32) for x in inputs), *ranges)
    for result, right in zip(both_passes(kernel, *inputs, *ranges), expected, strict=True):
        assert result.dtype == dtype
        atol = (tolerance or TOLERANCE[dtype.name]) * max(1, np.abs(right).max())
        np.testing.assert_allclose(np.asarray(result, np.float32), right, atol=atol, rtol=0, equal_nan=False)
