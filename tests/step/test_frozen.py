"""Frozen weights: chosen by `model.freeze` or by LoRA, held once in the working precision, or quantized."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

from hotspa_jax import InputError, Trainer
from hotspa_jax.meshes.groups import Group
from hotspa_jax.model.decoder import assemble, random_weights, weight_specs
from hotspa_jax.model.quantized import Quantized
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.tools.export import _write_weights
from tests import tiny
from tests.compressing import is_matrix, quantized
from tests.model.test_llama import load
from tests.step.test_compress import STAGES, masters_of
from tests.step.test_exact import AWKWARD, DOCUMENTS, as_on_a_gpu, each_document_alone, trainer_for, weights_of
from tests.tools.test_export import run_export
from tests.tools.test_generate import generate, greedy

# Two tensor shards have whole blocks of attention's output, and four cut them. All cut the MLP's, whose last is short.
WIDE = AWKWARD | {"hidden_size": 71, "intermediate_size": 149, "num_hidden_layers": 3, "initializer_range": 0.1}
WIDE |= {"num_attention_heads": 8, "head_dim": 16, "sliding_window": None}
EXPERTS = WIDE | {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0}
GPT2 = {"model_type": "gpt2", "vocab_size": 101, "n_embd": 16, "n_layer": 3, "n_head": 4, "n_positions": 64}


def write_checkpoint(folder, fields):
    """Return its weights."""
    model = resolve_architecture(fields)
    weights = jax.device_get(jax.jit(lambda: random_weights(model, 1))())
    folder.mkdir()
    _write_weights(model, weights.items(), folder)
    (folder / "config.json").write_text(json.dumps(model.transformers_config()))
    return weights


def assert_only_these_train(trainer, model, trained):
    """`model` is what the trainer should compute with."""
    loss, gradient = each_document_alone(model, DOCUMENTS)
    old = masters_of(trainer)
    assert trainer.step()["loss"] == pytest.approx(loss, rel=1e-5)
    new = masters_of(trainer)
    assert {name for name in old if not np.array_equal(old[name], new[name])} == trained
    assert set(trainer._state.optimizer[0].trace) == trained
    moved = {name for switch in trainer._step.switches.values() for kind, name in switch.moves if kind == "gradient"}
    assert moved == trained
    unknown = {name: np.full(spec.shape, np.nan) for name, spec in weight_specs(model.config).items()}
    changes = weights_of(assemble(model.config, unknown | {name: old[name] - new[name] for name in trained}))
    for name, change in changes.items():
        if not np.isnan(change).any():
            np.testing.assert_allclose(change, gradient[name], rtol=1e-3, atol=5e-6, err_msg=name)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("kind", "fields", "devices", "strategies"),
    [
        ("nf4", WIDE, 4, [{"tp": 4}, {"tp": 2, "fsdp": 2, "remat": "full"}]),
        exhaustive("int8", WIDE, 4, [{"tp": 2, "overlap_home": True}, {"pp": 2, "cp": 2}]),
        exhaustive("nf4", EXPERTS, 8, [{"tp": 2, "ep": 2, "fsdp": 4}, {"cp": 2, "min_cp": 1}]),
        exhaustive("nf4", WIDE, 5, [{"stages": STAGES, "schedule": "zero_bubble"}, {"fsdp": 5}]),
    ],
)
def test_qlora_equals_lora_on_the_widened_matrices(kind, fields, devices, strategies, tmp_path, monkeypatch):
    if kind == "int8" or devices > 4:
        as_on_a_gpu(monkeypatch)
    original = write_checkpoint(tmp_path / "model", fields)
    section = {"from_pretrained": str(tmp_path / "model"), "lora": {"rank": 3, "train": "lm_head"}}
    buckets = [{"max_len": bound, **strategy} for bound, strategy in zip((32, 64), strategies, strict=True)]
    optimizer = optax.sgd(1.0, momentum=0.0)
    trainer = trainer_for(tmp_path / "run", devices, buckets, optimizer=optimizer, model=section | {"quantize": kind})
    trainer.step()  # until B has moved from zero, A has no gradient

    held = masters_of(trainer)
    widened = {name: quantized(x, kind) for name, x in original.items() if is_matrix(name)}
    assert not widened.keys() & held.keys()
    trained = {name for name in held if "lora" in name} | {"embed_tokens.weight"}  # which is the head too
    assert_only_these_train(trainer, assemble(resolve_architecture(section), held | widened), trained)
    codes = {
        move.dtype
        for switch in trainer._step.switches.values()
        for key, move in switch.moves.items()
        if "codes" in key[1]
    }
    assert codes == {np.dtype(np.uint8 if kind == "nf4" else np.int8)}


@pytest.mark.parametrize(
    ("freeze", "trained", "strategy"),
    [
        (
            ["embed_tokens", "attn", "ln_*", "bias"],
            ["embedded", "layers.mlp.c_fc", "layers.mlp.c_proj", "norm"],
            {"tp": 2},
        ),
        slow(["layers", "embedded", "norm"], ["embed_tokens"], {"stages": STAGES, "schedule": "zero_bubble"}),
    ],
)
def test_a_frozen_weight_has_no_gradient_and_no_state(freeze, trained, strategy, tmp_path):
    buckets = [{"max_len": 64, **strategy}]
    optimizer = optax.sgd(1.0, momentum=0.0)
    devices = 5 if "stages" in strategy else 2
    trainer = trainer_for(tmp_path, devices, buckets, optimizer=optimizer, model=GPT2 | {"freeze": freeze})
    assert_only_these_train(trainer, trainer.model, {f"{module}.weight" for module in trained})


def test_one_device_works_on_its_frozen_weights_where_they_lie(tmp_path):
    trainer = trainer_for(tmp_path, 1, [{"max_len": 64}], model=AWKWARD | {"lora": {}}, precision="bf16")
    moves = next(iter(trainer._step.spec.legs_from_home().values()))
    for name, weight in trainer._state.weights.items():
        assert weight.dtype == (jnp.float32 if "lora" in name else jnp.bfloat16)
        assert moves["weight", name].changes_nothing == ("lora" not in name)
    assert {x.dtype for x in weights_of(trainer.model).values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"freeze": "embed"}, "model.freeze: 'embed' matches no weight; the model has embed_tokens, layers.input_lay"),
        ({"freeze": ["layers.0"]}, "model.freeze: 'layers.0' picks layers by number"),
        ({"freeze": ["*"]}, r"model.freeze: \* leaves no weight to train"),
        ({"quantize": "nf4"}, "model.quantize: needs model.lora"),
        ({"quantize": "int4", "lora": {}}, "model.quantize: should be 'nf4' or 'int8', got 'int4'"),
        ({"lora": {"train": ["norm"]}}, "model.lora.train.0: should be 'embed_tokens' or 'lm_head'"),
    ],
)
def test_bad_settings_are_named(fields, message):
    with pytest.raises(InputError, match=message):
        resolve_architecture(AWKWARD | fields)


@pytest.mark.parametrize("axes", [("mlp", "embed"), ("embed", "mlp")])
def test_codes_scales_and_values_are_those_of_bitsandbytes(axes):
    torch = pytest.importorskip("torch")
    functional = pytest.importorskip("bitsandbytes.functional")
    matrix = np.random.default_rng(0).standard_t(4, (512, 1024)).astype(jnp.bfloat16).astype(np.float32)
    matrix[3, 64:128] = 0

    def ours(kind):
        form = Quantized(kind, matrix.shape, axes)
        codes, scales = jax.jit(form.encode)(matrix)
        return codes, scales, jax.jit(form.decode, static_argnums=2)(codes, scales, Group())

    packed, state = functional.quantize_4bit(torch.tensor(matrix), blocksize=64, quant_type="nf4")
    _, scales, values = ours("nf4")
    np.testing.assert_array_equal(scales.ravel(), state.absmax)
    np.testing.assert_array_equal(values, functional.dequantize_4bit(packed, state))

    their_codes, their_scales, _ = functional.int8_vectorwise_quant(torch.tensor(matrix))
    codes, scales, values = ours("int8")
    np.testing.assert_array_equal(codes, their_codes)
    np.testing.assert_array_equal(scales.ravel(), their_scales)
    np.testing.assert_array_equal(values, functional.int8_vectorwise_dequant(their_codes, their_scales))


def test_a_released_lora_run_resumes_and_exports_its_fp32_weights(tmp_path):
    """Never make this fixture again: version 0.1.0 wrote it, in bf16, with the frozen weights in fp32."""
    released = tiny.FORMAT1.with_name("format1-lora")
    folder = shutil.copytree(released / "run", tmp_path / "run")
    assert run_export(folder, tmp_path / "before") == 0
    table = load_file(tmp_path / "before/model.safetensors")["model.embed_tokens.weight"]
    assert np.any(table != table.astype(jnp.bfloat16))

    changes = {"precision": "bf16", "model.lora": {"rank": 2}, "model.initializer_range": 0.5, "optimizer.lr": 0.05}
    trainer = Trainer(tiny.config(folder, changes))
    np.testing.assert_array_equal(trainer._state.weights["embed_tokens.weight"], table.astype(jnp.bfloat16))
    trainer.fit()
    losses = [step["loss"] for step in tiny.metrics(folder)]
    assert losses == pytest.approx(json.loads((released / "losses.json").read_text()), rel=3e-3)
    assert run_export(folder, tmp_path / "after", "--adapter") == 0


@pytest.mark.slow
def test_a_qlora_run_resumes_generates_and_exports_with_no_other_weights(tmp_path, capsys):
    original = write_checkpoint(tmp_path / "model", WIDE | {"vocab_size": 256, "num_hidden_layers": 2})
    section = {"from_pretrained": str(tmp_path / "model"), "lora": {"rank": 3}, "quantize": "nf4"}
    data = {"batch_documents": len(DOCUMENTS), "tokenizer": "bytes"}
    trainer = trainer_for(tmp_path / "run", 2, [{"max_len": 64, "tp": 2}], model=section, data=data)
    trainer.step()
    trainer.save()
    trainer.close()
    (tmp_path / "model/model.safetensors").unlink()
    resumed = trainer_for(tmp_path / "run", 3, [{"max_len": 64, "fsdp": 3}], model=section, data=data)
    jax.tree.map(np.testing.assert_array_equal, masters_of(resumed), masters_of(trainer))

    assert run_export(tmp_path / "run", tmp_path / "out") == 0
    merged = assemble(*load(tmp_path / "out"))
    held = masters_of(trainer)
    change = 2 * held["layers.mlp.down_proj.lora_B"] @ held["layers.mlp.down_proj.lora_A"]
    expected = quantized(original["layers.mlp.down_proj.weight"], "nf4") + change
    np.testing.assert_allclose(merged.layers.mlp.down_proj.weight[...], expected, atol=1e-6)

    [tokens] = trainer.generate([[254, 65]], max_tokens=6, temperature=0)
    np.testing.assert_array_equal(tokens, np.argmax(merged([254, 65, *tokens])[1:-1], axis=1))
    capsys.readouterr()
    assert (
        generate(capsys, tmp_path / "run", "--prompt", "A", "--max-tokens", "6") == greedy(merged, [254, 65], 6) + "\n"
    )
