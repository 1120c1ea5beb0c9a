"""The `hotspa` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from hotspa_jax.config import load_config
from hotspa_jax.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hotspa", description="Hot-switch training of language models in JAX.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    train = commands.add_parser("train", help="train the model of a config")
    _add_config(train)
    train.set_defaults(run=_train)

    arguments = parser.parse_args(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    log = logging.getLogger("hotspa_jax")
    log.addHandler(handler)
    try:
        return arguments.run(arguments) or 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        log.removeHandler(handler)


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE", help="a YAML config")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as optimizer.lr=1e-4 or buckets.1.tp=4")


def _train(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from hotspa_jax.trainer import Trainer

    Trainer(config).fit()
