import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from hotspa_jax import InputError, Trainer
from hotspa_jax.checkpoint import compile_cache
from hotspa_jax.checkpoint.lifecycle import RunFolder
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.peers import differences
from hotspa_jax.step.kernel import agree_on_kernel
from tests import tiny
from tests.distributed import compressed_pair
from tests.step.test_home import THREE_LAYERS


def test_differences_name_their_keys():
    old = {"a": {"b": [1, {"c": 2}], "gone": True}, "list": [1]}
    new = {"a": {"b": [1, {"c": "3"}]}, "list": [1, 2]}
    assert list(differences(old, new)) == [
        ("a.b.1.c", "2", '"3"'),
        ("a.gone", "true", "null"),
        ("list", "[1]", "[1, 2]"),
    ]


@pytest.mark.parametrize(
    ("backend", "kinds", "compared"),
    [("gpu", ["A100", "A100"], True), ("gpu", ["A100", "A10"], False), ("cpu", ["cpu", "cpu"], False)],
)
def test_compile_cache_is_compared_where_it_is_used(tmp_path, monkeypatch, backend, kinds, compared):
    values = {}
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(device_kind=kind) for kind in kinds])
    monkeypatch.setattr(peers, "count", lambda: 2)
    monkeypatch.setattr(peers, "exchange", lambda *_: {})
    monkeypatch.setattr(peers, "require_same", values.update)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(compile_cache, "disable_cache", lambda: None)
    RunFolder(tiny.config(tmp_path, {"cpu_devices": None, "compile_cache": str(tmp_path / "own")}))
    assert values.get("compile_cache") == (str(tmp_path / "own") if compared else None)


def test_different_kernels_are_refused_with_the_cause(monkeypatch):
    def choose(name):
        if name == "mosaic":
            raise InputError("its dq is off")
        return "triton"

    def as_process_1(message=None):
        first = {0: "mosaic"} if message == "triton" else {}
        return first | ({1: message} if message else {})

    monkeypatch.setattr(peers, "exchange", as_process_1)
    with pytest.raises(InputError, match=r"mosaic on process 0, but triton on process 1 \(process 1: its dq is off\)"):
        agree_on_kernel("auto", choose)


def run_pair(module, folder):
    """Run a job of two processes, and return what each wrote to stderr."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = os.environ | {"HOTSPA_PROCESSES": "2", "HOTSPA_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
    command = [sys.executable, "-m", module, folder]
    # Through a pipe, because the second process is refused large files for a while.
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    pair = [subprocess.Popen(command, env=job | {"HOTSPA_PROCESS_ID": rank}, **pipes) for rank in "01"]
    try:
        return [process.communicate(timeout=240)[1] for process in pair]
    finally:
        for process in pair:
            process.kill()


@pytest.mark.exhaustive
def test_two_processes_keep_their_stages_weights_and_one_resumes_their_run(tmp_path):
    errors = run_pair("tests.distributed.staged_pair", tmp_path)
    alone = Trainer(tiny.config(tmp_path / "alone", THREE_LAYERS | {"cpu_devices": 1}))
    expected = [alone.step()["loss"] for _ in range(4)]
    for rank in range(2):
        assert (tmp_path / f"seen-{rank}.json").exists(), errors
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        assert seen["losses"] == pytest.approx(expected[:3], rel=1e-5)
        assert seen["stages"] == [rank == 0, True]
    resumed = Trainer(tiny.config(tmp_path / "run", THREE_LAYERS | {"cpu_devices": 1}))
    assert resumed.step()["loss"] == pytest.approx(expected[3], rel=1e-5)


@pytest.mark.exhaustive
def test_two_processes_compress_and_quantize_as_one_device_does(tmp_path):
    errors = run_pair("tests.distributed.compressed_pair", tmp_path)
    assert (tmp_path / "seen-1.json").exists(), errors
    for name, changes in compressed_pair.CASES.items():
        alone = Trainer(tiny.config(tmp_path / "alone" / name, changes | {"cpu_devices": 1}))
        expected = [alone.step()["loss"] for _ in range(2)]
        assert json.loads((tmp_path / "seen-1.json").read_text())[name] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_two_processes_agree_and_one_resumes_their_run(tmp_path, unbroken):
    errors = run_pair("tests.distributed.pair", tmp_path)
    for rank in range(2):
        assert (tmp_path / f"seen-{rank}.json").exists(), errors
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        assert seen["config"].endswith("optimizer.lr is 0.01 on process 0, but 0.5 on process 1")
        assert seen["data"].startswith("InputError: the processes of this job differ: the digest of the data")
        assert seen["one fails"].startswith("InputError") and "documents[0]" in seen["one fails"]
        assert (seen["SIGTERM"], seen["SIGINT"], seen["compiles"], seen["after damage"]) == (3, 5, [], 4)
        assert seen["stored"][0]["loss"] == seen["stored"][1]["loss"]
        assert seen["one cannot write"].endswith("File too large; the run will resume from step 4")
    assert (tmp_path / "warnings").read_text().count("step-00000005 is damaged") == 1
    assert not (tmp_path / "run/compiled").exists()

    alone = Trainer(tiny.config(tmp_path / "run", {"steps": 8}))
    scores = [alone.evaluate(documents) for documents in (tiny.HELD_OUT, tiny.HELD_OUT[:1])]
    assert seen["held out"] == [pytest.approx(score, rel=1e-5) for score in scores]
    alone.fit()
    assert tiny.results(tmp_path / "run") == [pytest.approx(step, rel=1e-5) for step in unbroken]


@pytest.mark.slow
def test_processes_with_unequal_counts_of_devices_train_and_save(stored, unbroken):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = os.environ | {"HOTSPA_PROCESSES": "2", "HOTSPA_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
    changes = {"steps": 8, "cpu_devices": None, "buckets": [{"max_len": 16}]}
    command = [sys.executable, *tiny.arguments(stored, changes)]
    own = [{"HOTSPA_PROCESS_ID": str(n), "JAX_NUM_CPU_DEVICES": str(n + 1), "JAX_PLATFORMS": "cpu"} for n in range(2)]
    pair = [subprocess.Popen(command, env=job | variables) for variables in own]
    try:
        assert [process.wait(timeout=240) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()
    assert tiny.results(stored) == [pytest.approx(step, rel=1e-4) for step in unbroken]
    assert tiny.checkpoints(stored)[-1] == "step-00000008"
