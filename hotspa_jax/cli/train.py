"""Train the model of a config."""

import argparse
import os
import sys

from hotspa_jax.cli.arguments import add_config, up_to
from hotspa_jax.config import load_config
from hotspa_jax.config.data import missing_files
from hotspa_jax.console import say
from hotspa_jax.distributed.early_stop import stopping_early
from hotspa_jax.distributed.exits import abandon_job
from hotspa_jax.distributed.ranks import find_rank
from hotspa_jax.errors import DivergenceError


def declare(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--stop-status", type=up_to(255), metavar="N", help="exit with N, not 0, if stopped unfinished")
    parser.add_argument("--divergence-status", type=up_to(255), default=1, metavar="N", help="exit with N if diverged")


def run(arguments: argparse.Namespace) -> int | None:
    with stopping_early(arguments.stop_status or 0):
        try:
            is_finished = _train(arguments)
        except DivergenceError as error:
            say(f"error: {error}")
            abandon_job(arguments.divergence_status)
            return arguments.divergence_status
    return None if is_finished else arguments.stop_status


def _train(arguments: argparse.Namespace) -> bool:
    """Return whether the last step is done."""
    config = load_config(arguments.config, arguments.overrides)
    if not config.data.files:  # only the library can do without
        raise missing_files()
    if config.cpu_devices and find_rank(os.environ) and sys.stdout:
        _mute_native_output()
    import jax

    from hotspa_jax.trainer import Trainer

    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    trainer = Trainer(config)
    trainer.fit()
    return trainer.steps_done >= trainer.steps


def _mute_native_output() -> None:
    """Keep standard output for Python. Gloo announces each of its connections there, and has no option not to."""
    descriptor = sys.stdout.fileno()
    sys.stdout = os.fdopen(os.dup(descriptor), "w", buffering=1, encoding=sys.stdout.encoding, errors="replace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
