"""A layout: which box of a tensor each device holds."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np


class Tiles(NamedTuple):
    """The distinct boxes of a layout."""

    starts: np.ndarray  # [tiles, ndim]
    stops: np.ndarray  # [tiles, ndim]
    of_device: np.ndarray  # [devices], -1 for a device that holds nothing


class Layout:
    """Device d holds `tensor[starts[d]:stops[d]]`. Any two boxes are equal or disjoint, and all cover it.

    Boxes may differ in size, or be empty. All devices run one program, so each keeps its box at the
    origin of a buffer of one common shape, and zeros in the rest.
    """

    def __init__(self, shape: Sequence[int], starts: np.ndarray, stops: np.ndarray) -> None:
        holds = (stops > starts).all(axis=1, keepdims=True)
        self.shape = tuple(shape)
        self.starts = (starts * holds).astype(np.int64)  # [devices, ndim]
        self.stops = (stops * holds).astype(np.int64)
        self._key = (self.shape, self.starts.tobytes(), self.stops.tobytes())

    @classmethod
    def of(cls, sharding: jax.sharding.Sharding, shape: Sequence[int], devices: Sequence[object]) -> "Layout":
        """The layout of an array under `sharding`, with its devices numbered in the order of `devices`."""
        slices: dict = dict(sharding.devices_indices_map(tuple(shape)))
        bounds = np.array([[s.indices(n) for s, n in zip(slices[d], shape, strict=True)] for d in devices])
        return cls(shape, bounds[..., 0], bounds[..., 1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def buffer_shape(self) -> tuple[int, ...]:
        return tuple((self.stops - self.starts).max(axis=0).tolist())

    @property
    def buffer_size(self) -> int:
        return math.prod(self.buffer_shape)

    @functools.cached_property
    def tiles(self) -> Tiles:
        holds = (self.stops > self.starts).all(axis=1)
        # Disjoint boxes have distinct corners.
        corners = np.ravel_multi_index(tuple(self.starts[holds].T), self.shape)
        _, first, tile = np.unique(corners, return_index=True, return_inverse=True)
        of_device = np.full(len(holds), -1)
        of_device[holds] = tile
        return Tiles(self.starts[holds][first], self.stops[holds][first], of_device)

    def held_by(self, holders: np.ndarray) -> "Layout":
        """This layout on the devices where `holders` is true, and nothing on the others."""
        return Layout(self.shape, self.starts, self.stops * holders[:, None])

    def without_copies(self) -> "Layout":
        """This layout with each box on its first holder alone."""
        _, first = np.unique(self.tiles.of_device, return_index=True)
        return self.held_by(np.isin(np.arange(len(self.starts)), first))
