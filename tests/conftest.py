import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

if not os.environ.get("JAX_PLATFORMS"):  # JAX_PLATFORMS=cuda,cpu runs the tests marked gpu
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
# The tests' programs are tiny, so compiling them takes far longer than running them. Subprocesses inherit this.
if jax.config.jax_platforms == "cpu":
    os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"

pytest_plugins = ["tests.runs", "tests.buckets"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each compiled program maps memory for its code, and Linux allows a process 65,530 mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        from hotspa_jax.reshard import program, slabs, trees
        from hotspa_jax.step import exchange

        for module in program, slabs, trees, exchange:  # whose caches hold compiled programs
            for function in vars(module).values():
                if hasattr(function, "cache_clear"):
                    function.cache_clear()
        jax.clear_caches()
        gc.collect()
