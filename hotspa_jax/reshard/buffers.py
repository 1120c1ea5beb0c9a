"""Buffers: one array for each device, handled as a single JAX array that stacks them on dimension 0."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from hotspa_jax.reshard.layout import Layout

AXIS = "devices"


def flat_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def abstract_buffers(shape: Sequence[int], dtype: DTypeLike, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """Describes buffers of `shape` on every device of `mesh`."""
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    return jax.ShapeDtypeStruct((mesh.size * shape[0], *shape[1:]), dtype, sharding=sharding)


def abstract_end(layout: Layout, dtype: DTypeLike, sharding: Sharding | None, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """Describes a global array under `sharding` or, without one, buffers."""
    if sharding is None:
        return abstract_buffers(layout.buffer_shape, dtype, mesh)
    return jax.ShapeDtypeStruct(layout.shape, dtype, sharding=sharding)


def view_as(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """The same memory on the same devices under another global shape and sharding. Nothing is copied."""
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards, dtype=array.dtype)
