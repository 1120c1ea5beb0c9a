"""Takes real checkpoints through training, `hotspa export` and `hotspa generate`, and compares with Transformers.

It downloads the models, and needs torch and transformers. Everything is fp32 on CPUs.
"""

import argparse
import inspect
import json
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotspa_jax import Trainer
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.config import Config

MODELS = ("EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M")
# One step each. At a rate of zero the run holds the checkpoint as it was loaded.
CASES = {"loaded": (0.0, None), "trained": (1e-5, None), "lora": (1e-4, {"rank": 8})}
PROMPTS = (
    "In 1969, 600 million people watched as",
    "def fibonacci(n):",
    textwrap.__doc__ + inspect.getdoc(textwrap.shorten),
)
NEW_TOKENS = 48


def hotspa(*arguments: Any) -> str:
    command = [sys.executable, "-m", "hotspa_jax", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(name: str, folder: Path, lr: float, lora: dict[str, int] | None) -> Trainer:
    settings = {
        "output_dir": folder,
        "steps": 1,
        "precision": "fp32",
        "cpu_devices": 2,
        "model": {"from_pretrained": name, "lora": lora},
        "data": {"batch_documents": 2, "overlong": "truncate"},
        "optimizer": {"lr": lr, "schedule": "constant"},
        "buckets": [{"max_len": 64, "pp": 2}],
    }
    documents = [inspect.getsource(function) for function in (textwrap.wrap, textwrap.fill)]
    trainer = Trainer(Config.parse(settings, "benchmark"), documents=documents)
    trainer.step()
    return trainer


def logits(source: str | Path, ids: list[int], dtype: torch.dtype = torch.float32) -> np.ndarray:
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype)(torch.tensor([ids])).logits[0].numpy()


def compare(name: str, case: str, folder: Path) -> dict[str, Any]:
    trainer = train(name, folder / "run", *CASES[case])
    hotspa("export", folder / "run", out := folder / "out")
    run, tokenizer = StoredRun(folder / "run"), AutoTokenizer.from_pretrained(out)
    prompts = [run.tokenizer().tokenizer.prompt(text).tolist() for text in PROMPTS]
    ours, exported = np.asarray(trainer.model(prompts[-1])), logits(out, prompts[-1])

    theirs = AutoModelForCausalLM.from_pretrained(out)
    greedy = {"do_sample": False, "max_new_tokens": NEW_TOKENS}
    wanted = [theirs.generate(torch.tensor([ids]), **greedy)[0, len(ids) :].tolist() for ids in prompts]
    made = trainer.generate(prompts, max_tokens=NEW_TOKENS, temperature=0)
    shown = hotspa("generate", folder / "run", "--prompt", PROMPTS[0], "--max-tokens", NEW_TOKENS)
    return {
        "largest_logit": float(np.abs(exported).max()),
        "ours_against_export": float(np.abs(ours - exported).max()),
        "export_against_original": float(np.abs(exported - logits(name, prompts[-1])).max()),
        "export_against_its_fp64": float(np.abs(exported - logits(out, prompts[-1], torch.float64)).max()),
        "same_prompt_ids": tokenizer(list(PROMPTS))["input_ids"] == prompts,
        "greedy_tokens": sum(map(len, wanted)),
        "greedy_tokens_equal": int(np.equal(np.concatenate(made), np.concatenate(wanted)).sum()),
        "command_prints_the_same": shown == tokenizer.decode(wanted[0], skip_special_tokens=True) + "\n",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, results = parser.parse_args(), []
    for name in arguments.models:
        for case in arguments.cases:
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                results.append({"model": name, "case": case, **compare(name, case, Path(folder))})
            print(results[-1], flush=True)
    print(json.dumps({"results": results}))


if __name__ == "__main__":
    main()
