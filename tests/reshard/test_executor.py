import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hotspa_jax.reshard.buffers import abstract_buffers, flat_mesh
from hotspa_jax.reshard.plans import Move
from hotspa_jax.reshard.switch import Switch
from tests.reshard.layouts import cases, to_buffers, total


def put(buffers, mesh):
    like = abstract_buffers(buffers.shape[1:], buffers.dtype, mesh)
    return jax.device_put(buffers.reshape(like.shape), like.sharding)


@settings(max_examples=50)
@given(cases([2, 6, 8, 8]), st.sampled_from([None, 64]))
def test_copies_are_bit_exact_and_sums_are_kept_between_any_layouts(case, chunk_bytes):
    source, target, hosts = case
    n, rng = len(hosts), np.random.default_rng(0)
    mesh = flat_mesh(jax.devices("cpu")[:n])
    bits = rng.integers(0, 2**16, source.shape, np.uint16)  # as bf16, some are NaNs with payloads
    partial = to_buffers(rng.integers(-99, 99, (n, *source.shape)).astype(np.float32), source)
    moves = {
        "weight": Move(source, target, np.dtype(jnp.bfloat16)),
        "gradient": Move(source, target, np.dtype(np.float32), summed=True),
    }
    buffers = {
        "weight": put(to_buffers([bits] * n, source).view(jnp.bfloat16), mesh),
        "gradient": put(partial, mesh),
    }

    Switch(moves, mesh, hosts, chunk_bytes)(buffers)

    weight, gradient = (np.asarray(buffers[key]).reshape(n, *target.buffer_shape) for key in moves)
    np.testing.assert_array_equal(weight.view(np.uint16), to_buffers([bits] * n, target))
    np.testing.assert_array_equal(total(gradient, target), total(partial, source))
