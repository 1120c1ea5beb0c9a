"""A step's peak memory on a device, read from its compiled programs, and what to say when it is too much."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from hotspa_jax.errors import RunError
from hotspa_jax.meshes.route import HOME
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.step.update import Update

if TYPE_CHECKING:
    from hotspa_jax.step.hot import HotStep


class Peaks(NamedTuple):
    """Bytes, each with the master weights and optimizer state that stay on the device throughout."""

    resident: int
    buckets: dict[Bucket, int]
    switches: int
    update: int

    @property
    def overall(self) -> int:
        return max(*self.buckets.values(), self.switches, self.update)


def find_peaks(hot: "HotStep", update: Update) -> Peaks:
    """Both must have been compiled."""
    resident = _on_a_device(update.like)
    frozen = _on_a_device([like for name, like in hot.home.items() if name not in update.trained])
    buckets = {bucket: resident + _held(program) for bucket, program in hot.steps.items()}
    # Where the first strategy works on the master weights as they lie, it has no copy of its own.
    first = next(iter(buckets))
    buckets[first] -= sum(m.target_bytes for m in hot.switches[HOME, first].moves.values() if m.changes_nothing)
    switches = max(
        switch.peak_bytes(frees_sources=here is not HOME or there is HOME)
        for (here, there), switch in hot.switches.items()
    )
    return Peaks(resident, buckets, resident + switches, frozen + _held(update.program))


def refuse_what_cannot_fit(peaks: Peaks, pool: int) -> None:
    for bucket, peak in peaks.buckets.items():
        if peak > pool:
            raise out_of_memory(bucket, f"needs {peak / 2**30:.1f} GiB on a device that offers {pool / 2**30:.1f}")
    if peaks.overall > pool:
        raise RunError(
            f"the switches and the update need {peaks.overall / 2**30:.1f} GiB on a device that offers "
            f"{pool / 2**30:.1f}; move devices from dp to fsdp, tp or pp in the bucket with the most replicas"
        )


def remedies(bucket: Bucket) -> str:
    """What would make a bucket need less memory."""
    strategy = bucket.strategy
    more = {"none": "set remat to selective or full", "selective": "set remat to full"}.get(strategy.remat)
    options = [more] if more else []
    options += ["lower row_tokens"] * (bucket.row_tokens >= 2 * bucket.max_len)
    options += ["move devices from dp to fsdp, tp, cp or pp" if strategy.dp > 1 else "use more devices"]
    return ", ".join([*options, "or lower max_len"])


def out_of_memory(bucket: Bucket, problem: str) -> RunError:
    return RunError(f"the bucket of max_len {bucket.max_len} ({bucket.strategy}) {problem}; {remedies(bucket)}")


@contextlib.contextmanager
def blaming(bucket: Bucket) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise out_of_memory(bucket, f"ran out of memory ({str(error).splitlines()[0]})") from error


def _on_a_device(like: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(like))


def _held(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    return (
        sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    )
