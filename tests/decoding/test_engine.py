"""Layouts, places and other prompts change the speed, never a sample."""

import dataclasses
import gc

import jax
import numpy as np
import pytest

from hotspa_jax import InputError
from hotspa_jax.decoding import layout, sizes
from hotspa_jax.decoding.engine import Decoding
from hotspa_jax.errors import RunError
from hotspa_jax.model.decoder import random_weights, weight_specs
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.monitor.compiles import record_compiles
from tests.decoding.engines import SETTINGS, SMALL, STACKED, assert_greedy, sampler, spec_of
from tests.model import edits
from tests.model.test_llama import load
from tests.oracle import CASE

# tp divides neither the vocabulary nor the MLP, and has more shards than there are key-value heads.
MODEL = resolve_architecture(
    {
        "vocab_size": 101,
        "hidden_size": 30,
        "intermediate_size": 37,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "tie_word_embeddings": True,
        "sliding_window": 19,
        "max_position_embeddings": 64,
        "lora": {"rank": 2},
    }
)
random = np.random.default_rng(0)
WEIGHTS = {name: random.normal(0, 0.4, spec.shape).astype("f4") for name, spec in weight_specs(MODEL).items()}
WEIGHTS |= {name: x + 1 for name, x in WEIGHTS.items() if "norm" in name}
PROMPTS = [random.integers(0, 101, length) for length in (5, 1, 40, 13, 2, 27, 9)]
RANDOM = {"group": 3, "max_tokens": [9, 30, 5, 1, 12, 20, 7], "temperature": 1.5, "top_k": 40, "stop_ids": range(8)}
STAGES = {"stages": [{"devices": 2, "layers": 2, "tp": 2}, {"devices": 1, "layers": 1}]}


@pytest.fixture(scope="module")
def alone():
    """One device."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        sample = sampler(monkeypatch, spec_of(MODEL, 1), WEIGHTS, dataclasses.replace(SMALL, batches=(2, 6)))
    sample(PROMPTS[:1])
    return sample


def test_greedy_tokens_are_the_plain_models(alone):
    groups = alone(PROMPTS, group=2, max_tokens=30)
    assert [len(tokens) for tokens, _ in groups] == [30, 30, 24, 30, 30, 30, 30]  # the context ends the third
    assert_greedy(MODEL, WEIGHTS, PROMPTS, groups)
    assert alone(PROMPTS, group=2, max_tokens=30, temperature=5, top_k=1) == groups


@pytest.mark.parametrize(
    ("devices", "home", "strategy", "shapes"),
    [
        (3, STAGES, "dp 3", SMALL),
        (8, {"pp": 2, "fsdp": 2}, "dp 2, tp 4", STACKED),
        pytest.param(8, {"tp": 2}, "fsdp 2, tp 4", SMALL, marks=pytest.mark.slow),
    ],
)
def test_every_layout_draws_one_devices_samples(alone, monkeypatch, devices, home, strategy, shapes):
    sample = sampler(monkeypatch, spec_of(MODEL, devices, home), WEIGHTS, shapes, strategy)
    assert sample(PROMPTS, **RANDOM) == alone(PROMPTS, **RANDOM)
    assert sample(PROMPTS[2:3], group=5, temperature=1) == alone(PROMPTS[2:3], group=5, temperature=1)


def test_a_sample_depends_on_the_seed_the_step_the_prompt_and_its_number(alone):
    def draw(prompts, **settings):
        return alone(prompts, **{"group": 4, "temperature": 2.0} | settings)

    first, second = PROMPTS[:2]
    [group] = draw([first])
    assert len({*map(tuple, group + draw([first], seed=1)[0] + draw([first], step=1)[0])}) == 12
    assert draw([*PROMPTS[::-1]])[-1] == group
    assert draw([first], max_tokens=3) == [[tokens[:3] for tokens in group]]
    assert draw([first, second, first], group=2)[::2] == [group[:2], group[2:]]


def test_a_stop_token_ends_a_completion_and_a_limit_cuts_it_off(alone):
    [[whole]] = alone(PROMPTS[:1], temperature=2.0)
    assert whole[3] not in whole[:3]
    settings = SETTINGS | {"temperature": 2.0, "stop_ids": {whole[3]}}
    for limit, tokens, cut_off in (8, whole[:4], False), (4, whole[:4], False), (3, whole[:3], True):
        [[completion]] = alone.decoding.sample(alone.master, PROMPTS[:1], **settings | {"max_tokens": limit})
        assert (completion.tokens.tolist(), completion.cut_off) == (tokens, cut_off)


def test_another_call_compiles_nothing_and_keeps_nothing(alone):
    gc.collect()
    before = len(jax.live_arrays())
    with record_compiles() as compiles:
        alone(PROMPTS, **RANDOM)
        alone([np.arange(60)] * 9, max_tokens=50, temperature=0.3, top_k=7, seed=2**70)
        assert alone([]) == []
    assert not compiles
    assert len(jax.live_arrays()) == before


def test_a_small_cache_makes_samples_wait_and_refuses_what_cannot_fit(alone, monkeypatch):
    monkeypatch.setattr(alone.decoding, "layout", alone.decoding.layout._replace(room=46))
    waited = alone(PROMPTS, **RANDOM)
    with pytest.raises(InputError, match=r"takes 47 tokens, but .* room for the keys and values of 46 \(one device\)"):
        alone(PROMPTS)
    monkeypatch.undo()
    assert waited == alone(PROMPTS, **RANDOM)


def test_the_layout_has_the_smallest_tensor_degree_that_fits(monkeypatch):
    model = resolve_architecture({"preset": "llama2-13b"})
    spec = spec_of(model, 8, {"fsdp": 8}, "bf16")
    monkeypatch.setattr(sizes, "CPU", dataclasses.replace(sizes.GPU, batches=(32,)))

    def chosen(gibibytes):
        monkeypatch.setattr(layout, "_pool", lambda _: gibibytes * 2**30)
        return str(Decoding(spec).layout.strategy)

    # A device has 18.2 GiB of the run's state. A replica has 24.2 of weights, and 6.25 of cache for 32 x 256 tokens.
    expected = {58: "dp 8", 57: "dp 4, tp 2", 40: "dp 4, tp 2", 39: "dp 2, tp 4", 30: "tp 8", 10: "tp 8"}
    assert {size: chosen(size) for size in expected} == expected


@pytest.mark.parametrize(
    ("name", "devices", "strategy", "shapes"),
    [
        ("gemma with older spellings and a cap", 1, None, SMALL),
        ("gpt2 scaled by layer", 2, "tp 2", STACKED),
        pytest.param("qwen3_moe", 2, "tp 2", SMALL, marks=pytest.mark.slow),
        pytest.param("qwen3 with yarn and some windows", 2, "tp 2", STACKED, marks=pytest.mark.slow),
        pytest.param("neox with both spellings", 2, "tp 2", SMALL, marks=pytest.mark.slow),
        pytest.param("mixtral with a window", 2, "dp 2", STACKED, marks=pytest.mark.slow),
    ],
)
def test_each_family_decodes_as_its_plain_model(monkeypatch, tmp_path, name, devices, strategy, shapes):
    model, weights = load(edits.write(tmp_path, *edits.EDITS[name]))
    prompts = [np.random.default_rng(n).integers(0, model.vocab_size, n) for n in (3, 70, 21, 45, 1, 12)]
    sample = sampler(monkeypatch, spec_of(model, devices), weights, shapes, strategy)
    assert_greedy(model, weights, prompts, sample(prompts, max_tokens=12))


def test_experts_decode_on_the_devices_that_share_them_out(monkeypatch):
    shapes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    experts = {"num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.4}
    model = resolve_architecture({"model_type": "mixtral", "vocab_size": 101, **shapes, **experts})
    weights = jax.device_get(jax.jit(lambda: random_weights(model, 0))())
    sample = sampler(monkeypatch, spec_of(model, 4), weights, strategy="dp 2, tp 2, ep 2")
    assert_greedy(model, weights, PROMPTS, sample(PROMPTS))


@pytest.mark.parametrize("shapes", [SMALL, pytest.param(STACKED, marks=pytest.mark.slow)])
def test_bf16_picks_tokens_that_are_nearly_the_likeliest(monkeypatch, shapes):
    model, weights = load(CASE / "model")
    sample = sampler(monkeypatch, spec_of(model, 1, precision="bf16"), weights, shapes)
    assert_greedy(model, weights, PROMPTS, sample(PROMPTS), tolerance=0.15)  # of logits near 4


@pytest.mark.parametrize("name", ["embed_tokens.weight", "layers.self_attn.k_proj.weight"])
def test_logits_that_are_not_finite_are_an_error(alone, name):
    master = alone.master | {name: alone.master[name].at[-1].set(np.nan)}
    with pytest.raises(RunError, match="logits are not finite"):
        alone.decoding.sample(master, PROMPTS, **SETTINGS)


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([[1], []], {}, r"prompts\[1\] is empty"),
        ([[1] * 64], {}, "the prompt has 64 tokens, but the model's context is 64"),
        ([[1, 101]], {}, "the token id 101, but the model's ids are 0 to 100"),
        ([[1.5]], {}, "should be a list of token ids"),
        ([[1]], {"max_tokens": 0}, "max_tokens: should be a whole number from 1 up, but is 0"),
        ([[1]], {"max_tokens": [1, 2]}, "max_tokens: has 2 values, but there are 1 prompts"),
        ([[1]], {"temperature": float("nan")}, "temperature: should be a number from 0 up, but is nan"),
        ([[1]], {"top_k": 0}, "top_k: should be a whole number from 1 up"),
        ([[1]], {"seed": None}, "seed: should be a whole number from 0 up"),
    ],
)
def test_a_bad_request_is_refused(alone, prompts, settings, message):
    with pytest.raises(InputError, match=message):
        alone(prompts, **settings)
