"""The order of a replica's passes: row by row, or a 1F1B pipeline.

    tick      0   1   2   3   4   5   6   7   8   9  10  11
    stage 0  F0   .  F1   .  F2  B0  F3  B1   .  B2   .  B3
    stage 1   .  F0   .  F1  B0  F2  B1  F3  B2   .  B3   .
    stage 2   .   .  F0  B0  F1  B1  F2  B2  F3  B3   .   .

After each tick, a stage on a forward turn swaps with the next, which is on a backward turn: an activation
goes down and a gradient comes up. Only those two wait for each other, so ticks need not be equally long.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hotspa_jax.meshes.placement import Placement, axis_names
from hotspa_jax.step.stage import Stage, State, when


def run_rows(stage: Stage, placement: Placement, rows: Array, most_rows: Array, state: State) -> State:
    """Run this replica's `rows` rows. `most_rows` is the largest count of any replica."""
    if stage.stages == 1:
        return lax.fori_loop(0, rows, lambda row, state: stage.backward(row, stage.forward(row, state)), state)

    swaps = [functools.partial(_swap, placement, parity) for parity in (0, 1)]

    def tick(now: Array, state: State) -> State:
        for run, first_tick in (
            (stage.forward, stage.index),
            (stage.backward, 2 * stage.stages - 1 - stage.index),
        ):
            row, off_turn = jnp.divmod(now - first_tick, 2)
            state = when((off_turn == 0) & (row >= 0) & (row < rows), functools.partial(run, row), state)
        # Every device takes the same branch, for as many ticks: on CPUs a ppermute waits for all of them.
        return state._replace(x=lax.switch(now % 2, swaps, state.x))

    return lax.fori_loop(0, 2 * (most_rows + stage.stages - 1), tick, state)


def _swap(placement: Placement, parity: int, x: Array) -> Array:
    """Swap x between each stage of this parity and the next. A stage with no partner keeps its own."""
    stage, line = placement.ranks(placement.pp), placement.ranks(placement.dp + placement.tp)
    pipelines = np.lexsort((stage, line)).reshape(-1, placement.size(placement.pp))
    down = [(int(p[s]), int(p[s + 1])) for p in pipelines for s in range(parity, len(p) - 1, 2)]
    if not down:
        return x
    every_axis = axis_names(range(len(placement.factors)))
    paired = jnp.asarray(np.isin(np.arange(len(stage)), down))[lax.axis_index(every_axis)]
    return jnp.where(paired, lax.ppermute(x, every_axis, down + [pair[::-1] for pair in down]), x)
