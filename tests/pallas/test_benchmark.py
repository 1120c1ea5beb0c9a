"""The attention benchmark at toy size."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pallas.cases import needs_mosaic

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "attention.py"


def results_of(*arguments):
    done = subprocess.run([sys.executable, SCRIPT, "--toy", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])["results"]


@needs_mosaic
def test_mosaic_is_timed_after_a_peer_has_failed():
    results = results_of("--only", "cudnn", "mosaic")
    outcomes = [(result["contender"], "error" in result, "both_ms" in result) for result in results]
    assert outcomes == [("cudnn", True, False)] * 2 + [("mosaic", False, True)] * 2


def test_a_sweep_on_lengths_from_a_file(tmp_path):
    (tmp_path / "lengths.txt").write_text("300\n9000\n")
    results = results_of("--only", "triton", "--sweep", "--lengths", tmp_path / "lengths.txt")
    assert len({result["contender"] for result in results}) == 3
    assert all(result["both_ms"] > 0 for result in results)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_flex_attention_agrees():
    assert [result["difference"] < 0.03 for result in results_of("--only", "flex")] == [True, True]


def test_a_contender_that_overruns_is_stopped():
    results = results_of("--only", "triton", "cudnn", "--patience", "0.0001")
    assert [result["error"] for result in results] == ["stopped after 0 s"] * 2
