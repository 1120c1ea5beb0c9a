"""The sharding rules: from a weight's logical axes to its layout under a placement, and at home."""

import dataclasses
import functools
import math
from collections.abc import Collection

import numpy as np
from jax.sharding import PartitionSpec

from hotspa_jax.meshes.placement import Axes, Placement, axis_names
from hotspa_jax.meshes.strategy import OwnSplit, split_bounds
from hotspa_jax.reshard.layout import Boxes, Layout

ROLES = {"layers": "pp", "heads": "tp", "kv_heads": "tp", "mlp": "tp", "vocab": "tp", "experts": "ep"}
# Padding at home, as a share of a dimension: what is too little to decide between dimensions, and the most that is
# worth it for tiles that follow the placement's.
SLIGHT_WASTE = 1 / 64
NESTED_WASTE = 1 / 8

FP32 = np.dtype(np.float32)

Splits = tuple[tuple[int, Axes], ...]  # dimensions, each with the axes that split it


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # a logical name for each dimension
    head_dim: int = 1  # an axis of heads is split between heads only
    ends: tuple[str, ...] = ()  # outside the layers: the ends of a pipeline that use it, "first" or "last"
    trained: bool = True  # or frozen, with no gradient, no optimizer state and no fp32 master
    tensor: str = ""  # its name in a `ds_parallel_config`, if it has one
    split: OwnSplit | None = None  # on a stage that keeps it as such a file says; the home layout ignores it
    dtype: np.dtype | None = None  # of a quantized matrix's codes or scales, which the run's precision does not change
    counts_blocks: bool = False  # in its last dimension, as those scales do; tp splits it only into equal shares
    compressed: bool = False  # whether the cast from home rounds or prunes it

    def working_dtype(self, precision: np.dtype) -> np.dtype:
        return precision if self.dtype is None else self.dtype

    def home_dtype(self, precision: np.dtype) -> np.dtype:
        return FP32 if self.trained else self.working_dtype(precision)

    def leaving_dtype(self, precision: np.dtype) -> np.dtype:
        """The type in which a switch finds it at home. A compressed matrix has been cast by then."""
        return precision if self.compressed else self.home_dtype(precision)

    @property
    def fsdp_dim(self) -> int | None:
        """The dimension that fsdp splits: the first of a layer's matrix, so that its shards join with no transpose.

        Vectors are too small to repay a collective. The embedding and the head stay whole, because a row needs them
        at its peak of memory anyway, and has no other work to hide their traffic behind.
        """
        if self.ends or len(self.shape) < 3 or "embed" not in self.axes:
            return None
        if self.axes[1] == "experts":  # which may be fewer than the shards
            return 2
        return 1 if self.axes[1] in ROLES else self.axes.index("embed")

    def fsdp_axes(self, placement: Placement) -> Axes:
        """Those that split `fsdp_dim`. Devices that have different experts have nothing to gather from each other."""
        return tuple(axis for axis in placement.fsdp if "experts" not in self.axes or axis not in placement.ep)


@functools.lru_cache(maxsize=4096)
def working_layout(weight: WeightSpec, placement: Placement) -> Layout:
    """Where a weight, and its unreduced gradient, lie while a strategy runs."""
    if weight.split is None:
        return compute_layout(weight, placement)
    layers = [] if weight.ends else [1]
    parts = [*layers, *weight.split.parts]
    held = np.pad(weight.split.held, ((0, 0), (len(layers), 0)))  # [devices, dimensions]
    bounds = list(map(split_bounds, weight.shape, parts))
    starts, stops = (np.stack([own[held[:, dim] + end] for dim, own in enumerate(bounds)], axis=1) for end in (0, 1))
    return Layout(weight.shape, Boxes(starts, stops))


def compute_layout(weight: WeightSpec, placement: Placement) -> Layout:
    """The layout that a strategy's degrees give a weight."""
    stage = placement.ranks(placement.pp)
    stages = placement.size(placement.pp)
    from_end = {"first": stage, "last": stages - 1 - stage}
    distances = [from_end[end] for end in weight.ends] or [np.zeros_like(stage)]  # every stage holds layers
    holders = np.min(distances, axis=0) < placement.end_stages
    boxes = []
    for virtual_stage in range(len(placement.virtual_stages) if "layers" in weight.axes else 1):
        ranges = [_range(weight, dim, placement, virtual_stage) for dim in range(len(weight.shape))]
        boxes.append(Boxes(*np.stack(ranges, axis=-1)).held_by(holders))
    return Layout(weight.shape, *boxes)


def _range(weight: WeightSpec, dim: int, placement: Placement, virtual_stage: int) -> np.ndarray:
    """[2, devices]: where each device's part of a dimension starts and stops."""
    extent = weight.shape[dim]
    name = weight.axes[dim]
    axes = _axes_of(name, placement)
    parts = placement.size(axes)
    rank = placement.ranks(axes)
    if name == "layers":
        bounds = np.cumsum([0, *np.ravel(placement.virtual_stages)])
        rank = virtual_stage * parts + rank
    elif name == "kv_heads" and parts > extent // weight.head_dim:  # shards share a head
        heads = extent // weight.head_dim
        bounds = split_bounds(extent, heads)
        rank = rank * heads // parts
    elif weight.counts_blocks and dim == len(weight.shape) - 1 and extent % parts:  # shards share blocks
        bounds = split_bounds(extent, 1)
        rank = 0 * rank
    else:
        bounds = split_bounds(extent, parts)
    start = bounds[rank]
    stop = bounds[rank + 1]
    if dim != weight.fsdp_dim:
        return np.stack([start, stop])
    # Any padding comes last, so that gathered shards are contiguous.
    width = -(-(stop - start).max() // placement.size(weight.fsdp_axes(placement)))
    first = start + placement.ranks(weight.fsdp_axes(placement)) * width
    return np.minimum(np.stack([first, first + width]), stop)


def home_spec(weight: WeightSpec, inside: Placement) -> PartitionSpec:
    """The split of a master weight and its optimizer state, which may need padding."""
    return _as_spec(_home_axes(weight, inside))


def dividing_spec(weight: WeightSpec, inside: Placement) -> PartitionSpec:
    """The split of a weight that may have no padding. It has copies along any factor that divides no dimension."""
    return _as_spec(_dividing_axes(weight, inside))


@functools.lru_cache(maxsize=4096)
def home_layout(weight: WeightSpec, inside: Placement) -> Layout:
    """Tiles of one size, with no copies. Those at a dimension's end may be cut short, or empty."""
    dims = _home_axes(weight, inside)
    sizes = -(-np.array(weight.shape) // [inside.size(axes) for axes in dims])
    starts = np.stack([inside.ranks(axes) for axes in dims], axis=1) * sizes
    return Layout(weight.shape, Boxes(starts, np.minimum(starts + sizes, weight.shape)))


def home_splits(weight: WeightSpec, home: Placement, placement: Placement) -> Splits:
    """How the devices that work on one box of a layer's matrix share it out at home: equally, and all of it.

    Empty for other weights, and where the layouts do not nest so.
    """
    splits = []
    for dim, (name, axes) in enumerate(zip(weight.axes, _home_axes(weight, home), strict=True)):
        working = _axes_of(name, placement)
        if axes[: len(working)] != working or (name == "layers" and axes):
            return ()
        if further := axes[len(working) :]:
            splits.append((dim, further))
    shards = math.prod(home.size(axes) for _, axes in splits)
    tp = placement.size(placement.tp)
    box = working_layout(weight, placement).buffer_size
    # Tensor shards that hold the same box have partial sums of it, which a reduction over the others would miss.
    is_shared_out = box * tp == math.prod(weight.shape) and shards * tp == math.prod(home.factors)
    is_whole = shards * home_layout(weight, home).buffer_size == box
    return tuple(splits) if weight.fsdp_dim is not None and shards > 1 and is_shared_out and is_whole else ()


def _home_axes(weight: WeightSpec, inside: Placement) -> list[Axes]:
    """Split over every factor: evenly where each divides a dimension, and otherwise with padding."""
    every = set(range(len(inside.factors)))
    dims = _dividing_axes(weight, inside)
    if not (uneven := every.difference(*dims)):
        return dims
    dims = _dividing_axes(weight, inside, padded=uneven)

    def drawbacks(dim: int, axis: int) -> tuple[float, ...]:
        waste = _waste(weight.shape[dim], inside.size((*dims[dim], axis)))
        # Padded tiles straddle the edges of the placement's boxes.
        straddles = bool(_working_axes(weight, dim, inside))
        is_last = dim == len(dims) - 1  # along which 8-bit Adam has its blocks
        return max(waste, SLIGHT_WASTE), weight.axes[dim] == "layers", straddles, is_last, waste

    for axis in sorted(every.difference(*dims)):
        dims[min(range(len(dims)), key=functools.partial(drawbacks, axis=axis))] += (axis,)
    return dims


def _dividing_axes(weight: WeightSpec, inside: Placement, padded: Collection[int] = ()) -> list[Axes]:
    """Split over every factor that divides a dimension, and inside the placement's boxes if it can.

    A dimension that the placement splits over any of the `padded` axes is split so here too, if that wastes little.
    """
    dims: list[Axes] = [() for _ in weight.shape]

    def divides(dim: int, axis: int) -> bool:
        return weight.shape[dim] % inside.size((*dims[dim], axis)) == 0

    for dim, extent in enumerate(weight.shape):
        working = _working_axes(weight, dim, inside)
        follows = any(axis in padded for axis in working) and _waste(extent, inside.size(working)) <= NESTED_WASTE
        for axis in working:
            if not (follows or divides(dim, axis)):
                break
            dims[dim] += (axis,)
    # Layers go last: what is split between stages at home must cross to any strategy with other stages.
    preferred = sorted(range(len(dims)), key=lambda dim: weight.axes[dim] == "layers")
    for axis in range(len(inside.factors)):
        fitting = [dim for dim in preferred if divides(dim, axis)]
        if fitting and not any(axis in axes for axes in dims):
            dims[fitting[0]] += (axis,)
    return dims


def _waste(extent: int, parts: int) -> float:
    """The padding that equal tiles need, as a share of the extent."""
    return -extent % parts / extent


def _as_spec(dims: list[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axis_names(axes) or None for axes in dims))


def _working_axes(weight: WeightSpec, dim: int, placement: Placement) -> Axes:
    return _axes_of(weight.axes[dim], placement) + (weight.fsdp_axes(placement) if dim == weight.fsdp_dim else ())


def _axes_of(name: str, placement: Placement) -> Axes:
    return getattr(placement, ROLES[name]) if name in ROLES else ()
