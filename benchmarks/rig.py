"""The rig: a cluster at 1/16 scale, on one Linux machine with two cores. It needs root and iproute2.

Two hosts are network namespaces, each pinned to one core and joined by a link held to 1 Gbit/s. Each
runs two processes of one CPU device, with Gloo collectives. Two processes share a core, so a device that
waits hands its time to its neighbour: the rig undercharges idle time.
"""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # they exist inside the two namespaces only
LINK = "wire"
PROCESSES = 4
PORT = 29500

# With lengths divided by 16, this keeps the ratios of compute to traffic that 7B has at 32K.
MODEL = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 2048,
}


@dataclasses.dataclass
class Rig:
    namespaces: tuple[str, ...]
    processes: list[subprocess.Popen] = dataclasses.field(default_factory=list)

    def start(self, host: int, command: Sequence[str], env: Mapping[str, str] | None = None) -> subprocess.Popen:
        """Start a command on a host. Gloo binds to the host's name, so that is set to its address."""
        cores = sorted(os.sched_getaffinity(0))
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', ADDRESSES[host]]
        pinned = ["taskset", "--cpu-list", str(cores[host % len(cores)])]
        inside = ["ip", "netns", "exec", self.namespaces[host], *named, *pinned, *command]
        self.processes.append(subprocess.Popen(inside, env={**os.environ, **(env or {})}, start_new_session=True))
        return self.processes[-1]

    def run_job(self, command: Sequence[str]) -> None:
        """Run a command as the job's four processes, and wait for them."""
        job = [self.start(rank // 2, command, {"RIG_RANK": str(rank)}) for rank in range(PROCESSES)]
        while set(statuses := [process.poll() for process in job]) != {0}:
            if any(statuses):
                raise SystemExit(f"the job failed on the rig; its processes' statuses are {statuses}")
            time.sleep(0.2)

    def cut_link(self) -> None:
        _run("ip", "-n", self.namespaces[0], "link", "set", LINK, "down")


@contextlib.contextmanager
def build() -> Iterator[Rig]:
    """Build the rig, and remove it with all that runs on it, also after an error, Ctrl-C or SIGTERM."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        raise SystemExit("the rig makes network namespaces: run it as root, with iproute2 installed")
    rig = Rig(tuple(f"hotspa-{os.getpid()}-{host}" for host in range(len(ADDRESSES))))
    with contextlib.ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _exit_once))
        for namespace in rig.namespaces:
            _run("ip", "netns", "add", namespace)
            undo.callback(_remove, namespace, rig)
        near, far = rig.namespaces
        _run("ip", "-n", near, "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", far)
        for namespace, address in zip(rig.namespaces, ADDRESSES, strict=True):
            _run("ip", "-n", namespace, "address", "add", f"{address}/24", "dev", LINK)
            _run("ip", "-n", namespace, "link", "set", "lo", "up")
            _run("ip", "-n", namespace, "link", "set", LINK, "up")
            shape = ("root", "tbf", "rate", "1gbit", "burst", "256kb", "latency", "200ms")
            _run("tc", "-n", namespace, "qdisc", "add", "dev", LINK, *shape)
        yield rig


def enter() -> bool:
    """Outside the rig: run this script on it, to its end, and return False. On it: join the job, and return True."""
    if "RIG_RANK" not in os.environ:
        with build() as rig:
            rig.run_job([sys.executable, *sys.argv])
        return False
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    rank = int(os.environ["RIG_RANK"])
    jax.distributed.initialize(f"{ADDRESSES[0]}:{PORT}", PROCESSES, rank, cluster_detection_method="deactivate")
    return True


def link_bytes() -> int:
    """On a host: the bytes that have crossed the link so far, both ways, with their headers."""
    counters = Path("/sys/class/net") / LINK / "statistics"
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))


def _exit_once(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # `timeout` sends two, and the second would cut the clean-up short
    sys.exit(128 + number)


def _remove(namespace: str, rig: Rig) -> None:
    for pid in _run("ip", "netns", "pids", namespace).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    for process in rig.processes:
        process.kill()
        process.wait()
    _run("ip", "netns", "delete", namespace)


def _run(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
