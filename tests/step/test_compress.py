"""Training under `compress`: the cast gives one device's values in every home, and the step trains through it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hotspa_jax import InputError
from hotspa_jax.config import Config
from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.meshes.groups import Group
from hotspa_jax.model.compression import round_tokens
from hotspa_jax.model.decoder import assemble
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.step.cast import Cast
from hotspa_jax.step.rehome import whole_copy
from tests.compressing import compressed, is_matrix
from tests.step.test_exact import DOCUMENTS, as_on_a_gpu, each_document_alone, trainer_for, weights_of

# Tensor shards and home tiles cut the groups of 8 and the fours, and some tiles are padded.
MODEL = {
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "initializer_range": 0.3,
}
EXPERTS = MODEL | {"model_type": "mixtral", "num_local_experts": 4}
STAGES = [{"devices": 1, "layers": 1}, {"devices": 4, "layers": 2, "tp": 4}]
SETTINGS = [{"bits": 4, "group": 8, "sparsity": "2:4"}, {"bits": 8, "sparsity": 0.37}]


def masters_of(trainer):
    return jax.device_get(whole_copy(trainer._step.spec, trainer._state.weights))


@pytest.mark.parametrize(
    ("model", "devices", "strategy"),
    [(MODEL, 6, {"tp": 6}), (MODEL, 7, {}), (MODEL, 5, {"stages": STAGES}), (EXPERTS, 8, {"tp": 4, "ep": 2})],
)
def test_the_cast_gives_the_whole_matrices_values_in_any_home(model, devices, strategy, tmp_path):
    trainer = trainer_for(tmp_path, devices, [{"max_len": 64, **strategy}], model=model, compress=SETTINGS[0])
    spec = trainer._step.spec
    # Few distinct values, as a checkpoint in 16 bits has: ties in every ranking, and in rounding.
    values = {name: np.round(x * 16) / 16 for name, x in masters_of(trainer).items()}
    master = {name: spec.home_tensors[name].fill(x.__getitem__) for name, x in values.items()}
    for settings in SETTINGS:
        spec.model = spec.model.under_compression(CompressConfig(**settings))
        cast = whole_copy(spec, Cast(spec)(master, 100, 100))
        for name, x in values.items():
            np.testing.assert_array_equal(cast[name], compressed(x, **settings) if is_matrix(name) else x, name)
    assert sum(map(is_matrix, values)) == 7


def assert_trains_straight_through(trainer, settings, rel=1e-5):
    old = masters_of(trainer)
    seen = {name: compressed(x, **settings) if is_matrix(name) else x for name, x in old.items()}
    model = assemble(trainer._architecture, seen)
    jax.tree.map(np.testing.assert_array_equal, weights_of(trainer.model), weights_of(model))
    loss, gradient = each_document_alone(model, DOCUMENTS)
    assert trainer.step()["loss"] == pytest.approx(loss, rel=rel)
    new = masters_of(trainer)
    changes = weights_of(assemble(trainer._architecture, {name: old[name] - new[name] for name in old}))
    for name, expected in gradient.items():
        assert np.linalg.norm(changes[name] - expected) < 100 * rel * np.linalg.norm(expected), name


def test_a_step_takes_the_compressed_models_gradient_to_the_master_weights(tmp_path):
    buckets = [{"max_len": 64, "tp": 2, "overlap_home": True}]
    settings = {"bits": 4, "group": 8}
    compress = settings | {"sparsity": 0.8, "ramp_steps": 2}
    trainer = trainer_for(tmp_path, 4, buckets, model=MODEL, compress=compress, optimizer=optax.sgd(1.0))
    assert trainer._step.spec.edges
    for share in 0, 0.7, 0.8:
        assert_trains_straight_through(trainer, settings | {"sparsity": share})
    loss, _ = each_document_alone(trainer.model, DOCUMENTS)
    assert trainer.evaluate(DOCUMENTS)["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_rounded_activations_have_one_scale_for_a_token_under_any_split(tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    buckets = [{"max_len": 32, "stages": STAGES, "schedule": "zero_bubble"}, {"max_len": 64, "fsdp": 5}]
    compress = SETTINGS[0] | {"activation_bits": 4}
    trainer = trainer_for(tmp_path, 5, buckets, model=MODEL, compress=compress)
    unrounded = assemble(resolve_architecture(MODEL), whole_copy(trainer._step.spec, trainer._cast()))
    apart = each_document_alone(unrounded, DOCUMENTS)[0] / each_document_alone(trainer.model, DOCUMENTS)[0]
    assert abs(apart - 1) > 1e-3
    assert_trains_straight_through(trainer, SETTINGS[0], rel=1e-4)


def test_each_token_is_rounded_by_its_own_scale_and_its_gradient_passes():
    x = jnp.array([[7, 2.4, -3.6, 0], [-0.07, 0.024, 0.036, 0.07], [0, 0, 0, 0]])
    y, pullback = jax.vjp(lambda x: round_tokens(x, 4, Group()), x)
    np.testing.assert_allclose(y, [[7, 2, -4, 0], [-0.07, 0.02, 0.04, 0.07], [0, 0, 0, 0]], rtol=1e-6)
    np.testing.assert_array_equal(pullback(x + 1)[0], x + 1)


def test_the_share_rises_fast_and_then_slowly_over_half_of_the_run():
    shares = [CompressConfig(sparsity=0.8).share_after(done, 8) for done in range(9)]
    assert shares == pytest.approx([0, 0.4625, 0.7, 0.7875, 0.8, 0.8, 0.8, 0.8, 0.8])
    assert CompressConfig(sparsity=0.8, ramp_steps=0).share_after(0, 8) == 0.8


def model_under(compress, /, **model):
    config = {"output_dir": "run", "steps": 1, "model": MODEL | model, "data": {"batch_documents": 1}}
    parsed = Config.parse(config | {"buckets": "auto", "compress": compress}, "test")
    return resolve_architecture(parsed.model).under_compression(parsed.compress)


@pytest.mark.parametrize(("hidden", "bits", "group"), [(768, 4, 128), (576, 4, 64), (24, 4, "row"), (768, 8, "row")])
def test_the_default_group_divides_every_matrix(hidden, bits, group):
    model = model_under({"bits": bits}, hidden_size=hidden, intermediate_size=1536, head_dim=64)
    assert model.compress.group == group


@pytest.mark.parametrize(
    ("compress", "model", "message"),
    [
        (
            {"bits": 4, "group": 16},
            {},
            "group: 16 does not divide the 40 inputs of layers.mlp.down_proj.weight; use row",
        ),
        (
            {"sparsity": "2:4"},
            {"intermediate_size": 38},
            "multiple of 4 inputs, but layers.mlp.down_proj.weight has 38",
        ),
        ({"bits": 4}, {"lora": {}}, "compress: cannot go with model.lora"),
        ({"bits": 4}, {"compress": {"bits": 4}}, "model.compress: is a section of its own"),
        ({"sparsity": 50}, {}, "compress.sparsity: .* between 0 and 1, such as 0.5, got 50"),
        ({"sparsity": "1:4"}, {}, 'compress.sparsity: should be "2:4"'),
        ({"bits": 4, "group": 0}, {}, "compress.group: should be a count"),
        ({"bits": 16}, {}, "compress.bits: .* 8, got 16"),
        ({"sparsity": 0.5, "group": 8}, {}, "compress.group: is for rounding"),
        ({"sparsity": "2:4", "ramp_steps": 5}, {}, "compress.ramp_steps: is for a share"),
        ({}, {}, "compress: give bits, sparsity or activation_bits"),
    ],
)
def test_bad_settings_are_named(compress, model, message):
    with pytest.raises(InputError, match=message):
        model_under(compress, **model)
