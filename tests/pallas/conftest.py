import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """On a CPU these tests spend their time in the compiler, and next to none running."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
