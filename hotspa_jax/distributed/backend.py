"""Sets the flags and variables that JAX's back end reads when it starts."""

import contextlib
import logging
import os
from collections.abc import Mapping

import jax

from hotspa_jax._compat import backend_has_started
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.gpus import visible_kinds
from hotspa_jax.distributed.ranks import find_rank
from hotspa_jax.distributed.startup import join_job

log = logging.getLogger("hotspa_jax")
# XLA aborts, with a native stack trace, when a device has waited 30 or 40 s for another. But a replica with fewer rows
# waits by design, and a real hang is the watchdog's to end.
PATIENCE_SECONDS = 7 * 24 * 3600
XLA_FLAGS = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": PATIENCE_SECONDS,
    "xla_cpu_collective_call_terminate_timeout_seconds": PATIENCE_SECONDS,
    "xla_cpu_collective_timeout_seconds": PATIENCE_SECONDS,  # Gloo's, between processes
    "xla_gpu_executable_warn_stuck_timeout": PATIENCE_SECONDS,
    "xla_gpu_executable_terminate_timeout": PATIENCE_SECONDS,
    "xla_gpu_first_collective_call_warn_stuck_timeout_seconds": PATIENCE_SECONDS,
    "xla_gpu_first_collective_call_terminate_timeout_seconds": PATIENCE_SECONDS,
    # Processes that share out tuning wait for each other, but ours compile in threads, in any order.
    "xla_gpu_shard_autotuning": "false",
}
# Processes that each time kernels pick different ones, may then order their collectives differently, and deadlock.
SEVERAL_PROCESSES_FLAGS = {"xla_gpu_autotune_level": 0}
# XLA schedules by a model of the GPU, so unlike GPUs would run one program's collectives in different orders.
MIXED_GPUS_FLAGS = {
    "xla_gpu_enable_latency_hiding_scheduler": "false",
    "xla_gpu_enable_analytical_sol_latency_estimator": "false",
}
# NCCL gives a send this many channels wherever its communicator spans hosts, even over NVLink. Its default is 1 or 2.
SEVERAL_PROCESSES_VARIABLES = {"NCCL_NCHANNELS_PER_NET_PEER": "4"}


def backend_variables(environment: Mapping[str, str], several_processes: bool, pool_share: float) -> dict[str, str]:
    """What to add to or change in `environment`. The user's own settings win."""
    flags: dict[str, object] = dict(XLA_FLAGS)
    variables = {}
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in environment:
        variables["XLA_CLIENT_MEM_FRACTION"] = str(pool_share)
    if several_processes:
        flags |= SEVERAL_PROCESSES_FLAGS
        variables |= SEVERAL_PROCESSES_VARIABLES
    return {name: value for name, value in variables.items() if name not in environment} | _added(flags, environment)


def _added(flags: Mapping[str, object], environment: Mapping[str, str]) -> dict[str, str]:
    """XLA_FLAGS with those of `flags` that it lacks, or nothing if it lacks none."""
    theirs = environment.get("XLA_FLAGS", "")
    ours = [f"--{name}={value}" for name, value in flags.items() if name not in theirs]
    return {"XLA_FLAGS": " ".join([*ours, theirs]).strip()} if ours else {}


def configure_backend(cpu_devices: int | None, pool_share: float) -> None:
    """Set what the back end reads when it starts, and join the launcher's job. XLA takes `pool_share` of a GPU."""
    several_processes = peers.count() > 1 if jax.distributed.is_initialized() else find_rank(os.environ) is not None
    variables = backend_variables(os.environ, several_processes, pool_share)
    if "XLA_FLAGS" in variables and _has_started_on_gpus():
        log.warning(
            "JAX started before the Trainer, so XLA lacks the flags that keep a job on several GPUs from aborting or "
            "hanging; create the Trainer first, or set XLA_FLAGS='%s'",
            variables["XLA_FLAGS"],
        )
    os.environ.update(variables)
    if cpu_devices is not None:
        with contextlib.suppress(RuntimeError):  # a back end that already runs keeps its devices
            jax.config.update("jax_num_cpu_devices", max(cpu_devices, jax.config.jax_num_cpu_devices))
            if "cpu" not in (jax.config.jax_platforms or ""):
                jax.config.update("jax_platforms", "cpu")
    include_cpu_backend()
    join_job()
    if peers.count() > 1 and not backend_has_started() and _mixes_gpus():
        os.environ.update(_added(MIXED_GPUS_FLAGS, os.environ))


def include_cpu_backend() -> None:
    """Read JAX_PLATFORMS=cuda as cuda,cpu, since weights are quantized and merged on the CPU. The first stays first."""
    platforms = jax.config.jax_platforms
    if platforms and "cpu" not in platforms.split(",") and not backend_has_started():
        jax.config.update("jax_platforms", f"{platforms},cpu")


def _mixes_gpus() -> bool:
    """Ask the processes' drivers, since JAX can tell only once XLA has read its flags."""
    seen = peers.exchange([] if jax.config.jax_platforms == "cpu" else visible_kinds(), channel="kinds")
    return len({kind for kinds in seen.values() for kind in kinds}) > 1


def _has_started_on_gpus() -> bool:
    return backend_has_started() and jax.default_backend() == "gpu" and jax.device_count() > 1
