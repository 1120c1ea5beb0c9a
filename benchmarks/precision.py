"""Trains the demo in fp32 with AdamW, in fp16, and with 8-bit Adam, and compares the last losses and the state."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

from hotspa_jax import Trainer, load_config

DEMO = Path(__file__).parent.parent / "configs/demo.yaml"
RUNS = {"fp32": [], "fp16": ["precision=fp16"], "adamw8bit": ["optimizer.name=adamw8bit"]}
LAST = 10  # steps whose losses are averaged; every run has the same batches


def train(overrides: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(load_config(DEMO, [f"output_dir={folder}", "steps=200", *overrides]))
        steps = [trainer.step() for _ in range(trainer.steps)]
    return {
        "loss": statistics.mean(step["loss"] for step in steps[-LAST:]),
        "last_step_loss": steps[-1]["loss"],
        "skipped": sum(step["skipped"] for step in steps),
        "optimizer_bytes": sum(x.nbytes for x in jax.tree.leaves(trainer._state.optimizer)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for all three runs")
    overrides, results = parser.parse_args().overrides, {}
    for name, own in RUNS.items():
        results[name] = result = train(overrides + own)
        result["loss_ratio"] = result["loss"] / results["fp32"]["loss"]
        result["bytes_ratio"] = result["optimizer_bytes"] / results["fp32"]["optimizer_bytes"]
        print(name, result, file=sys.stderr)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
