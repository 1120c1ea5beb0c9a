"""Runs whose folder, data and model lie in a bucket. The right values are those of the same run on a disk."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from hotspa_jax import InputError, Trainer, cli, storage
from hotspa_jax.checkpoint import arrays
from hotspa_jax.checkpoint.array_folder import Draft
from hotspa_jax.checkpoint.checkpoints import Checkpoints
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.errors import RunError
from hotspa_jax.monitor.compiles import record_compiles
from tests import buckets, s3_server, tiny


@pytest.fixture
def uploaded(stored, bucket):
    """The run of `stored`, in a bucket. It keeps its programs on the disk."""
    return buckets.copy(stored, bucket / "run"), {"steps": 8, "compile_cache": str(stored / "compiled")}


def largest_file(checkpoint):
    files = storage.files_under(checkpoint)
    return max((file for name, file in files.items() if "/d/" in name), key=lambda file: file.stat().st_size)


def test_a_run_lives_in_a_bucket_and_every_command_takes_it(bucket, unbroken, tmp_path, capfd, monkeypatch):
    def try_a_kernel(*_):  # as on a GPU
        jax.jit(lambda x: 3 * x)(1)
        return "portable"

    monkeypatch.setattr("hotspa_jax.step.kernel.choose_kernel", try_a_kernel)
    (bucket / "data/part.jsonl").write_bytes(tiny.DOCUMENTS.read_bytes())
    run = bucket / "runs/mine"
    changes = {"steps": 8, "data.files": [f"{bucket}/data/*.jsonl"], "profile": {"memory_steps": [1]}}
    first = Trainer(tiny.config(run, changes))
    with pytest.raises(InputError, match="in use by another job"):
        Trainer(tiny.config(run, changes))
    for _ in range(3):
        first.step()
    first.close()
    jax.clear_caches()
    with record_compiles() as compiles:
        second = Trainer(tiny.config(run, changes))
        assert second.steps_done == 2
        second.fit()
    assert not compiles and tiny.results(run) == unbroken
    assert tiny.checkpoints(run) == ["step-00000006", "step-00000008"]
    assert capfd.readouterr().err == ""

    assert cli.main(["report", str(run)]) == 0
    assert cli.main(["eval", str(run), f"eval.files={bucket}/data", "--json"]) == 0
    documents = map(json.loads, tiny.DOCUMENTS.read_text().splitlines())
    assert json.loads(capfd.readouterr().out.splitlines()[-1])["loss"] == second.evaluate(documents)["loss"]
    assert cli.main(["export", str(run), f"{bucket}/model"]) == 0
    exported = load_file(storage.local_copy(bucket / "model/model.safetensors"))
    np.testing.assert_array_equal(exported["model.embed_tokens.weight"], second.model.embed_tokens.weight[...])
    assert cli.main(["export", str(run), f"{bucket}/model"]) == 2

    files = storage.files_under(bucket)
    assert {name.split("/")[2] for name in files if name.startswith("runs/")} == {
        *("run.json", "lease", "metrics.jsonl", "checkpoints", "tokens", "compiled"),
        *("starts.json", "tensorboard", "profile", "report.html"),
    }
    for file in files.values():
        assert not any(key.encode() in file.read_bytes() for key in (s3_server.KEY_ID, s3_server.SECRET)), file

    on_disk = buckets.copy(run, tmp_path / "downloaded")
    from_model = tiny.config(tmp_path / "tuned", {"model": {"from_pretrained": f"{bucket}/model"}})
    for config in tiny.config(on_disk, {"steps": 8}), from_model:
        jax.tree.map(np.testing.assert_array_equal, Trainer(config)._state.weights, second._state.weights)


def test_a_checkpoint_counts_only_with_its_manifest_and_whole_files(uploaded, unbroken, caplog):
    run, changes = uploaded
    Trainer(tiny.config(run, changes | {"checkpoint.keep": 4})).fit()
    (run / "checkpoints/step-00000008/checkpoint.json").unlink()
    largest_file(run / "checkpoints/step-00000006").write_bytes(b"cut")
    trainer = Trainer(tiny.config(run, changes))
    assert trainer.steps_done == 4 and "step-00000006 is damaged" in caplog.text and "00000008" not in caplog.text
    assert tiny.checkpoints(run) == ["step-00000002", "step-00000004", "step-00000006"]
    trainer.fit()
    assert tiny.results(run) == unbroken and tiny.checkpoints(run) == ["step-00000006", "step-00000008"]

    tiny.flip_a_bit(largest_file(run / "checkpoints/step-00000008"))
    with pytest.raises(InputError, match=r"cannot read .*step-00000008.*remove it"):
        Trainer(tiny.config(run, changes))


def test_a_client_that_could_not_save_fails_at_the_start(uploaded, monkeypatch):
    """TensorStore does not find credentials in all the places where botocore does."""
    monkeypatch.setattr("hotspa_jax.storage.tensors.source_of_s3_credentials", lambda: None)
    with pytest.raises(RunError, match=r"TensorStore, .* cannot read .*run.json: PERMISSION_DENIED"):
        Trainer(tiny.config(uploaded[0].with_name("new")))


@pytest.mark.slow
@pytest.mark.parametrize("moment", [(arrays.Writer, "write"), (Draft, "commit")], ids=["shards", "manifest"])
def test_a_server_that_dies_in_a_save_costs_no_checkpoint(uploaded, unbroken, server, monkeypatch, moment):
    run, changes = uploaded
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with monkeypatch.context() as patch:
        work = getattr(*moment)
        patch.setattr(*moment, lambda *arguments: (server.kill(), work(*arguments)))
        try:
            with pytest.raises(RunError, match=r"cannot write the checkpoint .*00000006: .*resume from step 4"):
                Trainer(tiny.config(run, changes | {"steps": 6})).fit()
            assert cli.main(["train", *tiny.arguments(run, changes)[2:]]) == 1  # so a launcher tries again
        finally:
            server.start()
    assert Checkpoints(run).steps() == [4, 2]
    monkeypatch.setattr("hotspa_jax.storage.lease.EXPIRY_SECONDS", 4.0)  # the job could not say that it had ended
    Trainer(tiny.config(run, changes)).fit()
    assert tiny.results(run) == unbroken


@pytest.mark.slow
def test_a_save_outlasts_a_restart_of_the_server(uploaded, unbroken, server, monkeypatch):
    run, changes = uploaded
    restart = threading.Timer(1, server.start)
    write = arrays.Writer.write

    def write_without_a_server(*arguments):
        monkeypatch.setattr(arrays.Writer, "write", write)
        server.kill()
        restart.start()
        write(*arguments)

    monkeypatch.setattr(arrays.Writer, "write", write_without_a_server)
    try:
        Trainer(tiny.config(run, changes)).fit()
    finally:
        restart.join()
    assert tiny.results(run) == unbroken and StoredRun(f"{run}/checkpoints/step-00000006").step == 6


@pytest.mark.slow
def test_two_processes_share_no_disk(bucket, unbroken, tmp_path):
    (bucket / "data.jsonl").write_bytes(tiny.DOCUMENTS.read_bytes())
    run = bucket / "run"
    small_saves = {"checkpoint": {"every": "1ms", "host_memory": "1 kB"}}
    stage = {"steps": 1, "continue_from": f"{run}/checkpoints/step-00000007", "optimizer.lr": 0}
    for folder, changes in (run, {"steps": 4}), (run, {"steps": 8} | small_saves), (bucket / "stage", stage):
        changes |= {"cpu_devices": 1, "data.files": [f"{bucket}/data.jsonl"]}
        command = [sys.executable, "-m", "hotspa_jax", "launch", "--processes=2", *tiny.arguments(folder, changes)[2:]]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
    assert np.array(tiny.results(run)) == pytest.approx(np.array(unbroken), rel=1e-5)
    files = storage.read_json(run / "checkpoints/step-00000008/checkpoint.json")["files"]
    written = [sum(size for name, (size, _) in files.items() if f"process_{n}/" in name) for n in (0, 1)]
    assert 0.8 < written[0] / written[1] < 1.25
    earlier, later = StoredRun(stage["continue_from"]), StoredRun(bucket / "stage")
    like = earlier.like(["embed_tokens.weight"], jax.devices()[0])
    jax.tree.map(np.testing.assert_array_equal, earlier.weights(like), later.weights(like))


@pytest.mark.slow
def test_kill_9_of_the_job_and_of_the_server(bucket, server, tmp_path):
    kills, draw = int(os.environ.get("HOTSPA_TEST_KILLS", "3")), random.Random(4)
    run = bucket / "run"
    changes = {"steps": 8 * kills, "checkpoint.every": 1, "compile_cache": str(tmp_path / "compiled")}
    torn = 0
    for number in range(kills):
        command = [sys.executable, "-u", *tiny.arguments(run, changes)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
            lines = (line for line in job.stdout if line.startswith("step"))
            for _ in range(draw.randint(1, 4)):
                next(lines, None)
            time.sleep(draw.uniform(0, 0.3))
            if number % 2:
                server.kill()
            job.kill()
            assert all("starts over" in line for line in job.communicate()[1].splitlines())
        assert job.returncode == -signal.SIGKILL
        if number % 2:
            server.start()
        torn += len(tiny.checkpoints(run)) > len(Checkpoints(run).steps())
    print(f"{kills} kills, {torn} of which left a part of a checkpoint")
    Trainer(tiny.config(run, changes | {"checkpoint.every": 8 * kills})).fit()
    Trainer(tiny.config(tmp_path / "unbroken", changes | {"checkpoint.every": 8 * kills})).fit()
    assert tiny.results(run) == tiny.results(tmp_path / "unbroken")
