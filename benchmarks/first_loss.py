"""Fine-tunes SmolLM2-135M on real text under two strategies, and compares its first loss with Transformers'.

It downloads the model, and needs torch and transformers.
"""

import inspect
import json
import statistics
import tempfile
import textwrap

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotspa_jax import Trainer
from hotspa_jax.config import Config

NAME = "HuggingFaceTB/SmolLM2-135M"
BATCH, LONGEST = 8, 256


def main() -> None:
    functions = [f for module in (textwrap, statistics) for _, f in inspect.getmembers(module, inspect.isfunction)]
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    # The same ids for both: Transformers splits digits in its own way, not as tokenizer.json says.
    documents = [tokenizer(inspect.getsource(f))["input_ids"][:LONGEST] for f in functions[:BATCH]]
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "steps": 3,
            "precision": "fp32",
            "cpu_devices": 6,
            "dispatch": "by_length",
            "model": {"from_pretrained": NAME},
            "data": {"batch_documents": BATCH, "shuffle": False},
            "optimizer": {"lr": 1e-4, "schedule": "constant"},
            "buckets": [{"max_len": 192, "tp": 3}, {"max_len": LONGEST, "tp": 3, "pp": 2}],
        }
        trainer = Trainer(Config.parse(settings, "benchmark"), documents=documents)
        steps = [trainer.step() for _ in range(trainer.steps)]

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    with torch.no_grad():
        sums = [model(ids := torch.tensor([d]), labels=ids).loss.item() * (len(d) - 1) for d in documents]
    expected, losses = sum(sums) / steps[0]["targets"], [step["loss"] for step in steps]
    error = abs(losses[0] / expected - 1)
    print(
        json.dumps(
            {"losses": losses, "transformers": expected, "relative_error": error, "buckets": steps[0]["buckets"]}
        )
    )


if __name__ == "__main__":
    main()
