"""The peak memory of stages that have their own programs: each holds only its own layers and its own rows in flight."""

from typing import NamedTuple

import numpy as np

from hotspa_jax.costs.memory import Memory, MemoryModel
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.meshes.stages import AnyPlacement
from hotspa_jax.meshes.strategy import Bucket, Strategy, rows_per_call
from hotspa_jax.meshes.walk import in_flight, put_off

BOUNDARY_BUFFERS = 4  # a row's activations and their gradient, each arriving and leaving


class Position(NamedTuple):
    """What a stage's place in its pipeline asks of it."""

    is_first: bool
    is_last: bool
    in_flight: int  # forward passes that wait for their backward pass
    put_off: int  # turns by which W follows that


class ProgramMemory(NamedTuple):
    devices: tuple[int, ...]
    memory: Memory  # on the fullest of them


def positions(widths: tuple[int, ...], schedule: str) -> list[Position]:
    waits = zip(in_flight(widths), put_off(widths, schedule), strict=True)
    return [Position(stage == 0, stage == len(widths) - 1, *own) for stage, own in enumerate(waits)]


def stage_memory(memory: MemoryModel, strategy: Strategy, tokens: int, layers: int, position: Position) -> Memory:
    """On one GPU of a stage with these degrees, which is home to its own master weights. It leaves out the tokens."""
    shape = memory.shape
    bucket = Bucket(tokens, tokens, strategy)
    resident = memory.resident(layers, position.is_first, position.is_last) / strategy.devices
    ends = position.is_first, position.is_last
    working = layers * memory.own_layer(strategy) + memory.working_tables(strategy, *ends)

    stream = shape.hidden / strategy.tp
    values = position.in_flight * layers * memory.kept_values(strategy) + BOUNDARY_BUFFERS * stream
    if position.put_off:  # each matrix's input, and the gradient of its output
        values += (position.put_off + 1) * layers * (4 * stream + sum(shape.values(strategy.tp)))
    kept = memory.itemsize * tokens / strategy.cp * values

    in_loss = memory.in_loss(bucket) if position.is_last else 0
    passing = max(in_loss, memory.in_layer(bucket), memory.in_switch(strategy, layers, any(ends)) - kept)
    return Memory(resident, working, kept, passing)


def memory_by_program(memory: MemoryModel, bucket: Bucket, home: AnyPlacement) -> list[ProgramMemory]:
    """For each of the bucket's stages, or for its one shared program."""
    strategy = bucket.strategy
    resident = _resident(memory, home)
    if not strategy.pipelines:
        is_home = isinstance(home, Placement) and (home.size(home.tp), home.size(home.fsdp)) == (
            strategy.tp,
            strategy.fsdp,
        )
        own = memory.of(bucket, is_home=is_home)._replace(resident=float(resident.max()))
        return [ProgramMemory(tuple(range(memory.devices)), own)]
    rounds = rows_per_call(bucket, memory.data)
    found = []
    for pipeline in strategy.pipelines:
        widths = strategy.widths(pipeline)
        for stage, width, position in zip(pipeline, widths, positions(widths, strategy.schedule), strict=True):
            own = stage_memory(memory, stage.strategy, bucket.row_tokens, stage.layers, position)
            kept = own.kept + memory.tokens(-(-rounds // width), bucket.row_tokens)
            own = own._replace(resident=float(resident[[*stage.devices]].max()), kept=kept)
            found.append(ProgramMemory(stage.devices, own))
    return found


def _resident(memory: MemoryModel, home: AnyPlacement) -> np.ndarray:
    """[devices]: the bytes of master weights and optimizer state."""
    shape = memory.shape
    resident = np.full(memory.devices, memory.resident(shape.layers, True, True) / memory.devices)
    for stage in () if isinstance(home, Placement) else home.stages:
        own = memory.resident(stage.layers, "first" in stage.ends, "last" in stage.ends)
        resident[[*stage.devices]] = own / len(stage.devices)
    return resident
