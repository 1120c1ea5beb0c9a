"""The choice of kernel, with a stand-in for the GPU and the interpreter in Triton's place."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from hotspa_jax.errors import InputError
from hotspa_jax.pallas import kernels
from hotspa_jax.pallas.kernels import KERNELS, choose_kernel

PORTABLE = KERNELS["portable"]


@dataclasses.dataclass(frozen=True)
class Gpu:
    compute_capability: str = "8.0"
    device_kind: str = "a stand-in"
    platform: str = "gpu"


@pytest.fixture
def choose(monkeypatch):
    """Chooses for a stand-in GPU. Its check runs on the CPU, and is recorded in `choose.checks`."""
    real_check = kernels._kernel_fault

    def check_on_cpu(kernel, _, *case):
        choose.checks.append(case)
        return real_check(kernel, jax.devices("cpu")[0], *case)

    def choose(name, triton, dtype="float32", capability="8.0"):
        monkeypatch.setitem(KERNELS, "triton", triton)
        return choose_kernel(name, Gpu(capability), dtype, 2, 1, 8)

    choose.checks = []
    monkeypatch.setattr(kernels, "_kernel_fault", check_on_cpu)
    yield choose
    kernels._triton_fault.cache_clear()
    kernels._warn_once.cache_clear()


def test_a_cpu_gets_the_portable_path_and_refuses_triton(caplog):
    case = (jax.devices("cpu")[0], "bfloat16", 4, 2, 64)
    assert choose_kernel("auto", *case) == choose_kernel("portable", *case) == "portable"
    assert not caplog.records
    with pytest.raises(InputError, match=r"needs an NVIDIA GPU .* the device is cpu"):
        choose_kernel("triton", *case)


@pytest.mark.parametrize("capability", ["7.5", "gfx942"])
def test_other_gpus_fall_back_unchecked(choose, caplog, capability):
    assert choose("auto", PORTABLE, capability=capability) == "portable"
    assert capability in caplog.text
    assert not choose.checks


def test_a_right_kernel_is_checked_once_even_from_inside_jit_and_shard_map(choose, caplog):
    chosen, interpreted = [], KERNELS["triton-interpret"]

    @jax.jit
    @jax.shard_map(mesh=Mesh(jax.devices()[:2], "dp"), in_specs=P("dp"), out_specs=P("dp"))
    def step(x):
        chosen.extend(choose(name, interpreted, "bfloat16", "10.0") for name in ("auto", "triton"))
        return x

    step.trace(jnp.zeros(2))
    assert chosen == ["triton", "triton"]
    assert choose.checks == [(jnp.bfloat16, 2, 1, 8)]
    assert not caplog.records


def leaks_between_documents(q, k, v, first, last):
    return PORTABLE.forward(q, k, v, jnp.maximum(first - 1, 0), last)


def rounds_like_tf32(q, *rest):
    return PORTABLE.forward(jax.lax.reduce_precision(q, exponent_bits=8, mantissa_bits=10), *rest)


def gives_one_nan(*arguments):
    dq, dk, dv = PORTABLE.backward(*arguments)
    return dq, dk, dv.at[-1, 0, 0].set(jnp.nan)


def does_not_compile(*_):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("broken", "dtype", "cause"),
    [
        (PORTABLE._replace(forward=leaks_between_documents), "bfloat16", "its output is off"),
        (PORTABLE._replace(forward=rounds_like_tf32), "float32", "its output is off"),
        (PORTABLE._replace(backward=gives_one_nan), "float32", "its dv is off by nan"),
        (PORTABLE._replace(backward=does_not_compile), "float32", "RuntimeError: out of shared memory"),
    ],
)
def test_a_broken_kernel_is_caught(choose, caplog, broken, dtype, cause):
    assert choose("auto", broken, dtype) == "portable"
    (warning,) = caplog.records
    assert (warning.name, warning.levelname) == ("hotspa_jax", "WARNING")
    assert cause in warning.message
    with pytest.raises(InputError, match=cause):
        choose("triton", broken, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_triton_passes_its_check_on_a_real_gpu(dtype):
    assert choose_kernel("triton", jax.local_devices()[0], dtype, 32, 8, 128) == "triton"
