"""Write one HTML page about a run, finished or not: loss, throughput, padding, and time by bucket and switch."""

import argparse
import sys

from hotspa_jax import storage
from hotspa_jax.console import BestEffort
from hotspa_jax.errors import InputError


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's output_dir")
    parser.add_argument("--out", metavar="FILE", help="default: RUN_DIR/report.html")


def run(arguments: argparse.Namespace) -> None:
    folder = storage.locate(arguments.run_dir)
    path = storage.locate(arguments.out) if arguments.out else folder / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: {path} should end in .html")
    from hotspa_jax.tools.report.page import render

    page = render(folder)
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; --out names another file") from None
    print(f"wrote {path}", file=BestEffort(sys.stdout))
