"""A step's route: from the home layout through each bucket's placement and back, and what moves on each leg."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from hotspa_jax.meshes.layouts import FP32, Splits, WeightSpec, home_splits
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.meshes.stages import AnyPlacement, home_parts, working_parts
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.reshard.parts import Part, PartedMove, Parts
from hotspa_jax.reshard.plans import Move, Plan
from hotspa_jax.reshard.transfers import Hosts

REDUCE_DTYPES = {"fp32": FP32, "bf16": np.dtype(jnp.bfloat16)}  # by the config's `reduce_between_hosts`
HOME = None  # in place of a bucket, at either end of a switch


class Edge(NamedTuple):
    """In place of a bucket, in a switch from or to home whose streamed matrices are left to an edge round."""

    bucket: Bucket


Leg = tuple[Bucket | Edge | None, Bucket | Edge | None]  # a switch, from one bucket or home to the next
Moves = dict[tuple[str, str], Move | PartedMove]  # by ("weight" or "gradient", the weight's name)


@dataclasses.dataclass(frozen=True)
class Route:
    weights: Mapping[str, WeightSpec]
    dtype: np.dtype  # of the working weights that are not quantized; gradients are fp32
    hosts: Hosts
    home: AnyPlacement  # master weights are split inside this placement's boxes
    placements: Mapping[Bucket, AnyPlacement]  # in the order that the buckets run
    reduce_dtype: np.dtype = FP32  # in which partial sums cross between hosts

    @property
    def trained(self) -> dict[str, WeightSpec]:
        """The weights that have gradients."""
        return {name: weight for name, weight in self.weights.items() if weight.trained}

    def enter(self, first: AnyPlacement) -> Moves:
        """The moves that cast the master weights and bring them into the first bucket's layout."""
        moves = {}
        for name, weight in self.weights.items():
            ends = home_parts(weight, self.home), working_parts(weight, first)
            dtype = weight.working_dtype(self.dtype)
            moves["weight", name] = self._move(weight, *ends, dtype, cast_from=weight.leaving_dtype(self.dtype))
        return moves

    def switch(self, here: AnyPlacement, there: AnyPlacement) -> Moves:
        """The moves of the working weights and the unreduced gradient between two buckets."""
        moves = {}
        for name, weight in self.weights.items():
            ends = working_parts(weight, here), working_parts(weight, there)
            moves["weight", name] = self._move(weight, *ends, weight.working_dtype(self.dtype))
            if weight.trained:
                moves["gradient", name] = self._move(weight, *ends, FP32, summed=True, round_to=self.reduce_dtype)
        return moves

    def reduce(self, last: AnyPlacement) -> Moves:
        """The step's one reduction, into the home layout."""
        moves = {}
        for name, weight in self.trained.items():
            ends = working_parts(weight, last), home_parts(weight, self.home)
            moves["gradient", name] = self._move(weight, *ends, FP32, summed=True, round_to=self.reduce_dtype)
        return moves

    def streamed(self, placement: AnyPlacement) -> dict[str, Splits]:
        """The matrices that an edge round under this placement can gather and reduce, a layer at a time."""
        if not (isinstance(self.home, Placement) and isinstance(placement, Placement)):
            return {}
        splits = {name: home_splits(weight, self.home, placement) for name, weight in self.weights.items()}
        return {name: own for name, own in splits.items() if own}

    def leave_edge(self, last: AnyPlacement) -> Moves:
        """The reduction after an edge round. Of a streamed matrix, each device only takes out its own share."""
        moves = self.reduce(last)
        for name in self.streamed(last).keys() & self.trained.keys():
            moves["gradient", name] = dataclasses.replace(moves["gradient", name], summed=False, round_to=None)
        return moves

    def plans(self) -> list[Plan]:
        """The bytes of a step in which no bucket is empty: the switch into each bucket, then the one home."""
        placements = list(self.placements.values())
        legs = [self.enter(placements[0]), *map(self.switch, placements, placements[1:])]
        return [Plan.of(list(leg.values()), self.hosts) for leg in [*legs, self.reduce(placements[-1])]]

    def _move(self, weight: WeightSpec, source: Parts, target: Parts, dtype: np.dtype, **how: Any) -> Move | PartedMove:
        """An ordinary move, where each end is one part on all devices."""
        match source, target:
            case [Part() as here], [Part() as there] if here.devices == there.devices == tuple(range(len(self.hosts))):
                return Move(here.layout, there.layout, dtype, **how)
        return PartedMove(weight.shape, not weight.ends, source, target, dtype, **how)
