"""One of two processes with two devices each, under `compress` and then under QLoRA. A stage spans both."""

import json
import sys
from pathlib import Path

from hotspa_jax import Trainer
from hotspa_jax.distributed import peers
from tests import tiny

MODEL = {"model.num_hidden_layers": 3, "model.intermediate_size": 72, "model.num_attention_heads": 4}
CASES = {
    "compress": MODEL | {"compress": {"bits": 4, "group": 8, "sparsity": 0.4, "ramp_steps": 1}},
    "qlora": MODEL | {"model.lora": {"rank": 2}, "model.quantize": "nf4"},
}
BUCKETS = [
    {"max_len": 8, "tp": 4},
    {"max_len": 16, "stages": [{"devices": 1, "layers": 1}, {"devices": 3, "layers": 2, "fsdp": 3}]},
]

if __name__ == "__main__":
    root = Path(sys.argv[1])
    losses = {}
    for name, changes in CASES.items():
        trainer = Trainer(tiny.config(root / name, changes | {"buckets": BUCKETS, "dispatch": "by_length"}))
        losses[name] = [trainer.step()["loss"] for _ in range(2)]
        trainer.close()
    (root / f"seen-{peers.rank()}.json").write_text(json.dumps(losses))
    peers.exchange()
