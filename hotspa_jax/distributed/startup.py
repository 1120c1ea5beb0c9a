"""Joins this process to its job, on `jax.distributed`."""

import json
import os
import signal
import threading

import jax

from hotspa_jax._compat import backend_has_started, bind_gloo, distributed_state
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.addresses import Address, await_listener, check_free, is_loopback, own_address
from hotspa_jax.distributed.exits import abandon_job_on_exceptions
from hotspa_jax.distributed.gpus import assign_gpus, visible_gpus
from hotspa_jax.distributed.ranks import Rank, find_rank, read_count
from hotspa_jax.errors import InputError

JOIN_SECONDS = 600
# After this long without a sign of one process, all abort. Heartbeats have their own thread, so slow is not silent.
HEARTBEAT_SECONDS = 30


def join_job() -> None:
    """Connect to the job and take GPUs, unless this process runs alone or its caller has set up `jax.distributed`."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        _stop_on_sigusr1()
    if jax.distributed.is_initialized():
        return
    rank = find_rank(os.environ)
    if rank is not None:
        _connect(rank)
        peers.has_joined.set()
        _bind_collectives(rank.coordinator)
        abandon_job_on_exceptions()
    if rank is not None or "HOTSPA_GPUS" in os.environ:
        _take_gpus(rank)


def _connect(rank: Rank) -> None:
    if backend_has_started():
        raise InputError(
            f"this is process {rank.index} of {rank.processes}, but JAX has already started alone; "
            "create the Trainer before using JAX, or call jax.distributed.initialize first"
        )
    coordinator = rank.coordinator
    seconds = read_count(os.environ, "HOTSPA_JOIN_SECONDS", JOIN_SECONDS)
    if rank.index == 0:
        check_free(coordinator)
    else:
        await_listener(coordinator, seconds)
    # gRPC would look for the coordinator through a site's HTTP proxy.
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [exempt, coordinator.host]))  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    jax.distributed.initialize(
        str(coordinator),
        rank.processes,
        rank.index,
        cluster_detection_method="deactivate",
        initialization_timeout=seconds + 30,  # after `await_listener` has named the cause
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        coordinator_bind_address=str(coordinator) if is_loopback(coordinator.host) else None,
    )


def _bind_collectives(coordinator: Address) -> None:
    """Keep Gloo to the coordinator's network, and all of a local job to loopback.

    Left alone Gloo listens wherever the host's name resolves to, and JAX has no option for that.
    """
    if is_loopback(coordinator.host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        bind_gloo(lambda: own_address(coordinator))


def _stop_on_sigusr1() -> None:
    """Treat SIGUSR1 as SIGTERM. mpirun follows a SIGTERM with SIGKILL too soon to save, but only passes SIGUSR1 on."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))


def _take_gpus(rank: Rank | None) -> None:
    """Compare the GPUs that all processes see, and limit JAX to this process's share."""
    seen = [[] if jax.config.jax_platforms == "cpu" else visible_gpus()]
    if rank is not None:
        store = distributed_state().client
        store.key_value_set(f"hotspa/gpus/{rank.index}", json.dumps(seen[0]))
        store.wait_at_barrier("hotspa/gpus", JOIN_SECONDS * 1000)
        told = dict(store.key_value_dir_get("hotspa/gpus/"))
        seen = [json.loads(told[f"hotspa/gpus/{index}"]) for index in range(rank.processes)]
    if jax.config.read("jax_cuda_visible_devices") == "all":  # the user's own choice wins
        most = read_count(os.environ, "HOTSPA_GPUS", 0) or None
        own = assign_gpus(seen, most)[rank.index if rank else 0]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)) or "all")
