"""Start and supervise the processes of one job."""

import argparse
import sys
from pathlib import Path

from hotspa_jax.cli.arguments import add_config, up_to
from hotspa_jax.config import load_config
from hotspa_jax.distributed.restarts import DIVERGED, STOPPED
from hotspa_jax.errors import InputError
from hotspa_jax.launch.hostfile import read_hostfile
from hotspa_jax.launch.sites import Ssh, host_sites, local_site
from hotspa_jax.launch.supervisor import supervise


def declare(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--processes", type=up_to(9999), metavar="N", help="run N processes on this machine")
    where.add_argument("--hostfile", type=Path, metavar="FILE", help="run over SSH; a line is `ADDRESS slots=8`")
    parser.add_argument("--port", type=up_to(65535), help="where process 0 listens (default: a free port)")
    parser.add_argument("--restarts", type=_count, default=0, metavar="N", help="start again after up to N failures")
    ssh = parser.add_argument_group("with --hostfile")
    ssh.add_argument("--coordinator", metavar="ADDRESS", help="how the others reach the first host (default: its line)")
    ssh.add_argument("--ssh-port", type=up_to(65535), metavar="PORT", help="the port of the hosts' sshd")
    ssh.add_argument("--ssh-option", action="append", default=[], metavar="KEY=VALUE", help="as after ssh -o")
    ssh.add_argument("--python", default=sys.executable, metavar="PATH", help="the hosts' Python (default: this one)")
    ssh.add_argument("--env", action="append", default=[], metavar="NAME", help="pass this variable on too")


def run(arguments: argparse.Namespace) -> int:
    load_config(arguments.config, arguments.overrides)
    if (arguments.coordinator or "").count(":") == 1:
        raise InputError(f"--coordinator {arguments.coordinator}: takes an address alone; the port goes in --port")
    if arguments.hostfile:
        ssh = Ssh(arguments.ssh_port, arguments.ssh_option, arguments.python, arguments.env)
        sites = host_sites(read_hostfile(arguments.hostfile), ssh)
    else:
        sites = [local_site(arguments.processes)]
    statuses = f"--stop-status={STOPPED}", f"--divergence-status={DIVERGED}"
    train = ["-m", "hotspa_jax", "train", *statuses, f"--config={arguments.config}", *arguments.overrides]
    coordinator = arguments.coordinator if arguments.hostfile else None
    return supervise(sites, train, coordinator, arguments.port, arguments.restarts)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be a whole number, 0 or more, got {text!r}")
    return int(text)
