"""Build a config's token cache ahead of training, with no GPU."""

import argparse

from hotspa_jax.commands.arguments import add_config
from hotspa_jax.config import load_config


def declare(parser: argparse.ArgumentParser) -> None:
    add_config(parser)


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from hotspa_jax.data.corpus import corpus_for
    from hotspa_jax.model.settings import resolve_architecture
    from hotspa_jax.run.display import RunConsole

    console = RunConsole()
    console.print(corpus_for(config, resolve_architecture(config.model).vocab_size, console).summary)
