"""Watches a step from inside: the time of its buckets and switches, traces, and memory profiles."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from hotspa_jax import storage
from hotspa_jax.config import Config
from hotspa_jax.dispatch.assignment import Dispatch
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.monitor.metrics import Metrics
from hotspa_jax.monitor.timeline import finish_times, timeline
from hotspa_jax.step.hot import Buffers, Observer, untag
from hotspa_jax.step.spec import Program

log = logging.getLogger("hotspa_jax")


class Profiler(Observer):
    """Times or profiles a step. It is told of each bucket and switch, and waits for them only in such a step."""

    def __init__(self, config: Config, step: int) -> None:
        self.folder = config.output_dir / "profile" / f"step-{step}"
        self.traces = step in config.profile.trace_steps
        self._dumps_memory = step in config.profile.memory_steps
        # From step 2, because a run's first step also sets up its collectives. A profile would distort the times.
        every = config.watch.time_every
        self._is_timed = bool(every and (step - 2) % every == 0) and not (self.traces or self._dumps_memory)
        self._laps: list[tuple[Bucket | None, float]] = []
        self._ends: list[dict[int, float]] = []  # for each bucket, the seconds of this process's devices, by id
        self._since = time.perf_counter()

    def after_switch(self, buffers: Buffers) -> None:
        self._end_part(None, buffers)

    def after_bucket(self, bucket: Bucket, buffers: Buffers) -> None:
        if self._is_timed:
            # A device has all of a program's outputs at once, so any one tells. Every stage has layers.
            finished = finish_times(next(x for name, x in untag("gradient", buffers).items() if "layers." in name))
            self._ends.append({device: at - self._since for device, at in finished.items()})
        self._end_part(bucket, buffers)
        if self._dumps_memory:
            jax.block_until_ready(buffers)
            name = f"memory-bucket-{bucket.max_len}-process-{jax.process_index()}.prof"
            with _writing_to(self.folder), storage.filling(self.folder) as folder:
                jax.profiler.save_device_memory_profile(folder / name)

    def lap(self, bucket: Bucket | None = None) -> None:
        now = time.perf_counter()
        self._laps.append((bucket, now - self._since))
        self._since = now

    def with_times(self, metrics: Metrics, dispatch: Dispatch, programs: Mapping[Bucket, Program]) -> Metrics:
        """Add the seconds of the step's parts to `metrics`, if the step was timed. Every process calls this."""
        if not self._is_timed:
            return metrics
        *route, (_, reduce), (_, update) = self._laps
        times = {}
        parts = zip(route[::2], route[1::2], self._gather_ends(), strict=True)
        for order, ((_, switch), (bucket, seconds), by_id) in enumerate(parts):
            assert bucket
            program = programs[bucket]
            # Each process counts from its own end of the barrier before the bucket, so one may be a little over.
            ends = np.minimum([by_id.get(device.id, 0) / seconds for device in program.mesh.devices.flat], 1)
            times[bucket.max_len] = {
                "strategy": str(bucket.strategy),
                "seconds": seconds,
                "switch_seconds": switch,
                "idle": float(1 - ends.mean()),
                "timeline": {"order": order} | timeline(ends, program.lane_of_devices, dispatch[bucket].lanes),
            }
        buckets = [bucket | times[bucket["max_len"]] for bucket in metrics["buckets"]]
        return metrics | {"buckets": buckets, "reduce_seconds": reduce, "update_seconds": update}

    def _gather_ends(self) -> list[dict[int, float]]:
        """Return `_ends` with every process's devices. It is done after the step, so that no part pays for it."""
        own = [[(device, round(seconds, 6)) for device, seconds in ends.items()] for ends in self._ends]
        by_bucket = zip(*peers.exchange(own).values(), strict=True)
        return [dict(itertools.chain(*processes)) for processes in by_bucket]

    def _end_part(self, bucket: Bucket | None, buffers: Buffers) -> None:
        watchdog.reached("running the buckets")
        if self._is_timed:
            jax.block_until_ready(buffers)
            peers.exchange()  # or the wait for a slower replica would count as the next switch's time
            self.lap(bucket)


@contextlib.contextmanager
def profiled(config: Config, step: int) -> Iterator[Profiler]:
    """A block that runs from a step's first switch to the wait for its update, traced if the config asks."""
    profiler = Profiler(config, step)
    trace = contextlib.ExitStack()
    if profiler.traces:
        with _writing_to(profiler.folder):
            trace.enter_context(jax.profiler.trace(trace.enter_context(storage.filling(profiler.folder))))
    try:
        yield profiler
        profiler.lap()
    finally:
        with _writing_to(profiler.folder):
            trace.close()


@contextlib.contextmanager
def _writing_to(folder: storage.Location) -> Iterator[None]:
    """A profile that cannot be written does not cost the run its step."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        log.warning("cannot write the profile %s (%s); training goes on", folder, error)
