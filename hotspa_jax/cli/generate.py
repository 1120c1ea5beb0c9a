"""Continue a prompt with a run's newest checkpoint, or chat with it."""

import argparse
import contextlib
import math
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator

from hotspa_jax.cli.arguments import up_to
from hotspa_jax.console import say
from hotspa_jax.errors import InputError

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's output_dir; it may still be training")
    parser.add_argument("--prompt", metavar="TEXT", help="the text to continue; with --chat, the first message")
    parser.add_argument("--chat", action="store_true", help="answer each line of input, through the chat template")
    parser.add_argument("--max-tokens", type=up_to(2**24), default=256, metavar="N", help="new ones; default: 256")
    parser.add_argument(
        "--temperature", type=_temperature, metavar="T", help="default: 0, greedy; 1 with --top-k or --seed"
    )
    parser.add_argument("--top-k", type=up_to(2**24), metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--seed", type=_seed, metavar="N", help="the same seed gives the same sample")
    parser.add_argument("--tokenizer", metavar="NAME", help="a hub name or a folder, in place of the run's")


def run(arguments: argparse.Namespace) -> None:
    if arguments.prompt is None and not arguments.chat:
        raise InputError("give --prompt TEXT, or --chat")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPUs may be training
    from hotspa_jax.checkpoint.stored import StoredRun
    from hotspa_jax.distributed.backend import include_cpu_backend
    from hotspa_jax.tools.generate import Writer

    include_cpu_backend()
    temperature = arguments.temperature
    if temperature is None:
        samples = arguments.top_k is not None or arguments.seed is not None
        temperature = 1.0 if samples else 0.0
    seed = secrets.randbits(64) if arguments.seed is None else arguments.seed
    stored = StoredRun(arguments.run_dir)
    files = stored.tokenizer(arguments.tokenizer)
    writer = Writer(stored, files, arguments.max_tokens, temperature, arguments.top_k, seed)
    try:
        if arguments.chat:
            _chat(writer.chat(), arguments.prompt)
        else:
            _show(writer.complete(arguments.prompt))
    except BrokenPipeError:  # the reader has enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _chat(answer: Callable[[str], Iterator[str]], first: str | None) -> None:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    for question in _questions(first, interactive):
        try:
            _show(answer(question))
        except InputError as error:
            if not interactive:  # in a pipe, the later answers would be taken for other questions'
                raise
            say(f"error: {error}")


def _questions(first: str | None, interactive: bool) -> Iterator[str]:
    if first:
        yield first
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
        print("Ctrl-D ends the chat.")
    try:
        while True:
            if line := input("> " if interactive else "").strip():
                yield line
    except EOFError:
        if interactive:
            print()
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not {error.encoding}: {error.reason}") from None


def _show(pieces: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for piece in pieces:
        piece = CONTROLS.sub("\ufffd", piece) if sys.stdout.isatty() else piece
        print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print(flush=True)


def _temperature(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number from 0 up, but is {text!r}")


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be a whole number from 0 up, but is {text!r}")
    return int(text)
