"""Pipeline schedules as tables: what each stage does at each tick. Pure functions of plain values.

Plain 1F1B, for 3 stages and 4 rows. After each tick, a stage on a forward turn swaps with the next, which is
on a backward turn. Only those two wait for each other, so ticks need not be equally long.

    stage 0  F0   .  F1   .  F2  B0  F3  B1   .  B2   .  B3
    stage 1   .  F0   .  F1  B0  F2  B1  F3  B2   .  B3   .
    stage 2   .   .  F0  B0  F1  B1  F2  B2  F3  B3   .   .

Interleaved 1F1B is Megatron's: rows go round the stages once for each chunk, as many together as there are
stages. Even ticks run forward and pass down the ring; odd ticks run backward and pass up.

With no backward passes, rows go round in the same order, and every tick runs forward.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

IDLE, FORWARD, BACKWARD = 0, 1, 2


class Timetable(NamedTuple):
    """For fewer rows than it was made for, leave out the passes of the missing rows."""

    passes: np.ndarray  # [ticks, stages, 4]: the direction, row, chunk and slot
    ticks: np.ndarray  # [rows + 1]: how many ticks each count of rows takes
    slots: int  # the most chunks that any stage has in flight
    links: tuple[tuple[tuple[int, int, int], ...], ...]  # after each tick in turn: (sender, receiver, direction)


@functools.cache
def timetable(stages: int, chunks: int, rows: int) -> Timetable:
    row, chunk, stage = np.indices((rows, chunks, stages)).reshape(3, -1)
    if chunks == 1:
        forward, backward = stage + 2 * row, 2 * stages - 1 - stage + 2 * row
        swaps = [
            [((s, s + 1, FORWARD), (s + 1, s, BACKWARD)) for s in range(parity, stages - 1, 2)] for parity in (0, 1)
        ]
        links = tuple(tuple(itertools.chain(*pairs)) for pairs in swaps)
    else:
        turn = _turn(row, stages, chunks)
        forward = 2 * (turn + chunk * stages + stage)
        backward = 2 * (turn + (2 * chunks - chunk) * stages - 2 - stage) + 1
        rings = (1, FORWARD), (-1, BACKWARD)
        links = tuple(tuple((s, (s + hop) % stages, way) for s in range(stages)) for hop, way in rings)

    slot = np.zeros_like(row)
    for own in (np.flatnonzero(stage == s) for s in range(stages)):
        busy_until: list[int] = []
        for n in own[np.argsort(forward[own])]:
            slot[n] = next((i for i, tick in enumerate(busy_until) if tick < forward[n]), len(busy_until))
            busy_until[slot[n] : slot[n] + 1] = [backward[n]]

    passes = np.zeros((backward.max() + 1, stages, 4), np.int32)
    for direction, tick in (FORWARD, forward), (BACKWARD, backward):
        passes[tick, stage] = np.column_stack([np.full_like(row, direction), row, chunk, slot])
    ticks = np.concatenate([[0], backward.reshape(rows, -1).max(axis=1) + 1]).astype(np.int32)
    return Timetable(passes, ticks, int(slot.max()) + 1, links)


@functools.cache
def forward_timetable(stages: int, chunks: int, rows: int) -> Timetable:
    row, chunk, stage = np.indices((rows, chunks, stages)).reshape(3, -1)
    tick = _turn(row, stages, chunks) + chunk * stages + stage
    passes = np.zeros((tick.max() + 1, stages, 4), np.int32)
    passes[tick, stage, :3] = np.column_stack([np.full_like(row, FORWARD), row, chunk])
    ticks = np.concatenate([[0], tick.reshape(rows, -1).max(axis=1) + 1]).astype(np.int32)
    ring = tuple((s, (s + 1) % stages, FORWARD) for s in range(stages - (chunks == 1)))
    return Timetable(passes, ticks, 0, (ring,))


def _turn(row: np.ndarray, stages: int, chunks: int) -> np.ndarray:
    """How many forward passes the first stage starts before a row's first."""
    return row // stages * stages * chunks + row % stages
