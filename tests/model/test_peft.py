"""Adapters to and from PEFT's format, and tables that grow with the tokenizer."""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from hotspa_jax import InputError, Trainer
from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import TokenizerFiles, tokenizer_name
from hotspa_jax.model.decoder import assemble
from hotspa_jax.model.of_run import architecture_of_run
from hotspa_jax.model.pretrained import Pretrained
from tests.model.test_llama import home_of
from tests.oracle import CASE
from tests.step.test_frozen import GPT2, write_checkpoint
from tests.tools.test_export import run_export

TOKENS = np.arange(30) * 3
QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


def config_for(folder, model, **changes):
    settings = {
        "output_dir": folder,
        "steps": 2,
        "precision": "fp32",
        "cpu_devices": 2,
        "model": model,
        "data": {"batch_documents": 2},
        "optimizer": {"lr": 0.02, "schedule": "constant"},
        "buckets": [{"max_len": 32, "tp": 2}],
    }
    return Config.parse(settings | changes, "test")


def load(source, **fields):
    model = architecture_of_run({"from_pretrained": str(source), **fields}, [])
    whole = jax.NamedSharding(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P())
    return assemble(model, Pretrained(str(source), model).load(home_of(model, whole)))


def write_tokenizer(folder, words, added=()):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens([words[0], *added])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": words[0], "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A GPT-2, whose tables are tied and whose `c_attn` is fused, tuned with three new tokens."""
    root = tmp_path_factory.mktemp("grown")
    base = write_checkpoint(root / "base", GPT2 | {"initializer_range": 0.2})
    words = [f"w{n}" for n in range(101)]
    write_tokenizer(root / "base", words)
    write_tokenizer(root / "tokenizer", words, ["<a>", "<b>", "<c>"])
    model = {"from_pretrained": str(root / "base"), "lora": {"rank": 2, "alpha": 5, "train": ["embed_tokens"]}}
    config = config_for(root / "run", model, data={"batch_documents": 2, "tokenizer": str(root / "tokenizer")})
    documents = ["w1 <a> w7 <c> w9", "<c> w3 w4 <a>"]
    trainer = Trainer(config, documents=documents)
    at_first = np.asarray(trainer.model.embed_tokens.weight[...])
    trainer.fit()
    assert run_export(root / "run", root / "adapter", "--adapter") == 0
    return root, trainer, documents, base["embed_tokens.weight"], at_first


def test_new_tokens_start_as_the_mean_are_trained_and_resume(grown):
    _, trainer, documents, original, at_first = grown
    np.testing.assert_array_equal(at_first[:101], original)
    np.testing.assert_allclose(at_first[101:], np.tile(original.mean(axis=0), (3, 1)), atol=1e-7)
    table = np.asarray(trainer.model.embed_tokens.weight[...])
    assert np.abs(table[101] - table[103]).max() > 0.01
    np.testing.assert_array_equal(Trainer(trainer.config, documents=documents).model.embed_tokens.weight[...], table)


def test_the_adapter_of_a_later_stage_names_the_first_ones_base(grown, tmp_path):
    root, _, documents, *_ = grown
    Trainer(config_for(tmp_path / "run", {}, continue_from=str(root / "run")), documents=documents).fit()
    assert run_export(tmp_path / "run", tmp_path / "adapter", "--adapter") == 0
    first, second = (json.loads((x / "adapter/adapter_config.json").read_text()) for x in (root, tmp_path))
    assert second == first


def test_another_tokenizer_grows_nothing(grown, tmp_path):
    write_tokenizer(tmp_path / "other", [f"v{n}" for n in range(120)])
    data = {"batch_documents": 1, "tokenizer": str(tmp_path / "other")}
    with pytest.raises(InputError, match="gives the id 110, past the model's vocabulary of 101"):
        Trainer(
            config_for(tmp_path / "run", {"from_pretrained": str(grown[0] / "base")}, data=data), documents=["v110"]
        )


def test_a_run_starts_from_an_exported_adapter_with_the_same_logits(grown, tmp_path):
    root, trainer, documents, *_ = grown
    settings = json.loads((root / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(root / "base") and settings["modules_to_save"] == [
        "wte",
        "lm_head",
    ]
    again = Trainer(config_for(tmp_path, {"from_pretrained": str(root / "adapter")}), documents=documents)
    assert np.abs(np.array(trainer.model(TOKENS))[:, :101] - np.array(load(root / "base")(TOKENS))).max() > 0.1
    np.testing.assert_allclose(again.model(TOKENS), trainer.model(TOKENS), atol=2e-5)
    assert TokenizerFiles(tokenizer_name(again.config)).tokenizer.specials["<c>"] == 103


@pytest.fixture
def adapter(tmp_path):
    """As PEFT writes one for a single matrix of a single layer."""
    random = np.random.default_rng(0)
    factors = {"lora_A": random.normal(size=(4, 64)), "lora_B": random.normal(size=(64, 4)) / 20}
    tensors = {f"{QUERY}.{name}.weight": x.astype(np.float32) for name, x in factors.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(CASE / "model"), "r": 4, "lora_alpha": 3}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"use_rslora": True}))
    return tmp_path


def test_an_adapter_adds_its_scaled_product_where_it_has_one(adapter):
    a, b = (load_file(adapter / "adapter_model.safetensors")[f"{QUERY}.lora_{side}.weight"] for side in "AB")
    merged = load(CASE / "model")
    merged.layers.self_attn.q_proj.weight[1] += 3 / 4**0.5 * b @ a
    np.testing.assert_allclose(load(adapter)(TOKENS), merged(TOKENS), atol=2e-5)


def change(adapter, settings, tensors):
    config, weights = adapter / "adapter_config.json", adapter / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(load_file(weights) | {name: np.ones(shape, np.float32) for name, shape in tensors.items()}, weights)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"lora_dropout": 0.05}, "asks for lora_dropout 0.05"),
        ({"revision": "step1000"}, "the revision step1000 of its base model"),
        ({"use_a_later_method": True}, "not known here, so PEFT may compute something else: use_a_later_method"),
        ({"use_a_later_method": False, "lora_dropout": 0.0, "revision": None}, None),
    ],
)
def test_a_setting_that_is_left_out_gets_a_warning(adapter, settings, warning, caplog):
    change(adapter, settings, {})
    architecture_of_run({"from_pretrained": str(adapter)}, [])
    assert warning in caplog.text if warning else not caplog.messages


def test_tables_that_peft_has_only_resized_stay_frozen_and_are_exported_again(adapter, tmp_path):
    """`resize_token_embeddings(len(tokenizer))` makes a padded table smaller."""
    tables = {f"base_model.model.{name}.weight": (90, 64) for name in ("model.embed_tokens", "lm_head")}
    change(adapter, {}, tables)
    trainer = Trainer(config_for(tmp_path / "run", {"from_pretrained": str(adapter)}), documents=[TOKENS, TOKENS])
    trainer.fit()
    assert run_export(tmp_path / "run", tmp_path / "again", "--adapter") == 0
    again = load_file(tmp_path / "again/adapter_model.safetensors")
    for name, shape in tables.items():
        np.testing.assert_array_equal(again[name], np.ones(shape))


@pytest.mark.parametrize(
    ("settings", "tensors", "fields", "message"),
    [
        ({"use_dora": True}, {}, {}, "use_dora: is not supported"),
        ({"peft_type": "IA3"}, {}, {}, "peft_type: only LORA is supported, got 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, {}, "pissa_niter_4 may change the base model"),
        ({"alpha_pattern": {"*proj": 2}}, {}, {}, "alpha_pattern has a key that is no regular expression"),
        ({"modules_to_save": "lm_head"}, {}, {}, "modules_to_save: should hold a list of names"),
        ({"base_model_name_or_path": None}, {}, {}, "has no base_model_name_or_path"),
        ({"base_model_name_or_path": "/moved/far/away"}, {}, {}, "base_model_name_or_path: '/moved/far/away' is not a"),
        ({}, {"base_model.model.model.norm.weight": (64,)}, {}, "has the tensor model.norm.weight, which is neither"),
        ({}, {f"{QUERY}.lora_A.weight": (4, 32)}, {}, r"factors \(4, 32\) and \(64, 4\) .* do not fit"),
        ({}, {}, {"lora": {"rank": 8}}, "model.lora.rank: the adapter .* has 4"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(adapter, settings, tensors, fields, message):
    change(adapter, settings, tensors)
    with pytest.raises(InputError, match=message):
        load(adapter, **fields)


def logits_in_peft(base, folder, tokens=None, **loading):
    torch = pytest.importorskip("torch")
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **loading)
    if tokens:
        model.resize_token_embeddings(tokens)
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(model, folder)(torch.tensor(TOKENS)[None]).logits[0].numpy()


def test_peft_gives_the_trained_logits_with_new_tokens(grown):
    root, trainer, *_ = grown
    np.testing.assert_allclose(logits_in_peft(root / "base", root / "adapter", 104), trainer.model(TOKENS), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "train"), [("llama", []), ("gpt-neox", ["lm_head"]), ("gemma3", ["embed_tokens"]), ("mixtral", [])]
)
def test_peft_gives_the_trained_logits(case, train, tmp_path):
    pytest.importorskip("peft")
    base = CASE.parent / case / "model"
    model = {"from_pretrained": str(base), "lora": {"rank": 3, "train": train}}
    trainer = Trainer(config_for(tmp_path / "run", model), documents=[TOKENS, TOKENS[::-1]])
    trainer.fit()
    assert run_export(tmp_path / "run", tmp_path / "adapter", "--adapter") == 0
    np.testing.assert_allclose(logits_in_peft(base, tmp_path / "adapter"), trainer.model(TOKENS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"up_proj": 1}}),
        ("gpt2", {"layers_to_transform": [1], "modules_to_save": ["lm_head"], "fan_in_fan_out": True}),
        ("gpt-neox", {"use_rslora": True, "modules_to_save": ["embed_in"]}),
    ],
)
def test_an_adapter_from_peft_gives_its_logits(case, settings, tmp_path):
    torch = pytest.importorskip("torch")
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = shutil.copytree(CASE.parent / case / "model", tmp_path / "base")
    lora = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), lora).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.02 * torch.randn_like(weight)
        expected = model(torch.tensor(TOKENS)[None]).logits[0].numpy()
    model.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(load(tmp_path / "adapter")(TOKENS), expected, atol=1e-4)


@pytest.mark.slow
def test_an_adapter_beside_a_vision_tower_comes_from_peft_and_goes_back(tmp_path):
    torch = pytest.importorskip("torch")
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM, Gemma3Config

    torch.manual_seed(0)
    text = json.loads((CASE.parent / "gemma3/model/config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    base = tmp_path / "base"
    AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=vision)).save_pretrained(base)
    lora = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "theirs")

    config = config_for(tmp_path / "run", {"from_pretrained": str(tmp_path / "theirs")})
    trainer = Trainer(config, documents=[TOKENS, TOKENS[::-1]])
    np.testing.assert_allclose(logits_in_peft(base, tmp_path / "theirs"), trainer.model(TOKENS), atol=1e-4)
    trainer.fit()
    assert run_export(tmp_path / "run", tmp_path / "ours", "--adapter") == 0
    np.testing.assert_allclose(logits_in_peft(base, tmp_path / "ours"), trainer.model(TOKENS), atol=1e-4)
