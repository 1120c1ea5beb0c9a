"""The arrays in which a master weight, or a tensor of the optimizer's state, lies at home.

There is one on all devices, or one on each stage's. JAX splits an array only evenly, so each is padded at its ends.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from hotspa_jax.meshes.layouts import FP32, WeightSpec, home_spec
from hotspa_jax.meshes.placement import Placement, factor_mesh
from hotspa_jax.meshes.stages import AnyPlacement
from hotspa_jax.reshard.buffers import tile_counts
from hotspa_jax.reshard.layout import Boxes, Layout
from hotspa_jax.reshard.parts import Part, from_parts, parts_of

Index = tuple[slice, ...]
Value = Any  # an array or, with several stages, a tuple with an array or None for each


class Tile(NamedTuple):
    """The box of a tensor that one device holds, from the origin of its buffer."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def in_tensor(self) -> Index:
        return tuple(slice(start, start + size) for start, size in zip(self.starts, self.sizes, strict=True))

    @property
    def in_buffer(self) -> Index:
        return tuple(map(slice, self.sizes))


@dataclasses.dataclass(frozen=True)
class HomeArray:
    """What one mesh keeps of a tensor: all of it, or some layers."""

    shape: tuple[int, ...]  # without padding
    dtype: np.dtype
    sharding: NamedSharding
    devices: tuple[int, ...]  # their numbers in the job, in the mesh's order
    first_layer: int = 0
    multiple: int = 1  # of which a tile's size is, in any dimension that is split

    @functools.cached_property
    def like(self) -> jax.ShapeDtypeStruct:
        counts = tile_counts(self.sharding, len(self.shape))
        padded = [
            size + -size % (n * self.multiple) if n > 1 else size for size, n in zip(self.shape, counts, strict=True)
        ]
        return jax.ShapeDtypeStruct(padded, self.dtype, sharding=self.sharding)

    @property
    def buffer_shape(self) -> tuple[int, ...]:
        return self.sharding.shard_shape(self.like.shape)

    @property
    def buffer_bytes(self) -> int:
        return math.prod(self.buffer_shape) * self.dtype.itemsize

    @property
    def is_local(self) -> bool:
        """Whether this process has one of its devices."""
        return bool(self.sharding.addressable_devices)

    @property
    def part(self) -> Part:
        """The array as one end of a move."""
        starts = np.array([tile.starts for tile in self.tiles.values()])
        starts[:, 0] -= self.first_layer
        stops = starts + [tile.sizes for tile in self.tiles.values()]
        return Part(self.devices, Layout(self.shape, Boxes(starts, stops)), self.first_layer, self.sharding)

    @functools.cached_property
    def tiles(self) -> dict[jax.Device, Tile]:
        """In the mesh's order. One that lies wholly in the padding has a size of 0."""
        indices = self.sharding.devices_indices_map(self.like.shape)
        tiles = {}
        for device in self.sharding.mesh.devices.flat:
            bounds = [range(extent)[split] for extent, split in zip(self.shape, indices[device], strict=True)]
            starts = tuple(bound.start + (0 if dim else self.first_layer) for dim, bound in enumerate(bounds))
            tiles[device] = Tile(starts, tuple(map(len, bounds)))
        return tiles

    def fill(self, read: Callable[[Index], np.ndarray]) -> Array:
        """Make the array from boxes of the tensor. This process reads only its own devices', one at a time."""
        shards = []
        for device in self.sharding.mesh.local_devices:
            tile = self.tiles[device]
            if tile.sizes == self.buffer_shape:
                buffer = np.asarray(read(tile.in_tensor), self.dtype)
            else:
                buffer = np.zeros(self.buffer_shape, self.dtype)
                if all(tile.sizes):
                    buffer[tile.in_buffer] = read(tile.in_tensor)
            shards.append(jax.device_put(buffer, device))
        return jax.make_array_from_single_device_arrays(self.like.shape, self.sharding, shards)

    def pad(self, x: Array) -> Array:
        """Inside a program. There XLA splits a true shape into the same tiles, so this and `unpad` move nothing."""
        if self.shape == self.like.shape:
            return x
        widths = [(0, padded - true, 0) for true, padded in zip(self.shape, self.like.shape, strict=True)]
        return lax.pad(lax.with_sharding_constraint(x, self.sharding), np.zeros((), x.dtype), widths)

    def unpad(self, x: Array) -> Array:
        if self.shape == self.like.shape:
            return x
        return lax.with_sharding_constraint(x[tuple(map(slice, self.shape))], self.sharding)


@dataclasses.dataclass(frozen=True)
class HomeTensor:
    """A tensor's arrays: one, or one for each stage, with None where the stage keeps nothing of it.

    Its value is the bare array, or a tuple of that form which also has None for the stages of other processes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    arrays: tuple[HomeArray | None, ...]

    @classmethod
    def of(cls, weight: WeightSpec, home: AnyPlacement, devices: Sequence[jax.Device], dtype: np.dtype = FP32) -> Self:
        """A master weight, or a frozen one."""

        def array(kept: WeightSpec | None, inside: Placement, numbers: Sequence[int], first: int) -> HomeArray | None:
            if kept is None:
                return None
            sharding = NamedSharding(
                factor_mesh([devices[n] for n in numbers], inside.factors), home_spec(kept, inside)
            )
            return HomeArray(kept.shape, dtype, sharding, tuple(numbers), 0 if weight.ends else first)

        if isinstance(home, Placement):
            return cls(weight.shape, dtype, (array(weight, home, range(len(devices)), 0),))
        arrays = (
            array(stage.keeps(weight), stage.placement, stage.devices, stage.first_layer) for stage in home.stages
        )
        return cls(weight.shape, dtype, tuple(arrays))

    @classmethod
    def whole(cls, shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> Self:
        """One array, on a mesh of all the job's devices."""
        return cls(shape, dtype, (HomeArray(shape, dtype, sharding, tuple(range(sharding.mesh.size))),))

    @property
    def like(self) -> Value:
        return from_parts([array and array.like for array in self.arrays])

    @property
    def is_plain(self) -> bool:
        """Whether it is one array with no padding."""
        return len(self.arrays) == 1 and self.like.shape == self.shape

    @property
    def is_cut_by_layers(self) -> bool:
        """Whether stages keep different layers of it."""
        return any(array.first_layer for array in self.arrays if array)

    def local(self, value: Value) -> Iterator[tuple[HomeArray, Array]]:
        """The arrays that this process has a share of."""
        for array, entry in zip(self.arrays, parts_of(value), strict=True):
            if array and entry is not None:
                yield array, entry

    def fill(self, read: Callable[[Index], np.ndarray]) -> Value:
        return from_parts([array.fill(read) if array and array.is_local else None for array in self.arrays])
