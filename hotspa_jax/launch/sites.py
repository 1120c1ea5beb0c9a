"""Where a job's processes run: for each host, the command that reaches its agent and what its workers get."""

import dataclasses
import os
import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from hotspa_jax.distributed.addresses import LOOPBACK, is_loopback, is_this_machine
from hotspa_jax.errors import InputError
from hotspa_jax.launch.hostfile import Host

AGENT = ("-m", "hotspa_jax.launch.agent")
# Each end of a link gives the other up after about this long.
SILENCE_SECONDS = 20
SSH_DEFAULTS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    f"ServerAliveInterval={SILENCE_SECONDS // 4}",
    "ServerAliveCountMax=3",
)
PASSED_PREFIXES = ("HOTSPA_", "JAX_", "XLA_", "TF_", "NCCL_", "CUDA_", "HF_", "AWS_", "TENSORSTORE_", "PYTHON")
PASSED_NAMES = ("PATH", "LD_LIBRARY_PATH", "GOOGLE_APPLICATION_CREDENTIALS", "STORAGE_EMULATOR_HOST")
NOT_PASSED = ("CUDA_VISIBLE_DEVICES", "PYTHONHOME")  # they describe one host


@dataclasses.dataclass(frozen=True)
class Site:
    name: str
    address: str  # as the job's other processes know it
    command: tuple[str, ...]
    processes: int
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_spare: bool = False


@dataclasses.dataclass(frozen=True)
class Ssh:
    port: int | None = None
    options: Sequence[str] = ()  # as after ssh's -o
    python: str = sys.executable
    variables: Sequence[str] = ()  # names to pass on, beside the usual ones

    def command(self, host: Host) -> tuple[str, ...]:
        # Only what finds the agent goes here, where `ps` shows it. Tokens and the rest travel with its orders.
        paths = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in os.environ]
        agent = shlex.join([self.python, *AGENT, str(SILENCE_SECONDS + 5)])
        exports = [shlex.join(["export", path]) for path in paths]
        remote = " && ".join([shlex.join(["cd", str(Path.cwd())]), *exports, f"exec {agent}"])
        # ssh keeps the first value of each option, so the user's win.
        options = [word for option in (*self.options, *SSH_DEFAULTS) for word in ("-o", option)]
        port = ["-p", str(self.port)] if self.port else []
        user = ["-l", host.user] if host.user else []
        return ("ssh", "-T", *port, *user, *options, "--", host.address, remote)

    def environment(self) -> dict[str, str]:
        if missing := [name for name in self.variables if name not in os.environ]:
            raise InputError(f"--env {missing[0]}: there is no such variable here to pass on")
        usual = [name for name in os.environ if name.startswith(PASSED_PREFIXES) or name in PASSED_NAMES]
        return {name: os.environ[name] for name in (set(usual) - set(NOT_PASSED)) | set(self.variables)}


def local_site(processes: int) -> Site:
    return Site("this machine", LOOPBACK, (sys.executable, *AGENT), processes)


def host_sites(hosts: Sequence[Host], ssh: Ssh) -> list[Site]:
    sites = []
    for host in hosts:
        # As under mpirun, this machine needs no sshd. A port or a user may lead elsewhere, as into a container.
        here = not (ssh.port or host.user) and is_this_machine(host.address)
        command = (sys.executable, *AGENT) if here else ssh.command(host)
        address = host.address
        if len(hosts) == 1:
            address = LOOPBACK
        elif is_loopback(address):
            address = socket.gethostname()
        variables = ssh.environment() | ({"HOTSPA_GPUS": "1"} if host.slots else {})
        sites.append(Site(host.address, address, command, host.slots or 1, variables, host.is_spare))
    return sites
