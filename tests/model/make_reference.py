"""Writes reference.json: Transformers' logits for variants of the oracles' models. Needs torch and transformers."""

import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent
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
NEOX_VARIANTS = {
    "neox": {},
    "neox in series": {"use_parallel_residual": False, "rotary_pct": 1.0, "rotary_emb_base": 500},
    "neox with tanh": {"hidden_act": "gelu_fast"},
    "neox with yarn": {"rotary_pct": 0.5, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}},
}


def last_logits(oracle, changes):
    folder = HERE.parent / "oracle" / oracle / "model"
    fields = json.loads((folder / "config.json").read_text())
    fields["rope_theta"] = fields.pop("rope_parameters")["rope_theta"]
    config = AutoConfig.for_model(**json.loads(json.dumps(fields | changes)))
    model = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager"
    )
    return [round(x, 6) for x in model(torch.tensor([TOKENS])).logits[0, -1, :8].tolist()]


if __name__ == "__main__":
    cases = {
        name: {"oracle": oracle, "fields": changes, "logits": last_logits(oracle, changes)}
        for oracle, variants in (("llama", VARIANTS), ("gpt-neox", NEOX_VARIANTS))
        for name, changes in variants.items()
    }
    (HERE / "reference.json").write_text(json.dumps({"tokens": TOKENS, "cases": cases}) + "\n")
