"""The Mosaic kernel against plain attention: in the interpreter, under the race detector, and on a Hopper GPU."""

import functools
import importlib

import jax
import numpy as np
import pytest

from hotspa_jax.pallas.kernels import KERNELS, attend, choose_kernel
from tests.pallas.cases import assert_matches_plain, both_passes, needs_mosaic, packed, plain, random_inputs

pytestmark = needs_mosaic
either_way = pytest.mark.parametrize("kernel", ["mosaic-interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def on_hopper(request):
    if request.node.get_closest_marker("gpu") and jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def races(monkeypatch):
    """The races found in every kernel run so far. The interpreter itself remembers only the latest kernel's."""
    state = importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.race_detection_state")
    detectors, initialise = [], state.GPURaceDetectionState.__init__

    def record(detector, *args, **kwargs):
        initialise(detector, *args, **kwargs)
        detectors.append(detector)

    monkeypatch.setattr(state.GPURaceDetectionState, "__init__", record)
    return lambda: [detector.races_found for detector in detectors]


def check(kernel, races, inputs, ranges):
    assert_matches_plain(kernel, inputs, ranges)
    assert races() == ([] if kernel == "mosaic" else [False, False])


ROWS = {  # All of 260 tokens: three blocks, which is one more than the rings hold
    "one-token documents, as padding only is": packed(*[1] * 260),
    "boundaries inside blocks": packed(3, 61, 1, 140, 2, 53),
    "one document": packed(260),
    "a window": (np.maximum(packed(260)[1] - 99, 0), packed(260)[1]),
}


@either_way
@pytest.mark.parametrize("row", ROWS)
def test_awkward_rows(kernel, races, row):
    check(kernel, races, random_inputs(260, 260, 1, 1, 64, "bfloat16"), ROWS[row])


@either_way
def test_a_zigzag_share_in_fp16_with_grouped_heads_of_104(kernel, races):
    # No query sees the second block of keys, and the last queries see all of the third.
    mine = np.r_[0:64, 384:448]
    check(kernel, races, random_inputs(128, 448, 2, 1, 104, "float16"), [x[mine] for x in packed(7, 249, 192)])


@either_way
def test_a_group_too_large_for_one_program(kernel, races):
    check(kernel, races, random_inputs(50, 50, 6, 2, 16, "bfloat16"), packed(20, 30))


@pytest.mark.slow
@either_way
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("row", ["one document", "both edges masked", "unordered ranges"])
def test_longer_rows(kernel, races, head_dim, row):
    first, last = packed(520)
    if row == "both edges masked":
        first = np.maximum(last - 300, 0)
    if row == "unordered ranges":
        first, last = np.sort(np.random.default_rng(0).integers(520, size=(2, 520), dtype=np.int32), axis=0)
    check(kernel, races, random_inputs(520, 520, 1, 1, head_dim, "bfloat16"), (first, last))


@either_way
def test_blocks_of_other_documents_are_never_read(kernel):
    inputs, ranges = random_inputs(260, 260, 1, 1, 64, "bfloat16"), packed(128, 128, 4)
    expected = jax.device_get(both_passes("plain", *(x.astype(np.float32) for x in inputs), *ranges))
    for x in inputs:
        x[:128] = x[256:] = np.nan  # Masking alone would not do: a weight of zero times NaN is NaN
    for result, right in zip(both_passes(kernel, *inputs, *ranges), expected, strict=True):
        np.testing.assert_allclose(np.float32(result[128:256]), right[128:256], atol=0.06, equal_nan=False)


def test_the_detector_catches_a_buffer_released_before_its_product_ends(monkeypatch, races):
    ring = importlib.import_module("hotspa_jax.pallas.mosaic.pipeline").Ring
    wait, release = ring.wait, ring.release
    monkeypatch.setattr(ring, "wait", lambda self, step: (wait(self, step), release(self, step))[0])
    monkeypatch.setattr(ring, "release", lambda self, step: None)
    q, k, v, _ = random_inputs(1, 260, 1, 1, 64, "bfloat16")
    forward = jax.jit(functools.partial(KERNELS["mosaic-interpret"].forward))
    try:
        jax.block_until_ready(forward(q, k, v, np.int32([0]), np.int32([259])))
    except jax.errors.JaxRuntimeError as error:  # From JAX 0.12 a race raises, and must not reach the next test
        importlib.import_module("jax._src.dispatch").runtime_tokens.clear()
        importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks").reset_gpu_interpret_mode_state()
        assert "RACE DETECTED" in str(error)
    else:
        assert races() == [True]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_dim"), [("bfloat16", 128), ("bfloat16", 64), ("float16", 80)])
def test_a_full_gpu_again_and_again(dtype, head_dim):
    assert choose_kernel("mosaic", jax.devices()[0], dtype, 32, 8, head_dim) == "mosaic"
    inputs, ranges = random_inputs(4096, 4096, 32, 8, head_dim, dtype), packed(3000, 1, 95, 1000)
    assert_matches_plain("mosaic", inputs, ranges)
    inputs = jax.device_put([*inputs, *ranges])
    out, dq, dk, dv = both_passes("mosaic", *inputs)
    for _ in range(100):  # A race shows as a result that changes. Only dq's last bit may.
        new_out, new_dq, new_dk, new_dv = both_passes("mosaic", *inputs)
        assert (new_out == out).all() and (new_dk == dk).all() and (new_dv == dv).all()
        assert abs(new_dq - dq).max() <= abs(dq).max() / 64


@pytest.mark.gpu
def test_in_a_loop_and_a_checkpoint_dq_starts_from_zero_each_time():
    (q, k, v, d_out), ranges = random_inputs(260, 260, 4, 2, 128, "bfloat16"), packed(60, 200)

    def total(function, q):
        gradient = jax.grad(jax.checkpoint(lambda q: (function(q, k, v, *ranges) * d_out).astype("f4").sum()))
        return jax.lax.map(gradient, jax.numpy.stack([q, -q, q])).astype("f4")

    ours, expected = (
        jax.jit(total, static_argnums=0)(f, q) for f in (functools.partial(attend, kernel="mosaic"), plain)
    )
    np.testing.assert_allclose(ours, expected, atol=0.1)
