"""How well the devices are used: MFU, peak memory, and profiles on request."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from hotspa_jax.config import Config
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.planner.machines import known_gpu
from hotspa_jax.step.hot import Buffers, Watch


def usage(devices: Sequence[jax.Device], flops: float, seconds: float) -> dict[str, Any]:
    """Each is None where the devices do not tell: on CPUs, and MFU on a GPU whose peak is not listed."""
    gpu = known_gpu(devices[0].device_kind)
    return {
        "mfu": flops / seconds / (gpu.flops * len(devices)) if gpu else None,
        "peak_memory_bytes": max(_memory(devices, "peak_bytes_in_use"), default=None),
    }


def memory_pool(devices: Sequence[jax.Device]) -> int | None:
    return min(_memory(devices, "bytes_limit"), default=None)


def _memory(devices: Sequence[jax.Device], statistic: str) -> list[int]:
    local = (device.memory_stats() or {} for device in devices if device.process_index == jax.process_index())
    return [stats[statistic] for stats in local if stats.get(statistic)]


@contextlib.contextmanager
def profiled(config: Config, step: int) -> Iterator[Watch]:
    """Trace the step if the config asks. Yields a watch that saves the memory profiles that it asks for."""
    folder = config.output_dir / "profile" / f"step-{step}"

    def watch(bucket: Bucket | None, buffers: Buffers) -> None:
        if bucket is not None and step in config.profile.memory_steps:
            jax.block_until_ready(buffers)
            folder.mkdir(parents=True, exist_ok=True)
            name = f"memory-bucket-{bucket.max_len}-process-{jax.process_index()}.prof"
            jax.profiler.save_device_memory_profile(folder / name)

    with jax.profiler.trace(folder) if step in config.profile.trace_steps else contextlib.nullcontext():
        yield watch
