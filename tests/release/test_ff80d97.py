"""Programs that were written against the release ff80d97. The files in that folder are its own, and never change."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hotspa_jax.model import register, settings
from hotspa_jax.model.decoder import assemble, random_weights
from tests.oracle import NEOX

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).parent / "ff80d97"
SMALL = "model.num_hidden_layers=1", "data.batch_documents=4"

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:orbax")


@pytest.fixture(autouse=True)
def as_a_user(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(settings, "ARCHITECTURES", dict(settings.ARCHITECTURES))
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "WARNING"] == []


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    try:
        runpy.run_path(str(RELEASE / "examples" / name), run_name="__main__")
    except SystemExit as exit:
        assert exit.code == 0


def test_its_qwen3_trains_on_its_chats_and_exports(monkeypatch, capsys):
    run_example(monkeypatch, "make_chats.py")
    chats = [json.loads(line)["messages"] for line in Path("runs/chats/held-out.jsonl").read_text().splitlines()]
    Path("text.jsonl").write_text("".join(json.dumps({"text": chat[0]["content"][:60]}) + "\n" for chat in chats))
    qwen3 = "model.model_type=qwen3", "model.head_dim=16", "cpu_devices=2", "buckets=[{max_len: 64, tp: 2}]"
    config = str(RELEASE / "configs" / "demo.yaml")
    run_example(
        monkeypatch, "qwen3.py", "train", "--config", config, "steps=2", "data.files=text.jsonl", *qwen3, *SMALL
    )
    run_example(monkeypatch, "qwen3.py", "export", "runs/demo", "exported")
    assert json.loads(Path("exported/config.json").read_text())["architectures"] == ["Qwen3ForCausalLM"]
    assert "warning" not in capsys.readouterr().err


def test_its_research_loop_lowers_the_held_out_loss(monkeypatch, capsys, caplog):
    run_example(monkeypatch, "research_loop.py", "steps=10", "cpu_devices=1", "buckets=[{max_len: 64}]", *SMALL)
    before, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "held-out" in line)
    assert after < before
    assert caplog.messages == [
        "optimizer.lr, optimizer.warmup_steps, optimizer.min_lr have no effect beside the caller's own optimizer",
        "data.files has no effect beside the caller's own documents",
    ]
    caplog.clear()


def test_a_model_written_after_its_neox_computes_what_the_built_in_one_does():
    """Its manual pointed to that file, which uses `expand`, `contract`, `keep` and `hotspa_jax.schema`."""
    stored = json.loads((NEOX / "model" / "config.json").read_text())
    built_in = settings.resolve_architecture(stored)
    register("gpt_neox", runpy.run_path(str(RELEASE / "neox.py"))["NeoX"])
    copied = settings.resolve_architecture(stored)
    assert type(copied) is not type(built_in)
    weights = random_weights(built_in, 0)
    ids = [[3, 1, 4, 1, 5, 9]]
    np.testing.assert_array_equal(assemble(copied, weights)(ids), assemble(built_in, weights)(ids))


def test_its_other_names_import():
    program = """
from hotspa_jax import InputError, Trainer, load_config
from hotspa_jax.cli import main
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.model import *
from hotspa_jax.model.llama import MLP, Attention, Layer, Llama, RMSNorm
from hotspa_jax.pallas import attention
from hotspa_jax.reshard import Plan, plan, reshard
Architecture, Linear, Row, contract, expand, keep, register
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_copy_of_its_launch_script_reaches_the_launcher():
    script = RELEASE / "launch" / "llama_hot_switch.sh"
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", script, "9b"], env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "9b" in done.stderr
