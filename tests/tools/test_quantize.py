"""`hotspa export --quantize`, read back by the format's definition and, where it is installed, by Transformers."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from hotspa_jax import Trainer
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.cli import main
from hotspa_jax.config import Config
from hotspa_jax.model.compression import round_to_nearest
from hotspa_jax.model.decoder import assemble, random_weights
from hotspa_jax.model.gptq import DAMPING, Calibration, gptq
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.tools.evaluate import evaluate_run
from tests import tiny
from tests.compressing import is_matrix, rounded
from tests.tools.test_export import TOKENS, run_export
from tests.tools.test_generate import generate, greedy

MODEL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXTS = [f"{n} squared is {n * n}, and half of it is {n / 2}" for n in range(40)]


def train(root, compress=None, precision="fp32", **model):
    (root / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    settings = {
        "output_dir": root / "run",
        "steps": 3,
        "precision": precision,
        "cpu_devices": 1,
        "model": MODEL | {"initializer_range": 0.2} | model,
        "compress": compress,
        "data": {"files": [str(root / "data.jsonl")], "batch_documents": 4},
        "optimizer": {"lr": 0.01},
        "buckets": [{"max_len": 64}],
    }
    trainer = Trainer(Config.parse(settings, "test"))
    trainer.fit()
    return trainer


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    return train(tmp_path_factory.mktemp("pruned"), {"sparsity": 0.25})


@pytest.fixture(scope="module")
def in_four_bits(tmp_path_factory):
    return train(tmp_path_factory.mktemp("rounded"), {"bits": 4, "group": 16, "sparsity": "2:4"}, "bf16")


def read(folder, bits):
    """Each matrix, from its packed words and its scales."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_packed")]:
        words, scales, shape = (tensors.pop(name.replace("packed", end)) for end in ("packed", "scale", "shape"))
        assert words.dtype == np.int32 and words.shape == (shape[0], shape[1] * bits // 32)
        codes = (words[..., None] >> np.arange(0, 32, bits) & 2**bits - 1) - 2 ** (bits - 1)
        values = codes.reshape(*scales.shape, -1) * scales.astype(np.float32)[..., None]
        tensors[name.removesuffix("_packed")] = values.reshape(shape).astype(scales.dtype)
    return tensors


def weights_of(trainer):
    """Those that it computes with, by their names in a checkpoint."""
    stored = {}
    for name, weight in jax.device_get(trainer._cast()).items():
        parts = weight if name.startswith("layers.") else [weight]
        stored |= zip(trainer._architecture.stored_names(name), parts, strict=True)
    return stored


@pytest.mark.parametrize("options", [["--quantize", "int4"], ["--quantize", "int8"], ["--dtype", "bf16"]])
def test_an_export_holds_exactly_the_values_that_were_trained(in_four_bits, options, tmp_path):
    assert run_export(in_four_bits.config.output_dir, tmp_path, *options) == 0
    exported = read(tmp_path, 4 if "int4" in options else 8)
    trained = weights_of(in_four_bits)
    assert exported.keys() == trained.keys()
    for name, weight in trained.items():
        np.testing.assert_array_equal(exported[name].astype(np.float32), weight.astype(jax.numpy.bfloat16), name)
    down = exported["model.layers.1.mlp.down_proj.weight"].astype(np.float32)
    assert np.count_nonzero(down.reshape(-1, 4), axis=1).max() == 2 and len(np.unique(down[0, :16])) <= 16


@pytest.mark.slow
def test_an_export_in_the_middle_of_the_ramp_says_so(pruned, monkeypatch, tmp_path, capsys):
    assert run_export(pruned.config.output_dir, tmp_path / "after") == 0 and "ramp" not in capsys.readouterr().err
    monkeypatch.setattr(StoredRun, "pruned_share", lambda *_: 0.125)
    assert run_export(pruned.config.output_dir, tmp_path / "during") == 0
    assert "0.125 of each matrix is pruned, not yet 0.25" in capsys.readouterr().err


def test_eval_sees_the_compressed_weights_and_can_try_other_settings(pruned):
    folder = pruned.config.output_dir
    files = f"eval.files={pruned.config.data.files[0]}"
    loss = evaluate_run(folder, [files])["loss"]
    assert loss == pytest.approx(pruned.evaluate(TEXTS)["loss"], rel=1e-6)
    assert evaluate_run(folder, [files, "compress.bits=2"])["loss"] > 1.02 * loss


@pytest.mark.slow
def test_generation_sees_the_compressed_weights(pruned, capsys):
    [tokens] = pruned.generate([[254, 55]], max_tokens=12, temperature=0)
    np.testing.assert_array_equal(tokens, np.argmax(pruned.model([254, 55, *tokens])[1:-1], axis=1))
    capsys.readouterr()
    written = generate(capsys, pruned.config.output_dir, "--prompt", "7", "--max-tokens", "12")
    assert written == greedy(pruned.model, [254, 55], 12) + "\n"
    dense = assemble(pruned._architecture, jax.device_get(pruned._state.weights))
    assert written != greedy(dense, [254, 55], 12) + "\n"


@pytest.mark.parametrize(("bits", "options", "group"), [(8, [], None), (4, ["--calibration-tokens", 0], 32)])
def test_plain_rounding_takes_the_nearest_value(pruned, bits, options, group, tmp_path):
    assert run_export(pruned.config.output_dir, tmp_path, "--quantize", f"int{bits}", *options) == 0
    exported = read(tmp_path, bits)
    for name, weight in weights_of(pruned).items():
        expected = rounded(weight, bits, group or weight.shape[1]) if "_proj" in name else weight
        np.testing.assert_array_equal(exported[name], expected, name)
    [scheme] = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (scheme["weights"]["num_bits"], scheme["weights"].get("group_size")) == (bits, group)


def test_calibration_on_the_runs_data_beats_plain_rounding_and_keeps_the_zeros(pruned, tmp_path, capsys):
    folder = pruned.config.output_dir
    before = tiny.contents(folder)
    assert run_export(folder, tmp_path / "calibrated", "--quantize", "int4", "--calibration-tokens", 1000) == 0
    assert "int4 calibrated on 1,000 tokens, with a scale for each 32 weights" in capsys.readouterr().out
    assert tiny.contents(folder) == before
    assert run_export(folder, tmp_path / "plain", "--quantize", "int4", "--calibration-tokens", 0) == 0

    model = pruned._architecture
    tokens = np.array([254, *b"57 squared is 3249, and half of it is 28.5"])

    def error(tensors):
        stacked = {name: np.stack([tensors[own] for own in model.stored_names(name)]) for name in pruned._state.weights}
        weights = {name: x if name.startswith("layers.") else x[0] for name, x in stacked.items()}
        return np.mean((assemble(model, weights)(tokens) - pruned.model(tokens)) ** 2)

    calibrated = read(tmp_path / "calibrated", 4)
    assert error(calibrated) < 2 / 3 * error(read(tmp_path / "plain", 4))
    for name, weight in weights_of(pruned).items():
        assert not calibrated[name][weight == 0].any()


def test_gptq_makes_the_optimal_brain_surgeons_updates():
    """As Hassibi and Stork wrote them, with the inverse Hessian and with no blocks."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(500, 80)) @ random.normal(size=(80, 80)) * random.uniform(0.2, 2, 80)
    matrix = random.normal(size=(12, 80)).astype(np.float32)
    hessian = inputs.T @ inputs
    ours = gptq(matrix, hessian.astype(np.float32), 4, 16)

    hessian += DAMPING * np.diag(hessian).mean() * np.eye(80)
    steps = np.repeat(ours.scales, 16, axis=1)
    inverse = np.linalg.inv(hessian)
    left = matrix.astype(np.float64)
    codes = np.zeros_like(matrix)
    for column in np.argsort(-np.diag(hessian)):
        codes[:, column] = np.clip(np.rint(left[:, column] / steps[:, column]), -8, 7)
        shares = inverse[column] / inverse[column, column]
        left -= np.outer(left[:, column] - codes[:, column] * steps[:, column], shares)
        inverse -= np.outer(inverse[column], shares)
    np.testing.assert_array_equal(ours.codes, codes)
    assert np.any(codes != round_to_nearest(matrix, 4, 16).codes)


@pytest.mark.slow
def test_each_expert_is_calibrated_on_its_own_tokens_if_it_has_any():
    model = resolve_architecture(MODEL | {"model_type": "mixtral", "num_experts_per_tok": 1, "initializer_range": 0.2})
    weights = jax.device_get(jax.jit(lambda: random_weights(model, 0))())
    layer = {name: x[0] for name, x in weights.items() if name.startswith("layers.")}
    layer["layers.mlp.gate.weight"] = np.zeros((8, 32), np.float32)  # a tie, which the first expert wins
    groups = {name: 32 for name in layer if is_matrix(name)}
    found = Calibration(model, weights, [np.arange(200)]).round_layer(0, layer, 4, groups)
    up = found["layers.mlp.experts.up_proj.weight"]
    nearest = np.clip(np.rint(layer["layers.mlp.experts.up_proj.weight"] / up.scales), -8, 7)
    assert (up.codes != nearest).any(axis=(1, 2)).tolist() == [True] + [False] * 7


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("pruned", "--quantize int4 --group 48", "--group: 48 does not divide the 64 inputs of layers.mlp.down_proj"),
        ("pruned", "--quantize int4 --group many", "--group: group: should be a count of weights"),
        ("pruned", "--group 32", "--group: needs --quantize"),
        ("pruned", "--quantize int4 --calibration absent.jsonl", "cannot calibrate: "),
        ("pruned", "--adapter", "was trained without model.lora"),
        ("in_four_bits", "--quantize int4 --group 32", "was trained in 4 bits with group 16"),
    ],
)
def test_bad_options_are_named(run, options, message, request, tmp_path, capsys):
    assert run_export(request.getfixturevalue(run).config.output_dir, tmp_path / "out", *options.split()) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_run_without_files_calibrates_on_those_named(tuned, pruned, tmp_path, capsys):
    assert run_export(tuned[0], tmp_path, "--quantize", "int4") == 2
    assert "none to calibrate on; --calibration names other files" in capsys.readouterr().err
    assert run_export(tuned[0], tmp_path, "--quantize", "int4", "--calibration", *pruned.config.data.files) == 0
    exported = read(tmp_path, 4)["model.layers.0.mlp.up_proj.weight"]
    merged = StoredRun(tuned[0]).merged_weight(StoredRun(tuned[0]).checkpoint, "layers.mlp.up_proj.weight", np.float32)
    assert np.linalg.norm(exported - merged[0]) < 0.2 * np.linalg.norm(merged[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "compress", "fields", "tolerance"),
    [
        ("int4", {"bits": 4, "group": 16}, {}, 1e-4),
        ("int8", {"bits": 8}, {"model_type": "gpt_neox"}, 1e-4),
        ("int4", {"bits": 3, "sparsity": "2:4"}, {"model_type": "mixtral", "num_local_experts": 4}, 1e-4),
        ("int8", {"bits": 8, "activation_bits": 8}, {}, 0.2),  # its activations' steps are 0.4% smaller than ours
    ],
)
def test_transformers_gives_the_trained_logits(option, compress, fields, tolerance, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM

    trainer = train(tmp_path, compress, **fields)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--quantize", option]) == 0
    model, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS)[None]).logits[0].numpy()
    np.testing.assert_allclose(logits, trainer.model(TOKENS), atol=tolerance)
