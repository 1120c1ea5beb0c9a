"""The `hotspa` command: arguments in, text out.

Each command is a module here: its docstring is the summary, `declare` adds its arguments, and `run` does it. `run`
imports what is heavy, so that `hotspa --help` and a launcher start quickly.
"""

import argparse
import importlib
import logging
import signal
import sys
from collections.abc import Callable, Sequence

from hotspa_jax.console import BestEffort, say
from hotspa_jax.distributed.exits import abandon_job
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.storage import WRITE_ERRORS, without_credentials

COMMANDS = ("train", "launch", "data", "plan", "profile", "check", "eval", "report", "generate", "export")


def main(argv: Sequence[str] | None = None) -> int:
    return run(lambda: parse_and_run(argv))


def parse_and_run(argv: Sequence[str] | None) -> int | None:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(without_credentials(f"unrecognized arguments: {' '.join(rest)}"))
    if rest:  # argparse takes only the first run of them, up to the next option
        arguments.overrides += rest
    return arguments.run(arguments)


def run(command: Callable[[], int | None]) -> int:
    """Run a command and return its status, with its warnings and errors in the form that a user should see."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Warnings())
    log = logging.getLogger("hotspa_jax")
    log.addHandler(handler)
    log.propagate = False  # importing Grain or Orbax gives the root logger a handler, which would say it all again
    try:
        return command() or 0
    except (InputError, RunError) as error:
        say(without_credentials(f"error: {error}"))
        status = 2 if isinstance(error, InputError) else 1
    except OSError as error:
        if error.errno not in WRITE_ERRORS:
            raise
        say(f"error: {error.filename or 'a write failed'}: {error.strerror}")
        status = 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    finally:
        log.removeHandler(handler)
        log.propagate = True
        BestEffort(sys.stderr).flush()  # a warning that could not be written must not change the status
    abandon_job(status)
    return status


class _Warnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_credentials(f"warning: {super().format(record)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotspa", description="Hot-switch training of language models in JAX.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"hotspa_jax.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.declare(command)
        command.set_defaults(run=module.run)
    return parser
