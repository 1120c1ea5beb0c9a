"""Moves master weights or the optimizer's state from one home layout to another."""

import functools
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from hotspa_jax.meshes.home import HomeTensor, Value
from hotspa_jax.meshes.layouts import FP32, dividing_spec
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.model.decoder import Weights
from hotspa_jax.reshard.parted_switch import switch_for
from hotspa_jax.reshard.parts import Part, PartedMove
from hotspa_jax.reshard.plans import Move
from hotspa_jax.step.compiled import MIN_PART_BYTES
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.spec import StepSpec

Key = TypeVar("Key", bound=Hashable)


class Rehome(Generic[Key]):
    """Compiled moves of named tensors. Every process makes one, and calls it."""

    def __init__(self, here: Mapping[Key, HomeTensor], there: Mapping[Key, HomeTensor], hardware: Hardware) -> None:
        moving = [key for key in here if here[key] != there[key] and all(here[key].shape)]
        self._scalars = {key: there[key] for key in moving if not here[key].shape}
        moves = {key: _move(here[key], there[key], len(hardware.devices)) for key in moving if here[key].shape}
        self._switches = []
        for kind in Move, PartedMove:
            if alike := {key: move for key, move in moves.items() if isinstance(move, kind)}:
                self._switches.append(switch_for(alike, hardware.devices, hardware.hosts, MIN_PART_BYTES))

    def __call__(self, values: dict[Key, Value]) -> None:
        """Replace each value with its target, which may share its memory. Sources are freed as it goes."""
        for switch in self._switches:
            switch(values)
        for key, tensor in self._scalars.items():  # every device has a copy
            values[key] = tensor.fill(np.array(jax.tree.leaves(values[key])[0]).__getitem__)


def whole_copy(spec: StepSpec, weights: Mapping[str, Value]) -> Weights:
    """Copy each weight to one array of its true shape, split over every factor that divides a dimension.

    The copies are fp32, but for quantized matrices.
    """
    inside = spec.route.home
    if not isinstance(inside, Placement):
        inside = Placement(spec.mesh.devices.shape, virtual_stages=(), tp=(), cp=(), fsdp=(), pp=())
    here = {}
    whole = {}
    copies = {}
    for name, weight in spec.route.weights.items():
        dtype = weight.working_dtype(FP32)
        here[name] = HomeTensor.of(weight, spec.route.home, spec.hardware.devices, dtype)
        whole[name] = HomeTensor.whole(weight.shape, dtype, NamedSharding(spec.mesh, dividing_spec(weight, inside)))
        copies[name] = jax.tree.map(functools.partial(jnp.array, dtype=dtype), weights[name])
    Rehome(here, whole, spec.hardware)(copies)
    return copies


def _move(here: HomeTensor, there: HomeTensor, devices: int) -> Move | PartedMove:
    source, target = (tuple(array.part if array else None for array in tensor.arrays) for tensor in (here, there))
    match source, target:
        case [Part() as old], [Part() as new] if old.devices == new.devices == tuple(range(devices)):
            return Move(old.layout, new.layout, here.dtype, source_sharding=old.sharding, target_sharding=new.sharding)
    return PartedMove(here.shape, here.is_cut_by_layers or there.is_cut_by_layers, source, target, here.dtype)
