"""The forms in which QLoRA holds a frozen matrix, [..., outputs, inputs]: codes, and the scales of blocks of inputs.

The values are those of bitsandbytes. A block lies inside one row of the whole matrix, wherever a strategy cuts that.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hotspa_jax.errors import InputError
from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.layouts import ROLES
from hotspa_jax.meshes.strategy import split_bounds

Kind = Literal["nf4", "int8"]
CODES = "weight_codes"  # how the names of the two arrays end, which take the place of a `weight`
SCALES = "weight_scales"
NF4_BLOCK = 64
# The NormalFloat levels of QLoRA (Dettmers et al., 2023, appendix E).
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)


@dataclasses.dataclass(frozen=True)
class Quantized:
    """The form of one matrix. NF4 has a scale for every 64 inputs and two codes to a byte; int8 one for each row."""

    kind: Kind
    shape: tuple[int, int]
    axes: tuple[str, str]

    @property
    def block(self) -> int:
        return NF4_BLOCK if self.kind == "nf4" else self.shape[1]

    @property
    def blocks(self) -> int:
        """In a row. The last may be short."""
        return -(-self.shape[1] // self.block)

    @property
    def pairs_rows(self) -> bool:
        """Whether a byte's two codes lie in neighbouring rows. They do where tp splits the inputs, so it parts none."""
        return self.kind == "nf4" and self.axes[1] in ROLES

    @property
    def axis_of_blocks(self) -> str:
        """With a short block, equal shares of the blocks are not those of the inputs, so nothing may split them."""
        return "blocks" if self.axes[1] in ROLES and self.shape[1] % self.block else self.axes[1]

    def encode(self, matrix: Array) -> tuple[Array, Array]:
        """Whole rows -> their codes and scales"""
        inputs = self.shape[1]
        blocks = _padded(matrix.astype(jnp.float32), -1, self.block).reshape(*matrix.shape[:-1], self.blocks, -1)
        scales = jnp.abs(blocks).max(axis=-1)
        inverse = jnp.where(scales == 0, 0, 1 / scales)[..., None]
        if self.kind == "int8":
            return jnp.round(blocks * (inverse * 127)).reshape(matrix.shape).astype(jnp.int8), scales
        scaled = (blocks * inverse).reshape(*matrix.shape[:-1], -1)[..., :inputs]
        middles = (NF4_LEVELS[:-1] + NF4_LEVELS[1:]) / 2
        codes = jnp.asarray(sum((scaled > middle).astype(jnp.uint8) for middle in middles))
        if self.pairs_rows:
            codes = _padded(codes, -2, 2)
            return codes[..., 0::2, :] << 4 | codes[..., 1::2, :], scales
        codes = _padded(codes, -1, 2)
        return codes[..., 0::2] << 4 | codes[..., 1::2], scales

    def decode(self, codes: Array, scales: Array, tp: Group) -> Array:
        """A tensor shard's codes and scales -> its part of the matrix, in fp32"""
        if self.kind == "int8":
            return codes * scales * np.float32(1 / 127)
        dim = -2 if self.pairs_rows else -1
        shape = list(codes.shape)
        shape[dim] *= 2
        indices = jnp.stack([codes >> 4, codes & 15], axis=dim).reshape(shape)
        indices = indices[..., : self.shape[0], :] if self.pairs_rows else indices[..., : self.shape[1]]
        levels = jnp.asarray(NF4_LEVELS).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return levels * self._scale_of_each(scales, levels.shape[-1], tp)

    def _scale_of_each(self, scales: Array, width: int, tp: Group) -> Array:
        """Tensor shards that cut a block each have all the scales. Padding takes a scale of zero."""
        if width == self.shape[1] or scales.shape[-1] < self.blocks:
            return jnp.repeat(scales, self.block, axis=-1)[..., :width]
        bounds = jnp.asarray(split_bounds(self.shape[1], tp.size), jnp.int32)
        columns = bounds[tp.rank] + jnp.arange(width)
        return jnp.where(columns < bounds[tp.rank + 1], jnp.take(scales, columns // self.block, -1, mode="clip"), 0)


def weights_in(name: str, shape: Sequence[int], dtype: object) -> int:
    """How many of the model's weights an array stands for. Scales are none, and a byte of NF4 is two."""
    if name.endswith(SCALES):
        return 0
    return math.prod(shape) * (2 if name.endswith(CODES) and dtype == "uint8" else 1)


def on_host(compiled: Callable[..., Any], *arguments: Any) -> Any:
    """Call a jitted function on the CPU, which leaves the GPUs' memory alone and rounds alike on every machine."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        problem = "weights are quantized on the CPU, but JAX has already started without it"
        raise InputError(f"{problem}; create the Trainer before using JAX, or add cpu to JAX_PLATFORMS") from None
    with jax.default_device(cpu):
        return jax.device_get(compiled(*arguments))


def _padded(x: Array, dim: int, multiple: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[dim] = 0, -x.shape[dim] % multiple
    return jnp.pad(x, widths)
