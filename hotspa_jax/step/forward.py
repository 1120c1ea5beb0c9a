"""Forward passes alone: a batch's cross-entropy, or the log-probability of each of its targets."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hotspa_jax.distributed import peers
from hotspa_jax.meshes.route import HOME
from hotspa_jax.model.decoder import Weights
from hotspa_jax.step.bucket import Calls
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.hot import tag, untag
from hotspa_jax.step.memory import explaining_out_of_memory
from hotspa_jax.step.tallies import Scales


def total_loss(step: CompiledStep, master: Weights, calls: Calls) -> float:
    """Sum the cross-entropy over the batch's targets."""
    loss = _run(step, master, calls, lambda scores: None)
    own = sum(np.asarray(shard.data)[0].item() for shard in loss.addressable_shards)
    return sum(peers.exchange(own).values())


def logprobs_by_place(step: CompiledStep, master: Weights, calls: Calls, places: int) -> np.ndarray:
    """[places]: the log-probability of the target at each place of the batch, or 0. Every process gets all."""
    found = np.zeros(1 + places, np.float32)  # the first takes what is no target's

    def collect(scores: Any) -> None:
        arrays = jax.tree.leaves(scores)  # two for each stage that this process takes part in
        for where, values in zip(arrays[::2], arrays[1::2], strict=True):
            for own_places, own_values in zip(where.addressable_shards, values.addressable_shards, strict=True):
                found[np.asarray(own_places.data)] = np.asarray(own_values.data)

    _run(step, master, calls, collect)
    return step.process_sum(found[1:])


def _run(step: CompiledStep, master: Weights, calls: Calls, after_call: Callable[[Any], None]) -> jax.Array:
    """Return each device's tallies. Each bucket takes its weights from the home layout."""
    like = step.tallies.like
    zeros = np.zeros(like.sharding.shard_shape(like.shape), np.float32)
    loss: jax.Array = jax.make_array_from_callback(like.shape, like.sharding, lambda _: zeros.copy())
    scales = Scales.of(step.spec.model)
    for bucket in calls:
        step.barrier_if_first((HOME, bucket), loss)
        program = step.spec.scoring[bucket]
        runner = step.evaluation[bucket]
        buffers = tag("weight", master)
        with explaining_out_of_memory(bucket):
            step.switches[HOME, bucket](buffers)
            scores = step.scores[bucket]()
            for call in step.after_warm_up(program, runner, calls[bucket]):
                rows, counts = program.upload(call)
                _, scores, loss = runner(untag("weight", buffers), {}, scores, loss, rows, counts, scales)
                del rows, counts
                after_call(scores)
            loss.block_until_ready()  # so that these weights are gone before the next arrive
            del scores
    return loss
