"""Grouped products against a loop over the groups in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hotspa_jax.pallas import grouped_triton
from hotspa_jax.pallas.grouped import grouped_fault, grouped_outer_product, grouped_product, tile_rows, tiles_of

ROWS = 300
# Empty groups at either end, one of several tiles, and rows that no group has; all rows in one group; none in any.
SIZES = [0, 1, 150, 0, 64, 37, 0], [0, 0, 0, 0, 0, 0, ROWS], [0] * 7


@pytest.mark.parametrize("kernel", ["portable", "triton-interpret", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_each_group_has_its_own_matrix(kernel, dtype, tolerance):
    random = np.random.default_rng(0)
    x, dy, matrices = (jnp.asarray(random.normal(size=s), dtype) for s in ((ROWS, 70), (ROWS, 130), (7, 130, 70)))

    @jax.jit
    def run(x, dy, matrices, sizes):
        with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
            y = grouped_product(x, matrices, sizes, kernel)
            dx = grouped_product(dy, matrices, sizes, kernel, transposed=True)
            return y, dx, grouped_outer_product(dy, x, sizes, kernel)

    for sizes in SIZES:
        exact = [np.asarray(array, np.float64) for array in (x, dy, matrices)]
        y, dx, gradient = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(matrices.shape)
        for group, stop in enumerate(np.cumsum(sizes)):
            own = slice(stop - sizes[group], stop)
            y[own] = exact[0][own] @ exact[2][group].T
            dx[own] = exact[1][own] @ exact[2][group]
            gradient[group] = exact[1][own].T @ exact[0][own]
        for found, expected in zip(run(x, dy, matrices, np.int32(sizes)), (y, dx, gradient), strict=True):
            np.testing.assert_allclose(np.asarray(found, np.float64), expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("ep", [1, 2, 8, 16])
def test_tiles_hold_under_15_percent_more_rows_than_qwen3s_experts_have(ep):
    """For 4,096 tokens a device, each with 8 of 128 experts, whose loads are uneven."""
    random = np.random.default_rng(ep)
    sizes = random.multinomial(8 * 4096, random.dirichlet(np.full(128 // ep, 4)))
    block = tile_rows(8 * 4096, len(sizes), least=64)
    tiles = tiles_of(jnp.asarray(sizes), 8 * 4096, block)
    assert (tiles.stop - tiles.start).sum() == 8 * 4096
    assert block * (tiles.stop > tiles.start).sum() < 1.15 * 8 * 4096


def test_a_kernel_that_is_wrong_on_the_device_is_found_out(monkeypatch):
    case = "triton-interpret", jax.devices()[0], np.dtype(np.float32)
    assert grouped_fault(*case) is None
    monkeypatch.setattr(grouped_triton, "dot", lambda a, b: 1.001 * (a @ b))
    assert "off by 0.001" in grouped_fault(*case)
