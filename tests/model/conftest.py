import pytest

from hotspa_jax import Trainer
from hotspa_jax.config import Config

# A vocabulary that tp pads, grouped keys, a window, scaled RoPE and adapters: all that an export could get wrong.
MODEL = {
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 48,
    "sliding_window": 20,
    "rope_scaling": {"rope_type": "yarn", "factor": 2},
    "initializer_range": 0.3,
    "lora": {"rank": 2, "alpha": 6},
}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run on bytes: its folder and its model."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    settings = {
        "output_dir": folder,
        "steps": 2,
        "precision": "fp32",
        "cpu_devices": 2,
        "model": MODEL,
        "data": {"batch_documents": 2},
        "optimizer": {"lr": 0.05, "schedule": "constant"},
        "buckets": [{"max_len": 32, "tp": 2}],
    }
    trainer = Trainer(Config.parse(settings, "test"), documents=["one text", "and another"])
    trainer.fit()
    return folder, trainer.model
