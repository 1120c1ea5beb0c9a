"""Simulates pipelines, tick by tick, from the timetable that training runs.

A pass starts when its stage is free and its input has arrived. A stage has 2 * chunks kinds of pass: each
chunk's forward, then each chunk's backward.
"""

import functools
from typing import NamedTuple

import numpy as np

from hotspa_jax.meshes.timetable import BACKWARD, FORWARD, IDLE, timetable


class _Ticks(NamedTuple):
    """Each [ticks, stages]. An idle stage's row is past the last."""

    kind: np.ndarray
    row: np.ndarray
    source: np.ndarray  # who sends to this stage after the tick; itself if none does
    link: np.ndarray  # the stage at the upper end of that send
    sent_row: np.ndarray


@functools.lru_cache(maxsize=512)
def _ticks(stages: int, chunks: int, rows: int) -> _Ticks:
    table = timetable(stages, chunks, 1 << (rows - 1).bit_length())
    direction, row, chunk, _ = np.moveaxis(table.passes[: table.ticks[rows]], -1, 0)
    row = np.where((direction == IDLE) | (row >= rows), rows, row)
    source = np.tile(np.arange(stages), (len(row), 1))
    link, sent_row = source.copy(), np.full_like(row, rows)
    for parity, links in enumerate(table.links):
        for sender, receiver, way in links:
            # The model's two ends send nothing onward.
            end = (stages - 1, chunks - 1) if way == FORWARD else (0, 0)
            sends = (direction[:, sender] == way) & (row[:, sender] < rows)
            sends &= (np.arange(len(row)) % 2 == parity) & ((sender != end[0]) | (chunk[:, sender] != end[1]))
            source[sends, receiver], sent_row[sends, receiver] = sender, row[sends, sender]
            link[sends, receiver] = sender if way == FORWARD else receiver
    return _Ticks((direction == BACKWARD) * chunks + chunk, row, source, link, sent_row)


def simulate(fixed: np.ndarray, slope: np.ndarray, sends: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """[cases]: the seconds of pipelines in which a pass takes `fixed + slope * load`.

    fixed, slope: [cases, stages, kinds]. sends: [cases, stages]. loads: [cases, rows], NaN after a case's last row.
    """
    stages, kinds = fixed.shape[1:]
    if stages == 1:
        return np.nansum(fixed.sum(axis=2) + slope.sum(axis=2) * loads, axis=1)
    ticks, own = _ticks(stages, kinds // 2, loads.shape[1]), np.arange(stages)
    loads = np.pad(loads, ((0, 0), (0, 1)), constant_values=np.nan)
    passes = np.nan_to_num(fixed[:, own, ticks.kind] + slope[:, own, ticks.kind] * loads[:, ticks.row])
    wires = sends[:, ticks.link] * ~np.isnan(loads[:, ticks.sent_row])
    return _run(passes, wires, ticks.source)[0].max(axis=1)


def critical_paths(seconds: np.ndarray, sends: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of pipelines of equal rows, and how often the chain of work that decides them has each pass.

    seconds: [cases, stages, kinds + 1], the last of which a stage spends once, after its last pass. sends: [stages].
    """
    cases, stages, kinds = np.arange(len(seconds)), seconds.shape[1], seconds.shape[2] - 1
    counts = np.zeros(seconds.shape)
    if stages == 1:
        counts[:] = [*[rows] * kinds, 1]
        return (counts * seconds).sum(axis=(1, 2)), counts
    ticks = _ticks(stages, kinds // 2, rows)
    busy = ticks.row < rows
    passes = seconds[:, np.arange(stages), ticks.kind] * busy
    clocks, waits = _run(passes, (sends[ticks.link] * (ticks.sent_row < rows))[None], ticks.source)
    clocks += seconds[:, :, -1]

    stage, visited = clocks.argmax(axis=1), np.empty((len(busy), len(cases)), int)
    counts[cases, stage, -1] = 1
    origins = np.where(waits, ticks.source[:, None], np.arange(stages))
    for tick in reversed(range(len(busy))):
        stage = visited[tick] = origins[tick, cases, stage]
    when = np.arange(len(busy))[:, None]
    np.add.at(counts, (cases, visited, ticks.kind[when, visited]), busy[when, visited])
    return clocks.max(axis=1), counts


def _run(passes: np.ndarray, wires: np.ndarray, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[cases, stages]: when each stage ends. [ticks, cases, stages]: where it waited for its sender."""
    clocks, waits = np.zeros(passes[:, 0].shape), []
    for work, wire, source in zip(passes.swapaxes(0, 1), wires.swapaxes(0, 1), sources, strict=True):
        clocks += work
        sent = clocks.take(source, axis=1)
        waits.append(sent > clocks)
        clocks = np.maximum(clocks, sent, out=sent)
        clocks += wire
    return clocks, np.array(waits)
