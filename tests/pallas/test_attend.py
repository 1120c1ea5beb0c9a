"""The portable and Triton kernels against plain attention, and what each must not read or build."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hotspa_jax.pallas.kernels import KERNELS, Kernel, attend
from tests.pallas.cases import TOLERANCE, assert_matches_plain, both_passes, packed, random_inputs

every_kernel = pytest.mark.parametrize(
    "kernel", ["portable", "triton-interpret", pytest.param("triton", marks=pytest.mark.gpu)]
)

ROWS = {  # All of 390 tokens, which no block size divides
    "one-token documents": packed(*[1] * 390),
    "boundaries inside blocks": packed(3, 61, 1, 270, 2, 53),
    "boundaries on blocks": packed(64, 64, 128, 134),
    "one document": packed(390),
    "a window": (np.maximum(packed(390)[1] - 200, 0), packed(390)[1]),
    "unordered ranges": np.sort(np.random.default_rng(0).integers(390, size=(2, 390), dtype=np.int32), axis=0),
}


@every_kernel
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("row", ROWS)
def test_awkward_rows(kernel, dtype, row):
    assert_matches_plain(kernel, random_inputs(390, 390, dtype=dtype), ROWS[row])


@every_kernel
def test_fp16_with_one_key_head_of_104(kernel):
    assert_matches_plain(kernel, random_inputs(320, 320, 3, 1, 104, "float16"), packed(50, 270))


@every_kernel
@pytest.mark.parametrize("chunks", [(0, 3), (1, 2), (3, 0)])
def test_a_zigzag_share_of_the_queries(kernel, chunks):
    mine = np.arange(400).reshape(4, 100)[list(chunks)].ravel()
    assert_matches_plain(kernel, random_inputs(200, 400), [x[mine] for x in packed(7, 350, 43)])


@every_kernel
def test_scores_far_from_zero_neither_overflow_nor_vanish(kernel):
    q, k, v, d_out = random_inputs(390, 390)
    q[..., 0], k[:195, :, 0], k[195:, :, 0] = 20, 20, -20  # Scores near 140, and near -140
    assert_matches_plain(kernel, [q, k, v, d_out], packed(3, 192, 195), tolerance=1e-3)


@every_kernel
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_blocks_of_other_documents_are_never_read(kernel, dtype):
    # Masking alone would not do: a weight of zero times NaN is NaN.
    inputs, ranges = random_inputs(390, 390, dtype=dtype), packed(128, 128, 134)
    clean = jax.block_until_ready(both_passes(kernel, *inputs, *ranges))
    for x in inputs:
        x[:128] = x[256:] = np.nan
    for result, right in zip(both_passes(kernel, *inputs, *ranges), clean, strict=True):
        np.testing.assert_array_equal(result[128:256], right[128:256])
        assert jnp.isnan(result[:128]).all()


@every_kernel
def test_changing_one_document_leaves_the_others_bit_identical(kernel):
    inputs, ranges, changed = random_inputs(390, 390), packed(70, 100, 220), np.s_[70:170]
    before = jax.block_until_ready(both_passes(kernel, *inputs, *ranges))
    for x, other in zip(inputs, random_inputs(390, 390, seed=1), strict=True):
        x[changed] = 100 * other[changed]
    for new, old in zip(both_passes(kernel, *inputs, *ranges), before, strict=True):
        np.testing.assert_array_equal(np.delete(new, changed, 0), np.delete(old, changed, 0))
        assert (new[changed] != old[changed]).any()


@every_kernel
def test_memory_is_far_below_tokens_squared(kernel):
    tokens = 8192
    compiled = both_passes.lower(kernel, *random_inputs(tokens, tokens, 1, 1), *packed(tokens)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 8


@pytest.mark.parametrize(("saved", "runs"), [("attention", 1), ("something else", 2)])
def test_saving_the_name_attention_spares_the_second_forward(monkeypatch, saved, runs):
    portable, calls = KERNELS["portable"], []

    def forward(q, *rest):
        return portable.forward(jax.pure_callback(lambda q: calls.append(1) or q, q, q), *rest)

    monkeypatch.setitem(KERNELS, "counted", Kernel(forward, portable.backward))

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(saved))
    def loss(q, k, v):
        return (attend(q, k, v, *packed(8), "counted") ** 2).sum()

    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(*random_inputs(8, 8)[:3]))
    assert len(calls) == runs


@every_kernel
def test_inside_shard_map_a_loop_and_a_checkpoint(kernel):
    (q, k, v, d_out), ranges = random_inputs(390, 390), ROWS["boundaries inside blocks"]

    def shard(q, k, v, d_out, repeats):
        gradient = jax.grad(jax.checkpoint(lambda k: (attend(q, k, v, *ranges, kernel) * d_out).sum()))
        return jax.lax.fori_loop(0, repeats, lambda _, total: total + gradient(k), jnp.zeros_like(k))

    heads, mesh = P(None, "tp"), Mesh(jax.devices()[:2], "tp")
    step = jax.shard_map(shard, mesh=mesh, in_specs=(*[heads] * 4, P()), out_specs=heads, check_vma=False)
    _, _, dk, _ = both_passes("plain", q, k, v, d_out, *ranges)
    np.testing.assert_allclose(jax.jit(step)(q, k, v, d_out, 2), 2 * dk, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(("dtype", "head_dim"), [("bfloat16", 128), ("float16", 8), ("float32", 104)])
def test_triton_lowers_for_cuda(dtype, head_dim):
    arguments = [*random_inputs(390, 390, head_dim=head_dim, dtype=dtype), *packed(390)]
    h100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        text = both_passes.trace("triton", *arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("xla.gpu.triton") == 3
    assert all(f"attention_{name}" in text for name in ("forward", "dq", "dkv"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("head_dim", [64, 80, 128, 256])
def test_every_tiling_on_a_long_row(dtype, head_dim):
    assert_matches_plain("triton", random_inputs(4096, 4096, 8, 2, head_dim, dtype), packed(3000, 1, 95, 1000))
