import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from hotspa_jax import load_config
from hotspa_jax.cli import main
from hotspa_jax.costs.memory import MemoryModel
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.step.compiled import CompiledStep
from hotspa_jax.tools.absent import missing_compiler
from hotspa_jax.tools.check_text import showing_progress

SEVEN_B = str(Path(__file__).parents[2] / "configs" / "llama2-7b-8gpu.yaml")
GIB = 2**30


def check(gpu, *overrides, config=SEVEN_B, gpus=8):
    if missing_compiler() and not os.environ.get("CI"):
        pytest.skip('needs pip install ".[check]"')
    command = [
        sys.executable,
        "-m",
        "hotspa_jax",
        "check",
        "--config",
        config,
        "--gpu",
        gpu,
        "--gpus",
        str(gpus),
        "--json",
    ]
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = subprocess.run([*command, *overrides], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"compiling (\d+) .*\n(compiled .*\n)*compiled \1 of \1, \d+ s\n", done.stderr), done.stderr
    return done.stdout, json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
def test_7b_holds_no_second_gradient_and_is_told_why_long_rows_do_not_fit():
    shown, report = check("a100", "buckets=[{max_len: 4096}, {max_len: 32768}]")
    short, long = report["buckets"]
    weights = 6_888_361_984
    assert report["resident_bytes"] == pytest.approx(12 * weights / 8, rel=1e-3)
    activations = 4096 * 32 * (6 * 4096 + 2 * 11008) * 2
    assert 0 < short["peak_bytes"] - (report["resident_bytes"] + 6 * weights + activations) < 3 * GIB
    assert short["peak_bytes"] < report["offered_bytes"] < long["peak_bytes"] <= report["pool_bytes"]
    assert short["remedies"] is None and not report["fits"]
    assert "For the bucket of 32,768 tokens, set remat to selective or full" in shown


@pytest.mark.exhaustive
def test_every_kind_of_strategy_compiles_for_h100s_with_the_hopper_kernel():
    pipeline = "pp: 2, interleave: 2, layers_per_stage: [2, 3]"
    buckets = f"[{{max_len: 2048, fsdp: 4, cp: 2}}, {{max_len: 4096, tp: 2, cp: 2, {pipeline}}}]"
    small = "model.num_hidden_layers=5", "model.hidden_size=512", "model.num_attention_heads=4", "model.vocab_size=512"
    _, report = check("h100", f"buckets={buckets}", "attention=mosaic", "model.num_key_value_heads=2", *small)
    assert (report["fits"], report["attention"]) == (True, "mosaic")
    sharded, pipelined = (bucket["collectives"] for bucket in report["buckets"])
    assert {"all-gather", "reduce-scatter"} <= sharded.keys() and "collective-permute" in pipelined


@pytest.mark.exhaustive
def test_fp16_lora_and_8_bit_adam_compile_together_with_the_triton_kernel():
    small = "model.num_hidden_layers=2", "model.hidden_size=512", "model.num_attention_heads=4", "model.vocab_size=512"
    saving = "precision=fp16", "optimizer.name=adamw8bit", "model.lora={rank: 8}", "model.num_key_value_heads=2"
    _, report = check("a100", "buckets=[{max_len: 2048, fsdp: 2, tp: 2, pp: 2}]", *small, *saving)
    assert (report["fits"], report["attention"]) == (True, "triton")


@pytest.mark.exhaustive
def test_the_tightest_shipped_config_fits_the_pool_and_the_memory_model_foresaw_its_peaks():
    path = Path(SEVEN_B).with_name("llama2-13b-8gpu.yaml")
    _, report = check("h100", config=str(path))
    assert report["fits"] and report["peak_bytes"] < report["pool_bytes"] <= report["offered_bytes"]

    config = load_config(path)
    model = resolve_architecture(config.model)
    memory = MemoryModel(shape_of(model), 2, config.optimizer.name, config.data, 8)
    predicted = {bucket.max_len: memory.of(bucket).peak for bucket in resolve_buckets(config.buckets, 8, model)}
    for compiled in report["buckets"]:
        assert 0.97 < predicted[compiled["max_len"]] / compiled["peak_bytes"] < 1.09
    assert 0.97 < max(predicted.values()) / report["peak_bytes"] < 1.09  # with the switches


TINY = "model.num_hidden_layers=1", "model.hidden_size=512", "model.num_attention_heads=4", "model.vocab_size=512"


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "kind"), [("A10G", "A10G"), ("l40s", "L40S"), ("b200", "B200")])
def test_each_other_architecture_compiles_with_evaluation(gpu, kind):
    more = "model.num_key_value_heads=4", "buckets=[{max_len: 1024}]", "eval.files=[held-out.jsonl]"
    _, report = check(gpu, *TINY, *more)
    assert (report["fits"], report["gpu"], report["attention"]) == (True, f"NVIDIA {kind}", "triton")


def test_a_log_gets_a_few_lines_of_progress_and_a_terminal_a_bar(capsys, monkeypatch):
    def shown():
        with showing_progress() as progress:
            for done in range(51):
                progress(done, 50)
        out, err = capsys.readouterr()
        assert not out
        return err

    lines = shown().splitlines()
    assert len(lines) == 11 and lines[-1].startswith("compiled 50 of 50")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "50/50" in shown()


def test_the_compilers_error_is_shown(capsys, monkeypatch):
    def fail(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded")

    monkeypatch.setattr("hotspa_jax.tools.check.absent_gpus", lambda *_: jax.devices()[:8])
    monkeypatch.setattr(CompiledStep, "compile", fail)
    assert main(["check", "--config", SEVEN_B, "--gpu", "l4", "--gpus", "8", "buckets=[{max_len: 64}]"]) == 1
    assert "for the L4: RESOURCE_EXHAUSTED: Shared memory" in capsys.readouterr().err


def test_a_share_of_memory_that_is_no_share_is_refused(capsys, monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "90%")
    assert main(["check", "--config", SEVEN_B, "--gpu", "h100", "--gpus", "8"]) == 2
    assert "such as 0.9, but is '90%'" in capsys.readouterr().err


def test_gpus_that_do_not_fit_the_buckets_are_refused(capsys):
    assert main(["check", "--config", SEVEN_B, "--gpu", "h100", "--gpus", "16"]) == 2
    assert "takes 8 devices, but the job has 16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "most"),
    [pytest.param("8b", 12, marks=pytest.mark.slow), pytest.param("70b", 71, marks=pytest.mark.exhaustive)],
)
def test_qlora_fits_one_gpu_as_the_planner_predicts(size, most):
    """70B has two buckets, neither of which may be charged for a copy of the frozen weights."""
    path = str(Path(SEVEN_B).with_name(f"llama3-{size}-qlora-1gpu.yaml"))
    overrides = ["buckets=[{max_len: 1024, remat: full}, {max_len: 4096, remat: full}]"] if size == "70b" else []
    _, report = check("h100", *overrides, config=path, gpus=1)
    assert report["fits"] and report["pool_bytes"] < most * GIB
    config = load_config(path)
    model = resolve_architecture(config.model)
    [bucket] = resolve_buckets(config.buckets, 1, model)
    predicted = MemoryModel(shape_of(model), 2, "adamw", config.data, 1).of(bucket).peak
    assert predicted == pytest.approx(report["peak_bytes"], rel=0.05)
