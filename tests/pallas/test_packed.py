"""The public function."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hotspa_jax.pallas import attention, packed

Q, K, V = (np.random.default_rng(n).normal(size=(3, 70, h, 8)).astype("f4") for n, h in enumerate((4, 2, 2)))
# An id that returns starts a new document, and so does a new row. The last row is only padding.
IDS = np.stack([np.repeat([5, -1, 5, 0], [3, 50, 1, 16]), np.repeat([0, 7], [69, 1]), np.zeros(70, int)])


def plain(q, k, v, ids):
    document = jnp.cumsum(ids != jnp.roll(ids, 1, axis=1), axis=1)
    mask = document[:, None, :, None] == document[:, None, None, :]
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)


def assert_matches_plain(function, device=None, reference=plain):
    def both_passes(function, q, k, v, ids):
        out, pull_back = jax.vjp(lambda *qkv: function(*qkv, ids), q, k, v)
        return out, *pull_back(q)

    run, inputs = jax.jit(both_passes, static_argnums=0), jax.device_put((Q, K, V, IDS), device)
    for result, expected in zip(run(function, *inputs), run(reference, *inputs), strict=True):
        np.testing.assert_allclose(result, expected, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("kernel", ["auto", "triton-interpret"])
def test_a_batch_matches_plain_attention_under_jit(kernel):
    assert_matches_plain(lambda *inputs: attention(*inputs, kernel=kernel))


@pytest.mark.parametrize(("kernel", "window"), [("portable", 1), ("portable", 2**40), ("triton-interpret", 20)])
def test_a_window_and_the_log_sum_exp_with_its_gradient(kernel, window):
    def ours(q, k, v, ids):
        out, lse = attention(q, k, v, ids, window=window, return_lse=True, kernel=kernel)
        return out + lse[..., None]

    def expected(q, k, v, ids):
        document, back = jnp.cumsum(ids != jnp.roll(ids, 1, axis=1), axis=1), np.arange(70)[:, None] - np.arange(70)
        mask = (document[:, :, None] == document[:, None, :]) & (back >= 0) & (back < window)
        k, v = (jnp.repeat(x, 2, axis=2) for x in (k, v))
        scores = jnp.where(mask[:, :, None], jnp.einsum("bqhd,bkhd->bqhk", q, k, precision="highest"), -jnp.inf)
        out = jnp.einsum("bqhk,bkhd->bqhd", jax.nn.softmax(scores / 8**0.5), v, precision="highest")
        return out + jax.nn.logsumexp(scores / 8**0.5, axis=3, keepdims=True)

    assert_matches_plain(ours, reference=expected)


def test_numpy_arrays_outside_jit():
    np.testing.assert_allclose(attention(Q, K, V, IDS), jax.jit(plain)(Q, K, V, IDS), atol=1e-5)


def test_auto_runs_on_the_cpu_of_a_machine_whose_default_is_a_gpu(monkeypatch):
    monkeypatch.setattr(packed, "choose_kernel", lambda *_: "triton")
    assert_matches_plain(lambda *inputs: attention(*inputs), jax.devices("cpu")[0])


def test_no_tokens():
    assert attention(Q[:, :0], K[:, :0], V[:, :0], IDS[:, :0]).shape == (3, 0, 4, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[0]}, "q should be [batch, tokens, heads, head_dim], but its shape is (70, 4, 8)"),
        ({"k": K[:, 1:]}, "k should be [3, 70, kv_heads, 8]"),
        ({"v": V[..., :4]}, "v should have k's shape"),
        ({"q": Q[:, :, :3]}, "3 heads are not a multiple of k's 2"),
        ({"segment_ids": IDS[0]}, "segment_ids should be [3, 70]"),
        ({"segment_ids": IDS * 1.0}, "should hold integers"),
        ({"v": V.astype("f2")}, "float32, float32 and float16"),
        ({"q": Q.astype("i4"), "k": K.astype("i4"), "v": V.astype("i4")}, "int32, int32 and int32"),
        ({"window": 0}, "window should be a positive integer or None, not 0"),
        ({"window": 2.5}, "not 2.5"),
        ({"window": True}, "not True"),
        ({"kernel": "flash"}, "'flash' is not one of auto, portable, triton"),
    ],
)
def test_arguments_that_do_not_fit(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        attention(**{"q": Q, "k": K, "v": V, "segment_ids": IDS} | change)
