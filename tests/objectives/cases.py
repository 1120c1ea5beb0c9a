"""What the tests of several objectives share, with the script of two processes too."""

import json

import jax.numpy as jnp
import numpy as np

from hotspa_jax import Trainer, load_config
from hotspa_jax.config import Config
from tests import oracle

CLIPPED = oracle.CASE.parent / "clipped-ratio"
DPO = oracle.CASE.parent / "dpo"
PROMPTS = [{"prompt_ids": list(range(3, 3 + length)), "wanted": length % 2} for length in (2, 19, 5, 8)]
CALLS = []  # of `parity`


def records(case):
    return [json.loads(line) for line in (case / "documents.jsonl").read_text().splitlines()]


def clipped_ratio(logprob, extras):
    ratio = jnp.exp(logprob - extras["old_logprob"])
    return -jnp.minimum(ratio * extras["advantage"], jnp.clip(ratio, 0.8, 1.2) * extras["advantage"])


def own_steps(folder, devices, buckets):
    """The steps of the case with a loss of the caller's own, and the first one's loss again, from `logprobs`."""
    trainer = Trainer(
        load_config(oracle.write_config(folder, devices, buckets, CLIPPED), ["data.files=[]"]), loss=clipped_ratio
    )
    batches = np.reshape(records(CLIPPED), (4, -1)).tolist()
    terms = []
    for logprob, record in zip(trainer.logprobs(batches[0]), batches[0], strict=True):
        values = clipped_ratio(logprob, {name: np.asarray(x) for name, x in record["extras"].items()})
        terms += np.asarray(values)[np.array(record["labels"][1:]) != -100].tolist()
    return trainer, [trainer.step(batch) for batch in batches], np.mean(terms)


def dpo_config(folder, devices, buckets, *overrides):
    return load_config(oracle.write_config(folder, devices, buckets, DPO, objective={"name": "dpo"}), overrides)


def dpo_results(steps):
    return [{key: step[key] for key in ("step", "loss", "grad_norm")} for step in steps]


def parity(prompts, completions, wanted, **_):
    """The share of tokens that are even, or odd, as the record wants. The prompt of five tokens gets a tie."""
    rewards = [
        0.3 if len(prompt) == 5 else float(np.mean(np.array(ids) % 2 == own))
        for prompt, ids, own in zip(prompts, completions, wanted, strict=True)
    ]
    CALLS.append((prompts, completions, rewards))
    return rewards


def grpo_config(folder, devices=1, buckets=({"max_len": 32},), **objective):
    model = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    settings = {
        "output_dir": folder,
        "steps": 3,
        "precision": "fp32",
        "cpu_devices": devices,
        "model": model | {"num_attention_heads": 2, "initializer_range": 0.3},
        "objective": {"name": "grpo", "reward": f"{__name__}:parity", "group": 3, "max_tokens": 6, **objective},
        "data": {"batch_documents": 4, "shuffle": False},
        "dispatch": "by_length",
        "optimizer": {"lr": 0.003, "schedule": "constant", "eps": 1e-5},
        "buckets": buckets,
    }
    return Config.parse(settings, "test")
