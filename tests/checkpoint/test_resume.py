import json
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hotspa_jax import InputError, Trainer, load_config
from hotspa_jax.checkpoint import arrays
from hotspa_jax.checkpoint.checkpoints import Checkpoints
from hotspa_jax.monitor.compiles import record_compiles
from tests import oracle, tiny


def test_a_restart_continues_bit_for_bit_and_compiles_nothing(stored, unbroken, capfd):
    with (stored / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "loss": 0}\n{"step": 6, "lo')
    shutil.copytree(stored / "checkpoints/step-00000004/state", stored / "checkpoints/step-00000006.partial")
    jax.clear_caches()
    with record_compiles() as compiles:
        Trainer(tiny.config(stored, {"steps": 8})).fit()
    assert tiny.results(stored) == unbroken
    assert tiny.checkpoints(stored) == ["step-00000006", "step-00000008"]
    assert (compiles, capfd.readouterr().err) == ([], "")
    assert [step["compiles"] > 0 for step in tiny.metrics(stored)] == [True] + [False] * 7
    assert jax.config.jax_compilation_cache_dir is None


def test_a_run_may_go_on_with_its_reduction_in_bf16(stored, unbroken, monkeypatch, caplog):
    monkeypatch.setattr("hotspa_jax.meshes.devices.find_hosts", lambda _: (0, 1))
    before = tiny.metrics(stored)[-1]
    step = Trainer(tiny.config(stored, {"steps": 8, "reduce_between_hosts": "bf16"})).step()
    assert 'reduce_between_hosts was "fp32" and is now "bf16"' in caplog.text
    _, loss, grad_norm = unbroken[4]
    assert step["loss"] == loss and 0 < abs(step["grad_norm"] / grad_norm - 1) < 2**-8
    assert step["state_bytes"] == before["state_bytes"] * (4 + 2) / (4 + 4)  # a weight comes, and its gradient goes


def test_a_finished_run_says_so_and_frees_its_folder(stored, capsys):
    first = Trainer(tiny.config(stored))
    before = tiny.contents(stored)
    first.fit()
    assert "already finished, at step 4" in capsys.readouterr().out
    assert Trainer(tiny.config(stored)).steps_done == 4
    assert tiny.contents(stored) == before


def test_a_start_without_checkpoints_sets_the_metrics_aside(stored, unbroken, tmp_path, caplog):
    old = (stored / "metrics.jsonl").read_text()
    (stored / "checkpoints").rename(tmp_path / "moved")
    for _ in range(2):  # each ends before its first checkpoint
        trainer = Trainer(tiny.config(stored, {"steps": 8}))
        trainer.step()
        trainer.close()
    assert tiny.results(stored) == unbroken[:1]
    assert (stored / "metrics.jsonl.1").read_text() == old
    assert f"starts over; its earlier metrics are now in {stored}/metrics.jsonl.2" in caplog.text


def test_more_epochs_count_from_the_short_last_batch(fresh):
    Trainer(tiny.config(fresh, {"steps": None, "epochs": 1})).fit()
    assert tiny.checkpoints(fresh) == ["step-00000002", "step-00000003"]
    assert Trainer(tiny.config(fresh, {"steps": None, "epochs": 2})).steps == 6  # not the 5 of 20 documents at once


def test_a_dropped_trainer_finishes_its_save_and_a_stale_one_is_refused(stored, monkeypatch):
    monkeypatch.setattr("hotspa_jax.checkpoint.lifecycle.FINISHES_AT_EXIT", True)
    stale = Trainer(tiny.config(stored, {"steps": 8}))
    stale.close()
    trainer = Trainer(tiny.config(stored, {"steps": 8}))
    trainer.cycle = trainer
    trainer.step()
    trainer.step()
    del trainer
    assert Trainer(tiny.config(stored, {"steps": 8})).steps_done == 6
    with pytest.raises(InputError, match="another job has used"):
        stale.step()


def test_the_callers_optimizer_and_mesh(tmp_path):
    def trainer(folder):
        empty = optax.GradientTransformation(lambda _: jnp.zeros((0, 3)), lambda changes, state, _: (changes, state))
        optimizer = optax.chain(empty, optax.inject_hyperparams(optax.lion)(0.01), optax.add_noise(1e-4, 0.5, key=0))
        return Trainer(tiny.config(tmp_path / folder, {"compile_cache": str(tmp_path / "compiled")}), optimizer)

    with jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"))):
        first = trainer("unbroken")
        first.step()
        first.save()
        shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
        first.fit()
        second = trainer("resumed")
        assert second.steps_done == 1
        second.fit()
    assert tiny.results(tmp_path / "resumed") == tiny.results(tmp_path / "unbroken")


def test_donation_leaves_a_save_in_flight_alone(stored, monkeypatch):
    monkeypatch.setattr("hotspa_jax.checkpoint.lifecycle.FINISHES_AT_EXIT", True)
    donated, write = threading.Event(), arrays.Writer.write
    monkeypatch.setattr(arrays.Writer, "write", lambda *arguments: (donated.wait(60), write(*arguments)))
    trainer = Trainer(tiny.config(stored, {"steps": 8, "checkpoint.every": 5}))
    trainer.step()
    at_5 = jax.tree.map(np.array, jax.tree.map(jnp.copy, trainer._state))
    trainer.step()
    donated.set()
    trainer.close()
    jax.tree.map(np.testing.assert_array_equal, Trainer(tiny.config(stored, {"steps": 8}))._state, at_5)


def test_one_weight_can_be_read_without_a_trainer(stored):
    expected = Trainer(tiny.config(stored)).model.embed_tokens.weight[...]
    alone = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[5:6], "x"), jax.P())
    like = jax.ShapeDtypeStruct((32, 8), np.float32, sharding=alone)
    checkpoint, _ = Checkpoints(stored).newest()
    weights = checkpoint.read({"weights": {"embed_tokens.weight": like}})["weights"]
    np.testing.assert_array_equal(weights["embed_tokens.weight"], expected)


def test_a_run_of_format_1_resumes(tmp_path, monkeypatch):
    """Never make this fixture again: it stands for the runs that users have stored."""
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT1, tmp_path / "copy"))
    trainer = Trainer(load_config("config.yaml"))
    assert trainer.steps_done == 2
    trainer.fit()
    losses = [step["loss"] for step in tiny.metrics(tmp_path / "copy/run")]
    assert losses == pytest.approx(json.loads((tiny.FORMAT1 / "losses.json").read_text()), rel=1e-5)


def test_a_run_from_before_the_key_is_told_that_its_reduction_changes(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(tiny.FORMAT1, tmp_path / "copy"))
    Trainer(load_config("config.yaml", ["reduce_between_hosts=bf16"])).close()
    assert 'reduce_between_hosts was "fp32" and is now "bf16"' in caplog.text


@pytest.mark.slow
def test_saved_on_8_devices_and_resumed_on_2_and_6(tmp_path):
    model = shutil.copytree(oracle.CASE / "model", tmp_path / "model")
    legs = [
        (8, [{"max_len": 256, "tp": 2, "pp": 2}], 1),
        (2, [{"max_len": 256}], 1),
        (6, [{"max_len": 32}, {"max_len": 256, "tp": 2}], 2),
    ]
    for devices, buckets, steps in legs:
        path = oracle.write_config(tmp_path, devices, buckets, model={"from_pretrained": str(model)})
        trainer = Trainer(load_config(path))
        for _ in range(steps):
            trainer.step()
        trainer.save()
        trainer.close()
        (model / "model.safetensors").unlink(missing_ok=True)
    oracle.assert_matches(oracle.read_metrics(tmp_path))
