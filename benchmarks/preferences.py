"""DPO and GRPO against TRL's trainers, on the two SmolLM2 recipes: whether DPO's steps agree, and a step's seconds.

Each contender runs in a process of its own, in fp32 on CPUs. TRL gets no recompute, stored reference log-probabilities,
and the best of several micro-batch sizes. Under GRPO no group's rewards tie, so both train on every completion.

    python examples/orders.py && python benchmarks/preferences.py
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from hotspa_jax import load_config
from hotspa_jax.config import Config

CONFIGS = Path(__file__).parent.parent / "configs"
MICRO_BATCHES = {"dpo": (8, 4, 2, 1), "grpo": (32, 8, 4)}
# Otherwise glibc maps each large tensor afresh, and on some virtual machines the page faults decide the race.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
COMPARED = ("loss", "grad_norm", "rewards/chosen", "rewards/rejected", "rewards/margins")
TOLERANCE = 2e-3


def never_tied(completions: list[Any], **_: Any) -> list[float]:
    return [float(number % 2) for number in range(len(completions))]


def config_of(job: str, steps: int, folder: str) -> Config:
    """The job `agreement` trains all weights, since the two would draw different adapters."""
    changes: dict[str, Any] = {"output_dir": folder, "steps": steps, "eval.files": [], "data.shuffle": False}
    changes |= {
        "optimizer": {"schedule": "constant", "lr": 1e-5, "weight_decay": 0, "eps": 1e-6},
        "watch.time_every": None,
    }
    if job == "agreement":
        changes |= {"model.lora": None, "data.batch_documents": 2}
    if job == "grpo":
        changes["objective.reward"] = f"{__file__}:never_tied"
    return load_config(CONFIGS / f"smollm2-{'grpo' if job == 'grpo' else 'dpo'}.yaml", changes)


def records_of(config: Config) -> list[dict[str, Any]]:
    lines = Path(str(config.data.files[0])).read_text().splitlines()
    return [json.loads(line) for line in lines[: config.steps * config.data.batch_documents]]


def ours(config: Config) -> list[dict[str, Any]]:
    from hotspa_jax import Trainer

    trainer = Trainer(config, documents=records_of(config))
    return [trainer.step() for _ in range(trainer.steps)]


def trls(config: Config, micro_batch: int) -> list[dict[str, Any]]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    steps: list[dict[str, Any]] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                steps.append(logs | {"seconds": time.perf_counter() - self.start})

    objective = config.objective
    optimizer = config.optimizer
    batch = config.data.batch_documents * (objective.group if objective.name == "grpo" else 1)
    shared = {
        "output_dir": str(config.output_dir),
        "max_steps": config.steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "learning_rate": optimizer.lr,
        "lr_scheduler_type": "constant",
        "adam_beta2": optimizer.betas[1],
        "adam_epsilon": optimizer.eps,
        "beta": objective.beta,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(config.model["from_pretrained"], dtype=torch.float32)
    parts = {"train_dataset": datasets.Dataset.from_list(records_of(config)), "callbacks": [Clock()]}
    if lora := config.model.get("lora"):
        parts["peft_config"] = peft.LoraConfig(r=lora["rank"], lora_alpha=2 * lora["rank"], target_modules="all-linear")
    if objective.name == "dpo":
        settings = trl.DPOConfig(**shared, precompute_ref_log_probs=True, train_sampling_strategy="sequential")
        trl.DPOTrainer(model, args=settings, **parts).train()
    else:
        sampling = {"num_generations": objective.group, "max_completion_length": objective.max_tokens}
        settings = trl.GRPOConfig(**shared, **sampling, shuffle_dataset=False)
        trl.GRPOTrainer(model, never_tied, args=settings, **parts).train()
    return steps


def run(job: str, steps: int, micro_batch: int = 0) -> list[dict[str, Any]]:
    """A micro-batch of 0 stands for ours."""
    command = [sys.executable, __file__, "--steps", str(steps), "--contender", job, str(micro_batch)]
    output = subprocess.check_output(command, env=os.environ | KEEP_FREED_MEMORY, text=True)
    return json.loads(output.splitlines()[-1])


def agreement() -> dict[str, float]:
    """The second step's figures follow from the first one's update."""
    worst = 0.0
    for own, theirs in zip(run("agreement", 2), run("agreement", 2, micro_batch=2), strict=True):
        for key in COMPARED:
            print(f"step {own['step']} {key:18}{own[key]:12.6f}{theirs[key]:12.6f}")
            worst = max(worst, abs(own[key] - theirs[key]) / max(abs(theirs[key]), 0.01))
    if not worst <= TOLERANCE:
        sys.exit(f"DPO's steps differ from TRL's by {worst:.1e}")
    return {"worst_error": worst}


def race(job: str, steps: int) -> dict[str, Any]:
    def seconds(micro_batch: int) -> float:
        return statistics.median(step["seconds"] for step in run(job, steps, micro_batch)[1:])

    own = seconds(0)
    theirs = {micro_batch: seconds(micro_batch) for micro_batch in MICRO_BATCHES[job]}
    return {"ours": own, "trl_by_micro_batch": theirs, "trl_over_ours": min(theirs.values()) / own}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=["agreement", "dpo", "grpo"], default=["agreement", "dpo", "grpo"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--contender", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        job, micro_batch = arguments.contender
        with tempfile.TemporaryDirectory() as folder:
            config = config_of(job, arguments.steps, folder)
            print(json.dumps(trls(config, int(micro_batch)) if int(micro_batch) else ours(config)))
    elif missing := [name for name in ("torch", "trl", "peft") if not importlib.util.find_spec(name)]:
        print(json.dumps({"not_installed": missing}))
    else:
        print(
            json.dumps(
                {job: agreement() if job == "agreement" else race(job, arguments.steps) for job in arguments.jobs}
            )
        )


if __name__ == "__main__":
    main()
