"""Writes reference.json: Transformers' logits for variants of the oracle's model. Needs torch and transformers."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent
MODEL = HERE.parent / "oracle" / "llama" / "model"
TOKENS = [(n * n * 7 + n) % 256 for n in range(200)]
ORIGINAL = {"original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {
        "rope_theta": 500.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        },
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
    "tuned yarn": {
        "rope_theta": 100.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "truncate": False, **ORIGINAL}
        | {"mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "window": {"model_type": "mistral", "sliding_window": 20},
}


def last_logits(changes):
    fields = json.loads((MODEL / "config.json").read_text())
    fields["rope_theta"] = fields.pop("rope_parameters")["rope_theta"]
    config = AutoConfig.for_model(**json.loads(json.dumps(fields | changes)))
    model = AutoModelForCausalLM.from_pretrained(MODEL, config=config, dtype=torch.float32, attn_implementation="eager")
    return [round(x, 6) for x in model(torch.tensor([TOKENS])).logits[0, -1, :8].tolist()]


if __name__ == "__main__":
    cases = {name: {"fields": changes, "logits": last_logits(changes)} for name, changes in VARIANTS.items()}
    (HERE / "reference.json").write_text(json.dumps({"tokens": TOKENS, "cases": cases}) + "\n")
