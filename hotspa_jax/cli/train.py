"""Train the model of a config."""

import argparse
import os
import sys

from hotspa_jax.cli.arguments import add_config, up_to
from hotspa_jax.config import load_config
from hotspa_jax.config.data import missing_files
from hotspa_jax.distributed.ranks import find_rank


def declare(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--stop-status", type=up_to(255), metavar="N", help="exit with N, not 0, if stopped unfinished")


def run(arguments: argparse.Namespace) -> int | None:
    config = load_config(arguments.config, arguments.overrides)
    if not config.data.files:  # only the library can do without
        raise missing_files()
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
