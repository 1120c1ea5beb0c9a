"""Qwen, Gemma, Ministral, GPT-2 and the mixtures: what each does beyond giving Transformers' logits."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from hotspa_jax import InputError
from hotspa_jax.cli import main
from hotspa_jax.model.decoder import assemble, weight_specs
from hotspa_jax.model.pretrained import Pretrained
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.tools import export
from tests.model import edits
from tests.model.test_llama import REFERENCE, load
from tests.step.test_exact import DOCUMENTS, as_on_a_gpu, assert_step_is_exact, trainer_for

TOKENS = REFERENCE["tokens"]
# No head count here is a power of two, and the tensor shards' vocabularies differ in size.
GPT2 = {"model_type": "gpt2", "vocab_size": 101, "n_embd": 25, "n_head": 5, "n_layer": 2, "n_positions": 64}
GPT2 |= {"scale_attn_by_inverse_layer_idx": True, "initializer_range": 0.3}


def exported(name, folder):
    model, weights = load(edits.write(folder / "source", *edits.EDITS[name]))
    (out := folder / "out").mkdir()
    export._write_weights(model, jax.device_get(weights).items(), out)
    (out / "config.json").write_text(json.dumps(model.transformers_config()))
    return model, out


@pytest.mark.parametrize("name", edits.FAMILIES)
def test_an_export_has_the_checkpoints_tensors_and_layers(name, tmp_path, caplog):
    model, out = exported(name, tmp_path)
    assert "no use for" not in caplog.text
    original = load_file(tmp_path / "source" / "model.safetensors")
    text = {key.removeprefix("language_model."): x for key, x in original.items() if x.size > 1}
    np.testing.assert_equal(load_file(out / "model.safetensors"), {key: x.astype("f4") for key, x in text.items()})

    again = resolve_architecture({"from_pretrained": str(out)})
    respelled = {"model_type", "layer_types", "head_dim", "rope_scaling", "max_position_embeddings"}
    for before, after in ((model.of_layer(n), again.of_layer(n)) for n in range(4)):
        assert after.model_dump(exclude=respelled) == before.model_dump(exclude=respelled)
        np.testing.assert_array_equal(after.rotation(np.arange(9)), before.rotation(np.arange(9)))


@pytest.mark.parametrize("name", edits.FAMILIES)
def test_transformers_loads_an_export_as_the_same_model(name, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    theirs, found = AutoModelForCausalLM.from_pretrained(exported(name, tmp_path)[1], output_loading_info=True)
    assert not any(found.values())
    logits = theirs(torch.tensor([TOKENS])).logits[0, -1, -8:].tolist()
    np.testing.assert_allclose(logits, REFERENCE["edits"][name]["logits"], atol=5e-5)


@pytest.mark.parametrize(
    ("name", "weight", "box"),
    [
        ("gpt2 scaled by layer", "layers.attn.c_attn.1.weight", np.s_[1:3, 8:24, 5:9]),
        ("mixtral with fused experts", "layers.mlp.experts.up_proj.weight", np.s_[1:3, 2:4, 3:9, 10:20]),
    ],
)
def test_a_box_of_a_fused_tensor_is_that_box_of_the_whole(name, weight, box, tmp_path):
    model, weights = load(edits.write(tmp_path, *edits.EDITS[name]))
    np.testing.assert_array_equal(Pretrained(str(tmp_path), model)._read(weight, box), np.asarray(weights[weight])[box])


def test_gemmas_context_includes_its_scaling(tmp_path):
    model, _ = load(edits.write(tmp_path, *edits.EDITS["gemma beside vision"]))
    assert (model.rope_scaling.factor, model.context) == (8, 131072)


def test_a_mixtures_adapters_are_on_attention():
    specs = weight_specs(resolve_architecture({"preset": "qwen3-30b-a3b", "lora": {}}))
    assert {name.split(".")[2] for name, spec in specs.items() if spec.trained} == {f"{x}_proj" for x in "qkvo"}
    with pytest.raises(InputError, match="'up_proj' is a matrix of the experts, which take no adapters"):
        resolve_architecture({"preset": "qwen3-30b-a3b", "lora": {"targets": ["q_proj", "up_proj"]}})


def test_the_user_cannot_ask_for_what_only_other_models_have():
    with pytest.raises(InputError, match=r"model\.rope_scaling: gpt2 has no such setting"):
        resolve_architecture(GPT2 | {"rope_scaling": edits.YARN})


def test_gpt2_refuses_documents_past_its_positions(tmp_path):
    with pytest.raises(InputError, match=r"up to 128 tokens pass the 64 positions .* data\.max_len=64"):
        trainer_for(tmp_path, 1, [{"max_len": 128}], model=GPT2)


@pytest.mark.slow
def test_gpt2_takes_lora_on_five_shards_and_then_exports_and_generates_to_its_last_position(tmp_path, capsys):
    model = GPT2 | {"vocab_size": 257, "lora": {"rank": 2, "targets": ["c_attn"]}}
    data = {"batch_documents": 4, "shuffle": False, "max_len": 64}
    buckets = [{"max_len": 80, "tp": 5}]
    trainer = trainer_for(tmp_path / "run", 5, buckets, DOCUMENTS[:4], model=model, data=data, steps=1)
    assert_step_is_exact(trainer, DOCUMENTS[:4], trained="lora_")
    trained = trainer.model(TOKENS[:64])
    trainer.save()
    trainer.close()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    np.testing.assert_allclose(assemble(*load(tmp_path / "out"))(TOKENS[:64]), trained, atol=5e-5)

    generate = ["generate", str(tmp_path / "run"), "--tokenizer", "bytes", "--prompt"]
    capsys.readouterr()
    assert main([*generate, "x" * 60]) == 0 and len(capsys.readouterr().out) <= 4
    assert main([*generate, "x" * 64]) != 0 and "context is 64" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "bucket",
    [{"tp": 2, "cp": 2}, {"fsdp": 2, "pp": 2, "schedule": "zero_bubble"}, {"cp": 4, "min_cp": 1, "remat": "full"}],
    ids=str,
)
@pytest.mark.parametrize("name", ["gemma with older spellings and a cap", "gpt2 scaled by layer"])
def test_the_step_for_gpus_is_exact(name, bucket, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    model = {"from_pretrained": str(edits.write(tmp_path / "model", *edits.EDITS[name]))}
    trainer = trainer_for(tmp_path / "run", 4, [{"max_len": 64, **bucket}], DOCUMENTS[:9], model=model)
    assert_step_is_exact(trainer, DOCUMENTS[:9])


@pytest.mark.exhaustive
def test_a_mixture_takes_lora_under_ep_and_exports_it_merged(tmp_path):
    source = edits.write(tmp_path / "model", *edits.EDITS["qwen3_moe"])
    model = {"from_pretrained": str(source), "lora": {"rank": 2}}
    trainer = trainer_for(tmp_path / "run", 4, [{"max_len": 64, "ep": 2, "tp": 2}], DOCUMENTS[:6], model=model)
    assert_step_is_exact(trainer, DOCUMENTS[:6], trained="lora_")
    trained = trainer.model(TOKENS)
    trainer.save()
    trainer.close()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    np.testing.assert_allclose(assemble(*load(tmp_path / "out"))(TOKENS), trained, atol=5e-5)
