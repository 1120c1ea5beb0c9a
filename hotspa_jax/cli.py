"""The `hotspa` command."""

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hotspa_jax.config import load_config
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.launch.exits import abandon_job
from hotspa_jax.launch.hostfile import read_hostfile
from hotspa_jax.launch.ranks import find_rank
from hotspa_jax.launch.sites import Ssh, host_sites, local_site
from hotspa_jax.launch.supervisor import supervise
from hotspa_jax.run.output import BestEffort, say


def main(argv: Sequence[str] | None = None) -> int:
    return run(lambda: dispatch(argv))


def dispatch(argv: Sequence[str] | None) -> int | None:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if any(word.startswith("-") for word in rest):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    arguments.overrides += rest  # argparse takes only the first run of them, up to the next option
    return arguments.run(arguments)


def run(command: Callable[[], int | None]) -> int:
    """Run a command and return its status, with its warnings and errors in the form that a user should see."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    log = logging.getLogger("hotspa_jax")
    log.addHandler(handler)
    try:
        return command() or 0
    except (InputError, RunError) as error:
        say(f"error: {error}")
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    finally:
        log.removeHandler(handler)
        BestEffort(sys.stderr).flush()  # a warning that could not be written must not change the status
    abandon_job(status)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotspa", description="Hot-switch training of language models in JAX.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int | None], summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--config", required=True, metavar="FILE", help="a YAML config")
        sub.add_argument("overrides", nargs="*", metavar="key=value", help="such as optimizer.lr=1e-4, buckets.1.tp=4")
        sub.set_defaults(run=command)
        return sub

    train = add("train", _train, "train the model of a config")
    train.add_argument("--stop-status", type=_up_to(255), metavar="N", help="exit with N, not 0, if stopped unfinished")
    add("data", _data, "build a config's token cache ahead of training, with no GPU")
    check = add("check", _check, "compile a config for GPUs that are not there, and say whether it fits them")
    check.add_argument("--gpu", required=True, choices=("h100", "a100"), type=str.lower, help="each has 80 GB")
    check.add_argument("--gpus", required=True, type=_up_to(65536), metavar="N", help="how many, over all hosts")
    check.add_argument("--hosts", type=_up_to(65536), metavar="N", help="default: one for each 8 GPUs")
    check.add_argument("--json", action="store_true", help="end with the report as one line of JSON")
    launch = add("launch", _launch, "start and supervise the processes of one job")
    where = launch.add_mutually_exclusive_group(required=True)
    where.add_argument("--processes", type=_up_to(9999), metavar="N", help="run N processes on this machine")
    where.add_argument("--hostfile", type=Path, metavar="FILE", help="run over SSH; a line is `ADDRESS slots=8`")
    launch.add_argument("--port", type=_up_to(65535), help="where process 0 listens (default: a free port)")
    ssh = launch.add_argument_group("with --hostfile")
    ssh.add_argument("--coordinator", metavar="ADDRESS", help="how the others reach the first host (default: its line)")
    ssh.add_argument("--ssh-port", type=_up_to(65535), metavar="PORT", help="the port of the hosts' sshd")
    ssh.add_argument("--ssh-option", action="append", default=[], metavar="KEY=VALUE", help="as after ssh -o")
    ssh.add_argument("--python", default=sys.executable, metavar="PATH", help="the hosts' Python (default: this one)")
    ssh.add_argument("--env", action="append", default=[], metavar="NAME", help="pass this variable on too")
    return parser


def _up_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"should be a whole number from 1 to {most}, but is {text!r}")
        return int(text)

    return parse


def _train(arguments: argparse.Namespace) -> int | None:
    config = load_config(arguments.config, arguments.overrides)
    if config.cpu_devices and find_rank(os.environ) and sys.stdout:
        _mute_native_output()
    from hotspa_jax.trainer import Trainer

    trainer = Trainer(config)
    trainer.fit()
    return arguments.stop_status if trainer.steps_done < trainer.steps else None


def _mute_native_output() -> None:
    """Keep standard output for Python. Gloo announces each of its connections there, and has no option not to."""
    descriptor = sys.stdout.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", buffering=1, encoding=sys.stdout.encoding, errors="replace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _data(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from hotspa_jax.data.corpus import corpus_for
    from hotspa_jax.model.settings import resolve_architecture
    from hotspa_jax.run.display import RunConsole

    console = RunConsole()
    console.print(corpus_for(config, resolve_architecture(config.model).vocab_size, console).summary)


def _check(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from hotspa_jax.check import check, show

    report = check(config, arguments.gpu, arguments.gpus, arguments.hosts)
    show(report)
    if arguments.json:
        print(json.dumps(report))


def _launch(arguments: argparse.Namespace) -> int:
    load_config(arguments.config, arguments.overrides)
    if (arguments.coordinator or "").count(":") == 1:
        raise InputError(f"--coordinator {arguments.coordinator}: takes an address alone; the port goes in --port")
    if arguments.hostfile:
        ssh = Ssh(arguments.ssh_port, arguments.ssh_option, arguments.python, arguments.env)
        sites = host_sites(read_hostfile(arguments.hostfile), ssh)
    else:
        sites = [local_site(arguments.processes)]
    train = ["-m", "hotspa_jax", "train", f"--config={arguments.config}", *arguments.overrides]
    return supervise(sites, train, arguments.coordinator if arguments.hostfile else None, arguments.port)
