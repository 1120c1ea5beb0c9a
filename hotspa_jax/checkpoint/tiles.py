"""A tensor's tiles on the host, and the grid of Zarr chunks in which they are stored.

Each process writes its own tiles to its own files, so no chunk may straddle two tiles.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hotspa_jax.meshes.home import HomeArray, HomeTensor, Index, Tile, Value
from hotspa_jax.primes import prime_factors
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.rehome import Rehome

CHUNK_BYTES = 2**24  # a reader with another layout reads whole chunks
# Chunks that are both this many and this small make a checkpoint slow to write and to read.
MANY_CHUNKS = 4096
SMALL_CHUNK_BYTES = 2**18
CHUNKS_PER_TILE = 8  # along the rows, where tiles are cut anew; more would need less padding


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk: tuple[int, ...]  # every tile of every process starts at a multiple of it


class DeviceTile(NamedTuple):
    tensor: StoredTensor
    tile: Tile
    data: jax.Array  # the device's whole buffer, with any padding


class HostTile(NamedTuple):
    tensor: StoredTensor
    box: Index
    data: np.ndarray


def own_tiles(name: str, value: Value, tensor: HomeTensor, hardware: Hardware) -> tuple[StoredTensor, list[DeviceTile]]:
    """How a tensor is stored, and the tiles that this process writes. Every process calls this."""
    if jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key):
        bits = jax.random.key_data(value)
        return own_tiles(name, bits, HomeTensor.whole(bits.shape, bits.dtype, value.sharding), hardware)
    if _has_small_chunks(tensor):  # stages of unequal width cut it at unrelated places
        aligned = _aligned(tensor)
        moved = {0: value}
        Rehome({0: tensor}, {0: aligned}, hardware)(moved)
        value = moved[0]
        tensor = aligned
    stored = StoredTensor(name, tensor.shape, np.dtype(tensor.dtype), _chunk(_grid(tensor), tensor.dtype.itemsize))
    writers = _writers(tensor)
    tiles = []
    for array, entry in tensor.local(value):
        for shard in entry.addressable_shards:
            if writers.get(array.tiles[shard.device]) == shard.device:
                tiles.append(DeviceTile(stored, array.tiles[shard.device], shard.data))
    return stored, tiles


def to_host(tiles: Sequence[DeviceTile]) -> list[HostTile]:
    """On a CPU these are views of the devices' buffers, and XLA copies one that has a view rather than donate it."""
    # An array keeps its host copy for as long as it lives. So fetch through new arrays, which share the buffers.
    fetched = [jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x]) for _, _, x in tiles]
    for array in fetched:
        array.copy_to_host_async()
    return [
        HostTile(tensor, tile.in_tensor, np.asarray(np.asarray(array)[tile.in_buffer]))
        for (tensor, tile, _), array in zip(tiles, fetched, strict=True)
    ]


def _writers(tensor: HomeTensor) -> dict[Tile, jax.Device]:
    """Each tile that is not empty, and the first device that holds it."""
    writers: dict[Tile, jax.Device] = {}
    for array in filter(None, tensor.arrays):
        for device, tile in array.tiles.items():
            if all(tile.sizes):
                writers.setdefault(tile, device)
    return writers


def _grid(tensor: HomeTensor) -> tuple[int, ...]:
    """The largest chunks that straddle no two tiles."""
    tiles = _writers(tensor)
    return tuple(math.gcd(*(tile.starts[dim] for tile in tiles)) or extent for dim, extent in enumerate(tensor.shape))


def _chunk(grid: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Divide a cell of the grid down to `CHUNK_BYTES`. Leading dimensions go first, so that a chunk is contiguous."""
    chunk = list(grid)
    for dim, extent in enumerate(grid):
        for factor in prime_factors(extent):
            size = math.prod(chunk) * itemsize
            if size > CHUNK_BYTES and size // factor >= SMALL_CHUNK_BYTES:
                chunk[dim] //= factor
    return tuple(chunk)


def _has_small_chunks(tensor: HomeTensor) -> bool:
    if not tensor.is_cut_by_layers:
        return False
    chunk = math.prod(_grid(tensor))
    return chunk * tensor.dtype.itemsize < SMALL_CHUNK_BYTES and math.prod(tensor.shape) > MANY_CHUNKS * chunk


def _aligned(tensor: HomeTensor) -> HomeTensor:
    """A layout in which every stage cuts only a layer's rows, at multiples of one count."""
    widest = max(len(array.devices) for array in tensor.arrays if array)
    rows = max(tensor.shape[1] // (CHUNKS_PER_TILE * widest), 1)

    def by_rows(array: HomeArray) -> HomeArray:
        mesh = array.sharding.mesh
        return dataclasses.replace(array, sharding=NamedSharding(mesh, P(None, mesh.axis_names)), multiple=rows)

    return dataclasses.replace(tensor, arrays=tuple(array and by_rows(array) for array in tensor.arrays))
