"""The hot switch: one batch's gradient, with each bucket run under its own strategy."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array

from hotspa_jax.meshes.route import HOME, Edge
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.decoder import Weights
from hotspa_jax.step.bucket import Call, Calls
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.memory import explaining_out_of_memory
from hotspa_jax.step.tallies import Scales

Buffers = dict[tuple[str, str], Array]  # by ("weight" or "gradient", the weight's name)


class Observer:
    """Is told when each part of a step has been launched. This one does nothing."""

    def after_switch(self, buffers: Buffers) -> None:
        pass

    def after_bucket(self, bucket: Bucket, buffers: Buffers) -> None:
        pass


UNOBSERVED = Observer()


class Sums(NamedTuple):
    """The gradient and the loss, summed over all of a batch's targets."""

    gradient: Weights  # in the home layout
    loss: Array  # [devices], still to be added up
    auxiliary: Array | None  # [layers, 1 + counters]: the layers' auxiliary losses and counts, added up
    state_bytes: int  # that the step's switches moved


def hot_step(
    step: CompiledStep, master: Weights, calls: Calls, observer: Observer = UNOBSERVED, scales: Scales | None = None
) -> Sums:
    """Run each bucket that has rows, switching layouts between them, and reduce the gradient to the home layout.

    Only `buffers` refers to the working weights and the gradient, so each switch frees them as it goes.
    `step/launches.py` lists what this allocates and frees, in the same order.
    """
    path = [bucket for bucket in step.spec.route.placements if bucket in calls]
    first = path[0]
    buffers = tag("weight", master)
    with explaining_out_of_memory(first):
        loss = _start(step, first, calls[first][0].gathers, buffers)

    for bucket, following in zip(path, [*path[1:], HOME], strict=True):
        with explaining_out_of_memory(bucket):
            observer.after_switch(buffers)
            loss = _run_bucket(step, bucket, calls[bucket], master, buffers, loss, scales or Scales.of(step.spec.model))
            observer.after_bucket(bucket, buffers)
        if following is HOME:  # the working weights have served
            buffers = tag("gradient", untag("gradient", buffers))
        leg = Edge(bucket) if calls[bucket][-1].reduces else bucket, following
        step.barrier_if_first(leg, buffers)
        with explaining_out_of_memory(bucket if following is HOME else following):
            step.switches[leg](buffers)

    observer.after_switch(buffers)
    step.barrier_if_first("update", buffers)  # stages may not have met all together before
    # Edge rounds move the same bytes as the switches that they relieve.
    moved = sum(step.switches[leg].plan.bytes_received for leg in itertools.pairwise([HOME, *path, HOME]))
    return Sums(untag("gradient", buffers), *step.tallies(loss), moved)


def tag(kind: str, arrays: Weights) -> Buffers:
    return {(kind, name): array for name, array in arrays.items()}


def untag(kind: str, buffers: Buffers) -> Weights:
    return {name: array for (its_kind, name), array in buffers.items() if its_kind == kind}


def _start(step: CompiledStep, bucket: Bucket, gathers: bool, buffers: Buffers) -> Array:
    """Bring the weights into the first bucket's layout, or make room for those that it gathers, and start the sums."""
    step.switches[HOME, Edge(bucket) if gathers else bucket](buffers)
    if gathers:
        buffers |= tag("weight", step.stacks[bucket]())
    gradient, loss = step.zeros[bucket]()
    buffers |= tag("gradient", gradient)
    return loss


def _run_bucket(
    step: CompiledStep,
    bucket: Bucket,
    calls: Sequence[Call],
    master: Weights,
    buffers: Buffers,
    loss: Array,
    scales: Scales,
) -> Array:
    weights = untag("weight", buffers)
    sums = untag("gradient", buffers), step.residuals[bucket](), loss
    for call in _with_warm_up(step, bucket, calls):
        rows, counts = step.spec.programs[bucket].upload(call)
        if call.gathers or call.reduces:
            does = call.gathers, call.reduces
            step.barrier_if_first((bucket, does), sums)
            streamed = step.spec.edges[bucket].streamed
            shards = {name: master[name] for name in streamed}
            stacks = {name: weights.pop(name) for name in streamed}
            stacks, sums = step.edges[bucket](shards, stacks, weights, *sums, rows, np.array(does), scales)
            weights |= stacks
        else:
            sums = step.training[bucket](weights, *sums, rows, counts, scales)
        del rows, counts  # so that every call finds the pool as the first did
    gradient, _, loss = sums
    buffers |= tag("weight", weights) | tag("gradient", gradient)
    return loss


def _with_warm_up(step: CompiledStep, bucket: Bucket, calls: Sequence[Call]) -> list[Call]:
    """The warm-up needs the weights, so it comes after a round that gathers them."""
    opening = [call for call in calls if call.gathers]
    closing = [call for call in calls if call.reduces and not call.gathers]
    others = calls[len(opening) : len(calls) - len(closing)]
    return [*opening, *step.after_warm_up(step.spec.programs[bucket], step.training[bucket], others), *closing]
