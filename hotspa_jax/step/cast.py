"""The cast from the master weights under `compress`: it prunes and rounds the layers' matrices, where they lie at home.

The buckets see only the result, and its gradient goes to the master weights as it is: the straight-through estimator.
"""

import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Compiled

from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.meshes.home import HomeArray, Value
from hotspa_jax.model.compression import LARGEST_KEY, PATTERN, by_groups, group_size, prune_smallest, pruned_count
from hotspa_jax.model.decoder import Weights
from hotspa_jax.reshard.buffers import keep_in_order
from hotspa_jax.reshard.parts import from_parts, parts_of
from hotspa_jax.step.spec import StepSpec

AxisNames = tuple[str, ...]


class Cast:
    """A program for each mesh of the home. Without `compress` there is none, and the switch from home casts."""

    def __init__(self, spec: StepSpec) -> None:
        self._spec = spec
        self._tensors = {name: spec.home_tensors[name] for name, own in spec.route.weights.items() if own.compressed}
        stages = zip(*(tensor.arrays for tensor in self._tensors.values()), strict=True)
        self._stages = [dict(zip(self._tensors, filter(None, arrays), strict=True)) for arrays in stages]
        self._programs: dict[int, Compiled] = {}

    def compile(self) -> None:
        for number, arrays in enumerate(self._stages):
            if number not in self._programs and self._spec.hardware.runs(_any(arrays).devices):
                self._programs[number] = self._compile(arrays)

    def __call__(self, master: Mapping[str, Value], done: int, steps: int) -> dict[str, Value]:
        """The weights that leave home after `done` of the run's `steps`, in the home layout."""
        if (settings := self._spec.model.compress) is None:
            return dict(master)
        self.compile()
        share = settings.share_after(done, steps)
        counts = {name: np.int32(pruned_count(share, tensor.shape)) for name, tensor in self._tensors.items()}
        stages: list[Weights] = [{} for _ in self._stages]
        for number, program in self._programs.items():
            stages[number] = program({name: parts_of(master[name])[number] for name in self._tensors}, counts)
            keep_in_order(stages[number])
        return dict(master) | {name: from_parts([own.get(name) for own in stages]) for name in self._tensors}

    def program_on(self, device: int) -> Compiled | None:
        return next((own for n, own in self._programs.items() if device in _any(self._stages[n]).devices), None)

    def _compile(self, arrays: Mapping[str, HomeArray]) -> Compiled:
        settings = self._spec.model.compress
        assert settings
        dtype = self._spec.route.dtype

        def cast(tiles: Weights, counts: dict[str, Array]) -> Weights:
            return {
                name: _compressed(tiles[name], counts[name], arrays[name], settings).astype(dtype) for name in tiles
            }

        mesh = _any(arrays).sharding.mesh
        specs = {name: array.sharding.spec for name, array in arrays.items()}
        run = jax.shard_map(cast, mesh=mesh, in_specs=(specs, jax.P()), out_specs=specs, check_vma=False)
        like = {name: array.like for name, array in arrays.items()}
        counts = dict.fromkeys(arrays, jax.ShapeDtypeStruct((), np.int32, sharding=jax.NamedSharding(mesh, jax.P())))
        shardings = {name: array.sharding for name, array in arrays.items()}
        return jax.jit(run, out_shardings=shardings).lower(like, counts).compile()


def _compressed(tile: Array, count: Array, array: HomeArray, settings: CompressConfig) -> Array:
    """One device's tile of a stack, [..., outputs/n, inputs/m], as if it had been compressed with all the others."""
    tile = tile.astype(jnp.float32)
    *_, over_outputs, over_inputs = _axes_by_dimension(array)
    inputs = array.shape[-1]
    if isinstance(settings.sparsity, float):
        places = _places(tile, array.shape, over_outputs, over_inputs)
        tile = prune_smallest(tile, count, places, functools.partial(lax.psum, axis_name=over_outputs + over_inputs))
    compress = functools.partial(by_groups, settings=settings, inputs=inputs)
    unit = math.lcm(group_size(settings, inputs) if settings.bits else 1, PATTERN if settings.sparsity == "2:4" else 1)
    if tile.shape[-1] % unit == 0:
        return compress(tile)
    return _on_whole_rows(compress, tile, inputs, over_inputs)


def _on_whole_rows(change: Callable[[Array], Array], tile: Array, inputs: int, axes: AxisNames) -> Array:
    """Where tiles cut a group, their devices trade parts of rows for whole ones, and back."""
    rows, width = tile.shape[-2:]
    shards = lax.axis_size(axes)
    leading = [(0, 0)] * (tile.ndim - 2)
    tile = jnp.pad(tile, [*leading, (0, -rows % shards), (0, 0)])
    whole = lax.all_to_all(tile, axes, split_axis=tile.ndim - 2, concat_axis=tile.ndim - 1, tiled=True)
    whole = jnp.pad(change(whole[..., :inputs]), [*leading, (0, 0), (0, shards * width - inputs)])
    return lax.all_to_all(whole, axes, split_axis=tile.ndim - 1, concat_axis=tile.ndim - 2, tiled=True)[..., :rows, :]


def _places(tile: Array, shape: tuple[int, ...], over_outputs: AxisNames, over_inputs: AxisNames) -> Array:
    """[outputs/n, inputs/m]: each element's number in the whole matrix."""

    def own(axes: AxisNames, size: int) -> Array:
        return (lax.axis_index(axes) if axes else 0) * size + jnp.arange(size)

    rows = own(over_outputs, tile.shape[-2])[:, None]
    columns = own(over_inputs, tile.shape[-1])
    return jnp.where((rows < shape[-2]) & (columns < shape[-1]), rows * shape[-1] + columns, LARGEST_KEY)


def _axes_by_dimension(array: HomeArray) -> list[AxisNames]:
    return [(names,) if isinstance(names, str) else tuple(names or ()) for names in array.sharding.spec]


def _any(arrays: Mapping[str, HomeArray]) -> HomeArray:
    return next(iter(arrays.values()))
