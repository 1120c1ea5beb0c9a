"""Writes and reads sharded arrays with TensorStore, on a disk or in a bucket. No other module here knows it.

The layout is Orbax's, so its users can load a checkpoint too. Each array is a Zarr array in an OCDBT database, which
packs many chunks into few files. Each process writes a database of its own, and one index then joins them.
"""

import functools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from hotspa_jax import storage
from hotspa_jax.checkpoint.tiles import HostTile, StoredTensor
from hotspa_jax.errors import InputError
from hotspa_jax.meshes.home import HomeTensor, Index
from hotspa_jax.storage import Location

INDEX = "manifest.ocdbt"  # of all processes' arrays
FILE_BYTES = 2**26  # small enough that a save sends many at once
INDEX_CACHE_BYTES = 2**27
DATABASE = {"manifest_kind": "single", "max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]  # weights hardly compress


def named(tree: Any) -> dict[str, Any]:
    """Flatten a tree by name, so that any optimizer's node types can be stored. Empty arrays are left out."""
    return {name_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree) if math.prod(leaf.shape)}


def name_of(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def describe(tree: Any) -> dict[str, str]:
    """Each array's type and shape, by the name that it is stored under."""
    return {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in named(tree).items()}


def require_usable(folder: Location) -> None:
    """TensorStore takes a backslash for a slash, so it would put the arrays in another folder."""
    if "\\" in str(folder.resolve()):
        raise InputError(f"output_dir: checkpoints cannot lie under a path with a backslash, as {folder.resolve()} is")


def share_of(process: int) -> str:
    """The subfolder in which a process writes."""
    return f"ocdbt.process_{process}"


class Writer:
    """Writes one process's tiles under `folder`."""

    def __init__(self, folder: Location, process: int) -> None:
        self._database = _database(folder / share_of(process)) | {"target_data_file_size": FILE_BYTES}
        self._context = storage.tensor_context(folder)

    def write(self, tiles: Sequence[HostTile]) -> None:
        """Returns once they are stored."""
        transaction = ts.Transaction()
        shared = {"context": self._context, "transaction": transaction}
        specs = {tile.tensor: _spec(self._database, tile.tensor) for tile in tiles}
        opened = {tensor: ts.open(spec, open=True, assume_metadata=True, **shared) for tensor, spec in specs.items()}
        writes = [
            opened[tile.tensor].result()[tile.box].write(tile.data, can_reference_source_data_indefinitely=True)
            for tile in tiles
        ]
        for write in writes:
            write.result()
        transaction.commit_sync()


def join(folder: Location, tensors: Iterable[StoredTensor], processes: Iterable[int]) -> None:
    """Write the index of what these processes have written, and the arrays' descriptions. No array's data moves."""
    context = storage.tensor_context(folder)
    transaction = ts.Transaction(atomic=True)
    whole = ts.KvStore.open(_database(folder), context=context).result().with_transaction(transaction)
    shares = [ts.KvStore.open(_database(folder / share_of(process)), context=context) for process in processes]
    for copy in [share.result().experimental_copy_range_to(whole) for share in shares]:
        copy.result()
    tensors = list(tensors)
    for tensor in tensors:
        description = _description(tensor) | {"zarr_format": 3, "node_type": "array"}
        whole[f"{tensor.name}/zarr.json"] = json.dumps(description)
    transaction.commit_sync()
    (folder / "_METADATA").write_text(json.dumps(_for_orbax(tensors)))


class Reader:
    """The arrays under a folder. A process reads its own shards, and waits for no other."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._context = storage.tensor_context(folder, {"cache_pool#index": {"total_bytes_limit": INDEX_CACHE_BYTES}})
        self._opened: dict[str, Any] = {}

    def read(self, name: str, like: jax.ShapeDtypeStruct | HomeTensor) -> Any:
        """The array, laid out as `like` and cast to its type."""
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return self._read_keys(name, like.like if isinstance(like, HomeTensor) else like)

        @functools.lru_cache(maxsize=1)  # neighbouring devices may hold the same box
        def box(bounds: tuple[tuple[int, int], ...]) -> np.ndarray:
            return self.box(name, tuple(slice(*bound) for bound in bounds)).astype(like.dtype, copy=False)

        def read(index: Any) -> np.ndarray:
            if not math.prod(like.shape):
                return np.empty(like.shape, like.dtype)[index]
            return box(tuple(part.indices(extent)[:2] for part, extent in zip(index, like.shape, strict=True)))

        if isinstance(like, HomeTensor):
            return like.fill(read)
        return jax.make_array_from_callback(like.shape, like.sharding, read, like.dtype)

    def box(self, name: str, index: Index) -> np.ndarray:
        """A part of an array on the host, in its stored type."""
        try:
            if name not in self._opened:
                database = _database(self._folder) | {"cache_pool": "cache_pool#index", "path": f"{name}/"}
                del database["config"]
                spec = {"driver": "zarr3", "kvstore": database, "fill_missing_data_reads": False}
                opening = ts.open(spec, read=True, context=self._context, recheck_cached=False)
                self._opened[name] = opening.result()
            return self._opened[name][index].read().result()
        except ValueError as error:  # TensorStore's one kind of error
            storage.raise_if_store_failed(self._folder, error)
            raise InputError(
                f"cannot read {name} in {self._folder} ({storage.tensor_error(error):.300}); "
                "if that checkpoint is damaged, remove it, and the one before is used"
            ) from None

    def _read_keys(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        """Random keys are stored as their bits."""
        kinds = []
        jax.eval_shape(lambda keys: kinds.append(jax.random.key_impl(keys)), like)
        shape = jax.eval_shape(jax.random.key_data, like).shape
        bits = self.read(name, jax.ShapeDtypeStruct(shape, np.uint32, sharding=like.sharding))
        return jax.random.wrap_key_data(bits, impl=kinds[0])


def read(like: Any, reader: Reader, elsewhere: Mapping[str, Reader] | None = None) -> Any:
    """The tree that `like` describes with ShapeDtypeStructs or HomeTensors. Some names may have another reader."""

    def fill(keys: Any, leaf: jax.ShapeDtypeStruct | HomeTensor) -> Any:
        name = name_of(keys)
        return (elsewhere or {}).get(name, reader).read(name, leaf)

    with jax.set_mesh(None):  # the caller's mesh is not ours
        return jax.tree.map_with_path(fill, like)


def _database(folder: Location) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": storage.kvstore(folder), "config": DATABASE}


def _spec(database: dict[str, Any], tensor: StoredTensor) -> dict[str, Any]:
    return {
        "driver": "zarr3",
        "kvstore": database | {"path": f"{tensor.name}/"},
        "metadata": _description(tensor),
        "store_data_equal_to_fill_value": True,  # or a lost chunk would read as zeros
    }


def _description(tensor: StoredTensor) -> dict[str, Any]:
    return {
        "shape": list(tensor.shape),
        "data_type": tensor.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(tensor.chunk)}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": [0, 0] if tensor.dtype.kind == "c" else np.zeros((), tensor.dtype).item(),
        "codecs": CODECS,
    }


def _for_orbax(tensors: Iterable[StoredTensor]) -> dict[str, Any]:
    """Tells Orbax that the arrays are one flat dictionary. Nothing here reads it."""
    value = {"value_type": "jax.Array", "skip_deserialize": False}
    tree = {
        str((tensor.name,)): {"key_metadata": [{"key": tensor.name, "key_type": 2}], "value_metadata": value}
        for tensor in tensors
    }
    return {"tree_metadata": tree, "use_ocdbt": True, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
