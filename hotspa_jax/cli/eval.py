"""Measure a run's newest checkpoint on held-out data."""

import argparse
import json
import math


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's output_dir; it may be training")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as eval.files=held-out.jsonl")
    parser.add_argument("--json", action="store_true", help="end with the result as one line of JSON")


def run(arguments: argparse.Namespace) -> None:
    from hotspa_jax.distributed import peers
    from hotspa_jax.monitor.display import describe
    from hotspa_jax.tools.evaluate import evaluate_run

    score = evaluate_run(arguments.run_dir, arguments.overrides)
    if peers.rank() > 0:
        return
    print(f"held out {score.pop('data')}\nstep {score['step']}: {describe(score)}")
    if arguments.json:
        print(json.dumps({key: value if math.isfinite(value or 0) else None for key, value in score.items()}))
