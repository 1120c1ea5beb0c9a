"""A step's peak memory on a device, read from its compiled programs."""

import math
from typing import Any, NamedTuple

import jax

from hotspa_jax.errors import RunError
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.step.hot import HOME, HotStep, out_of_memory
from hotspa_jax.step.update import Update


class Peaks(NamedTuple):
    """Bytes, each with the master weights and optimizer state that stay on the device throughout."""

    resident: int
    buckets: dict[Bucket, int]
    switches: int
    update: int

    @property
    def overall(self) -> int:
        return max(*self.buckets.values(), self.switches, self.update)


def find_peaks(hot: HotStep, update: Update) -> Peaks:
    """Both must have been compiled."""
    leaves = jax.tree.leaves(update.like)
    resident = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
    buckets = {bucket: resident + _held(program) for bucket, program in hot.steps.items()}
    # Where the first strategy works on the master weights as they lie, it has no copy of its own.
    first = next(iter(buckets))
    buckets[first] -= sum(m.target_bytes for m in hot.switches[HOME, first].moves.values() if m.changes_nothing)
    switches = max(
        switch.peak_bytes(frees_sources=here is not HOME or there is HOME)
        for (here, there), switch in hot.switches.items()
    )
    return Peaks(resident, buckets, resident + switches, _held(update.program))


def refuse_what_cannot_fit(peaks: Peaks, pool: int) -> None:
    for bucket, peak in peaks.buckets.items():
        if peak > pool:
            raise out_of_memory(bucket, f"needs {peak / 2**30:.1f} GiB on a device that offers {pool / 2**30:.1f}")
    if peaks.overall > pool:
        raise RunError(
            f"the switches and the update need {peaks.overall / 2**30:.1f} GiB on a device that offers "
            f"{pool / 2**30:.1f}; move devices from dp to fsdp, tp or pp in the bucket with the most replicas"
        )


def _held(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )
