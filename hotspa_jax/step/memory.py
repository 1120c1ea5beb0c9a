"""A step's memory on a device, from its compiled programs, and what to say when it is too much."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

from hotspa_jax.costs.allocator import pool_needed
from hotspa_jax.errors import RunError
from hotspa_jax.meshes.route import HOME
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.reshard.switch import peak_of, temporaries_of
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.step.footprint import device_bytes, footprint, held_bytes, unlike_devices
from hotspa_jax.step.launches import every_series
from hotspa_jax.step.update import Update

SWITCH_REMEDY = "move devices from dp to fsdp, tp or pp in the bucket with the most replicas"


class Peaks(NamedTuple):
    """A device's peak bytes in each part of a step. Each includes the `resident` master weights and optimizer state."""

    resident: int
    buckets: dict[Bucket, int]
    switches: int
    update: int
    fragmentation: int = 0  # what the allocator needs beyond the largest of these

    @property
    def overall(self) -> int:
        return max(*self.buckets.values(), self.switches, self.update)

    @property
    def pool(self) -> int:
        return self.overall + self.fragmentation

    def too_large(self, offered: float) -> list[Bucket]:
        return [bucket for bucket, peak in self.buckets.items() if peak + self.fragmentation > offered]


def find_peaks(step: CompiledStep, update: Update) -> Peaks:
    """The peaks of the device that needs the most, among this process's."""
    return max((peaks_on(step, update, device) for device in unlike_devices(step.spec)), key=lambda peaks: peaks.pool)


def peaks_on(step: CompiledStep, update: Update, device: int) -> Peaks:
    """Read the peaks of the device of this number from a compiled step and a compiled update."""
    spec = step.spec
    resident = sum(update.resident(device))
    cast = step.cast.program_on(device)
    at_home = resident + (sum(device_bytes(cast.out_info)) if cast else 0)
    buckets = {b: at_home + footprint(spec.programs[b], runner, device).peak for b, runner in step.training.items()}
    for bucket, program in step.edges.items():  # some of the master weights are among its arguments
        shards = sum(device_bytes(spec.edges[bucket].shards_like))
        buckets[bucket] = max(buckets[bucket], at_home + held_bytes(program) - shards)
    # Where the first placement works on weights as they lie at home, its buckets have no copy of their own.
    placements = spec.route.placements
    first = next(iter(placements))
    alike = [bucket for bucket in placements if placements[bucket] == placements[first]]
    for bucket in alike:
        buckets[bucket] -= step.switches[HOME, first].kept_bytes(device)
    switches = max(
        peak_of(switch.allocations(device), switch.kept_bytes(device), frees_sources=here is not HOME)
        for (here, there), switch in step.switches.items()
        if not (here in alike and there in alike)  # between which nothing moves
    )
    if cast:
        switches = max(switches, sum(temporaries_of(cast, at_home - resident)))
    updating = update.frozen_bytes(device) + held_bytes(update.programs(device)[-1])
    peaks = Peaks(resident, buckets, at_home + switches, updating)
    if spec.hardware.platform == "cpu":  # it has virtual memory, and no pool
        return peaks
    pool = pool_needed(every_series(step, update, device), tail_last=_partitions_the_pool())
    return peaks._replace(fragmentation=max(pool - peaks.overall, 0))


def refuse_what_cannot_fit(peaks: Peaks, offered: int) -> None:
    if peaks.pool <= offered:
        return
    shortage = f"a pool of {peaks.pool / 2**30:.1f} GiB on a device that offers {offered / 2**30:.1f}"
    too_large = peaks.too_large(offered)
    if too_large:
        raise out_of_memory(max(too_large, key=peaks.buckets.__getitem__), f"needs {shortage}")
    raise RunError(f"the switches and the update need {shortage}; {SWITCH_REMEDY}")


def remedies(bucket: Bucket) -> str:
    """What would make a bucket need less memory."""
    strategy = bucket.strategy
    if strategy.pipelines:
        plainer = " set schedule to 1f1b," if strategy.schedule != "1f1b" else ""
        return (
            f"give the stage that needs the most fewer layers, more remat, or fsdp, tp or cp;{plainer} or lower max_len"
        )
    options = []
    if strategy.remat != "full":
        options.append("set remat to selective or full" if strategy.remat == "none" else "set remat to full")
    if bucket.row_tokens >= 2 * bucket.max_len:
        options.append("lower row_tokens")
    options.append("move devices from dp to fsdp, tp, cp or pp" if strategy.dp > 1 else "use more devices")
    if bucket.overlap_home and strategy.dp > 1:
        options[-1] += " (fsdp and pp only without overlap_home)"
    return ", ".join([*options, "or lower max_len"])


def out_of_memory(bucket: Bucket, problem: str) -> RunError:
    return RunError(f"the bucket of max_len {bucket.max_len} ({bucket.strategy}) {problem}; {remedies(bucket)}")


@contextlib.contextmanager
def explaining_out_of_memory(bucket: Bucket) -> Iterator[None]:
    """Turn XLA's out-of-memory error into one that names the bucket and its remedies."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise out_of_memory(bucket, f"ran out of memory ({str(error).splitlines()[0]})") from error


def _partitions_the_pool() -> bool:
    """Whether XLA's allocator uses spatial partitioning, its default from JAX 0.11.2. JAX 0.10.2 has no such flag."""
    turned_off = re.search(r"allocator_spatial_partitioning=(false|0)", os.environ.get("XLA_FLAGS", ""), re.IGNORECASE)
    return jax.__version_info__ >= (0, 11, 2) and not turned_off
