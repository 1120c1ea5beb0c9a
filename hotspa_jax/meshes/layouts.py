"""The sharding plan: from a weight's logical axes to its layout under a placement, and at home."""

import dataclasses
import functools

import numpy as np
from jax.sharding import PartitionSpec

from hotspa_jax.meshes.placement import Axes, Placement, axis_names
from hotspa_jax.reshard.layout import Layout

ROLES = {"layers": "pp", "heads": "tp", "kv_heads": "tp", "mlp": "tp", "vocab": "tp"}


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # a logical name for each dimension
    head_dim: int = 1  # an axis of heads is split between heads only
    ends: tuple[str, ...] = ()  # outside the layers: the ends of a pipeline that use it, "first" or "last"


def split_bounds(count: int, parts: int) -> np.ndarray:
    """[parts + 1] bounds of nearly equal parts. Those of a multiple of `parts` include these, so they nest."""
    return -(-count * np.arange(parts + 1) // parts)


@functools.lru_cache(maxsize=4096)
def working_layout(weight: WeightSpec, placement: Placement) -> Layout:
    """Where a weight, and its unreduced gradient, lie while a strategy runs."""
    starts, stops = [], []
    for extent, name in zip(weight.shape, weight.axes, strict=True):
        axes = _axes_of(name, placement)
        parts, rank = placement.size(axes), placement.ranks(axes)
        unit = weight.head_dim if name in ("heads", "kv_heads") else 1
        count = extent // unit
        if name == "kv_heads" and parts > count:  # shards share a key-value head
            parts, rank = count, rank * count // parts
        bounds = split_bounds(count, parts) * unit
        starts.append(bounds[rank])
        stops.append(bounds[rank + 1])
    layout = Layout(weight.shape, np.stack(starts, axis=1), np.stack(stops, axis=1))
    if not weight.ends:
        return layout
    stage = placement.ranks(placement.pp)
    from_end = {"first": stage, "last": placement.size(placement.pp) - 1 - stage}
    return layout.held_by(np.min([from_end[end] for end in weight.ends], axis=0) < placement.end_stages)


def home_spec(weight: WeightSpec, inside: Placement) -> PartitionSpec:
    """The split of a master weight and its optimizer state."""
    return PartitionSpec(*(axis_names(axes) or None for axes in _home_axes(weight, inside)))


@functools.lru_cache(maxsize=4096)
def home_layout(weight: WeightSpec, inside: Placement) -> Layout:
    dims = _home_axes(weight, inside)
    sizes = np.array(weight.shape) // [inside.size(axes) for axes in dims]
    starts = np.stack([inside.ranks(axes) for axes in dims], axis=1) * sizes
    return Layout(weight.shape, starts, starts + sizes)


def _home_axes(weight: WeightSpec, inside: Placement) -> list[Axes]:
    """Split evenly over every factor that divides a dimension, and inside the placement's boxes if it can."""
    dims: list[Axes] = [() for _ in weight.shape]

    def divides(dim: int, axis: int) -> bool:
        return weight.shape[dim] % inside.size((*dims[dim], axis)) == 0

    for dim, name in enumerate(weight.axes):
        for axis in _axes_of(name, inside):
            if not divides(dim, axis):
                break
            dims[dim] += (axis,)
    # Layers go last: what is split between stages at home must cross to any strategy with other stages.
    preferred = sorted(range(len(dims)), key=lambda dim: weight.axes[dim] == "layers")
    for axis in range(len(inside.factors)):
        dim = next((dim for dim in preferred if divides(dim, axis)), None)
        if dim is not None and not any(axis in axes for axes in dims):
            dims[dim] += (axis,)
    return dims


def _axes_of(name: str, placement: Placement) -> Axes:
    return getattr(placement, ROLES[name]) if name in ROLES else ()
