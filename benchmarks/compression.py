"""Held-out loss and size of SmolLM2-135M: quantized or pruned after some training, and trained so from its start.

Every model has the same training, on the Python Language Reference as `pydoc` ships it. Each is exported, and scored by
Transformers, so this needs torch and compressed-tensors. Run again with the same --folder, and it goes on.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH = 256
# Each run's `compress`, and each export's run and options.
RUNS = {"dense": None, "int4": {"bits": 4}, "sparse": {"sparsity": "2:4"}}
EXPORTS = {
    "trained": ("dense", ""),
    "int8": ("dense", "--quantize int8"),
    "int4 rounded": ("dense", "--quantize int4 --calibration-tokens 0"),
    "int4 calibrated": ("dense", "--quantize int4 --calibration-tokens 16384"),
    "int4 trained": ("int4", "--quantize int4"),
    "2:4 pruned at once": ("at-once", ""),
    "2:4 trained": ("sparse", ""),
}
BASELINES = {"int4 calibrated": "int4 rounded", "int4 trained": "int4 rounded", "2:4 trained": "2:4 pruned at once"}


def hotspa(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "hotspa_jax", *map(str, arguments)], check=True, stdout=sys.stderr)


def documents() -> tuple[list[list[int]], list[list[int]]]:
    """For training, and held out. Some topics repeat others, so each paragraph is taken once."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    ids = AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs), verbose=False)["input_ids"]
    pieces = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]
    return [piece for n, piece in enumerate(pieces) if n % 12], pieces[::12]


def train(folder: Path, name: str, source: Path | str, compress: Any, steps: int, lr: float) -> None:
    config = {
        "output_dir": str(folder / name),
        "steps": steps,
        "precision": "fp32",
        "model": {"from_pretrained": str(source)},
        "compress": compress,
        "data": {"files": [str(folder / "train.jsonl")], "batch_documents": 2},
        "optimizer": {"lr": lr, "warmup_steps": steps // 10, "weight_decay": 0},
        "buckets": [{"max_len": LENGTH, "row_tokens": 2 * LENGTH}],
    }
    (folder / f"{name}.yaml").write_text(json.dumps(config))
    hotspa("train", "--config", folder / f"{name}.yaml")


def held_out_loss(source: Path | str, held_out: list[list[int]]) -> float:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        losses = [model(ids, labels=ids).loss.item() for ids in torch.tensor(held_out)[:, None]]
    return sum(losses) / len(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/compression"), help="it takes 8 GB")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    training, held_out = documents()
    if not (folder / "train.jsonl").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "train.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in training))

    print(f"{arguments.steps} steps of {2 * LENGTH} tokens; {len(held_out) * (LENGTH - 1):,} held-out targets")
    print("| model | loss | against trained | won back | MB |\n|---|--:|--:|--:|--:|")
    print(f"| original | {held_out_loss(MODEL, held_out):.4f} | | | |", flush=True)
    losses = {}
    for name, (run, options) in EXPORTS.items():
        out = folder / "exports" / name
        if not out.exists():
            if run in RUNS:
                train(folder, run, MODEL, RUNS[run], arguments.steps, arguments.lr)
            else:  # one step that changes nothing
                train(folder, run, folder / "exports/trained", RUNS["sparse"], steps=1, lr=0)
            hotspa("export", folder / run, out, "--dtype", "bf16", *options.split())
        loss = losses[name] = held_out_loss(out, held_out)
        lost = losses.get(BASELINES.get(name, ""), 0) - losses["trained"]
        won = f"{1 - (loss - losses['trained']) / lost:.0%}" if name in BASELINES else ""
        size = sum(path.stat().st_size for path in out.glob("*.safetensors")) / 1e6
        print(f"| {name} | {loss:.4f} | {loss / losses['trained'] - 1:+.2%} | {won} | {size:.0f} |", flush=True)
    print(json.dumps({"steps": arguments.steps, "lr": arguments.lr, "losses": losses}))


if __name__ == "__main__":
    main()
