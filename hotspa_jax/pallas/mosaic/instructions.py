"""The asynchronous instructions, and the only place where an interpreted kernel differs from a compiled one.

The interpreter cannot set an accumulator or add by TMA. Its wgmma also ends at once, unseen by the race
detector, whereas a real one reads shared memory until it is waited for. `Interpreted` makes up for all three.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from hotspa_jax.pallas.blocks import Ref

Product = Callable[[], Array]  # Call it to wait for the result


class TensorCores:
    """One warpgroup's products in flight, within one scope. They end in the order in which they start."""

    def __init__(self) -> None:
        self._started = 0

    def multiply(self, accumulator: Ref, a: Ref | Array, b: Ref) -> Product:
        """Start a @ b. Neither may change until the result is taken."""
        plgpu.wgmma(accumulator, a, b)
        self._started += 1
        place = self._started

        def result() -> Array:
            value = plgpu.wgmma_accumulator_load(accumulator, wait_n=self._started - place)
            return lax.optimization_barrier(value)  # To LLVM, nothing else ties these registers to the wait

        return result

    def multiply_add(self, accumulator: Ref, a: Array, b: Ref, total: Array) -> Product:
        """Start a @ b + total, with `a` in registers."""
        accumulator[...] = total
        return self.multiply(accumulator, a, b)

    @staticmethod
    def new_sum(shape: tuple[int, ...], writers: int) -> Ref:
        """Zeros in global memory for `add_to_sum`. The result is their sum over a new first axis."""
        return jax.new_ref(jnp.zeros((1, *shape), jnp.float32))

    @staticmethod
    def add_to_sum(source: Ref, total: Ref, index: tuple[Any, ...], writer: Array) -> None:
        """Start an atomic add from shared memory. A writer adds to each place at most once."""
        plgpu.copy_smem_to_gmem(source, total.at[0, *index], reduction_op="add")


class Interpreted(TensorCores):
    """Reads each operand when its product is waited for, so that releasing a buffer too early is a race."""

    def multiply(self, accumulator: Ref, a: Ref, b: Ref) -> Product:
        product = super().multiply(accumulator, a, b)

        def result() -> Array:
            _read(a, b)
            return product()

        return result

    def multiply_add(self, accumulator: Ref, a: Array, b: Ref, total: Array) -> Product:
        return lambda: total + jnp.dot(a, *_read(b), preferred_element_type=jnp.float32)

    @staticmethod
    def new_sum(shape: tuple[int, ...], writers: int) -> Ref:
        return jax.new_ref(jnp.zeros((writers, *shape), jnp.float32))

    @staticmethod
    def add_to_sum(source: Ref, total: Ref, index: tuple[Any, ...], writer: Array) -> None:
        plgpu.copy_smem_to_gmem(source, total.at[writer, *index])


def _read(*operands: Ref) -> list[Array]:
    values = [operand[...] for operand in operands]
    plgpu.commit_smem()  # The tensor cores' own reads need no fence before a copy overwrites them, but these do
    return values


def with_accumulators(*shapes: tuple[int, int]) -> Callable[[Callable[..., Any]], Any]:
    """Run the decorated function at once, on zeroed fp32 accumulators. It must take every result."""
    return lambda body: pl.run_scoped(body, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))
