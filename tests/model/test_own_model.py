import runpy
from pathlib import Path

import pytest

from hotspa_jax.model import settings
from hotspa_jax.model.decoder import weight_specs
from tests.step.test_exact import AWKWARD, DOCUMENTS, assert_step_is_exact, trainer_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "qwen3.py"
QWEN3 = AWKWARD | {"model_type": "qwen3", "num_hidden_layers": 2, "sliding_window": None}


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(settings, "ARCHITECTURES", dict(settings.ARCHITECTURES))


def test_the_example_trains_exactly_on_tensor_shards(tmp_path):
    runpy.run_path(str(EXAMPLE))
    trainer = trainer_for(tmp_path, 2, [{"max_len": 64, "tp": 2}], DOCUMENTS[:4], model=QWEN3)
    assert trainer.model.layers.self_attn.q_norm.weight.shape == (2, 4)
    assert_step_is_exact(trainer, DOCUMENTS[:4])


def test_an_installed_package_offers_a_model_by_an_entry_point(tmp_path, monkeypatch):
    (metadata := tmp_path / "mine-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[hotspa_jax.architectures]\nqwen3 = qwen3:Qwen3\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    model = settings.resolve_architecture(QWEN3)
    assert "layers.self_attn.k_norm.weight" in weight_specs(model)
    assert model.transformers_config()["architectures"] == ["Qwen3ForCausalLM"]
