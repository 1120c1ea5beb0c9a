"""Muon, the wsd schedule and scaled learning rates, against Optax's own on one device."""

import jax
import numpy as np
import optax
import pytest

from hotspa_jax import InputError, Trainer
from hotspa_jax.config import OptimizerConfig
from hotspa_jax.costs.memory import MemoryModel
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.step.optimizer import learning_rate
from tests import tiny
from tests.step.test_home import update_with, whole

# Three devices divide none of these sizes.
MODEL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = MODEL | {"model_type": "mixtral", "num_local_experts": 2, "num_key_value_heads": 2}
SCALES = {"embed_tokens": 0.1, "self_attn": 0.5, "o_proj": 2.0}
MUON = {"name": "muon", "lr": 0.02, "momentum": 0.9, "clip_norm": None, "schedule": "constant", "lr_scales": SCALES}


def by_optax(weights, gradients):
    """Optax sees each layer's and each expert's matrix as a weight of its own."""

    def unstacked(stacks):
        lead = {name: x.shape[: max(x.ndim - 2, 1)] if name.startswith("layers.") else () for name, x in stacks.items()}
        return {(name, index): x[index] for name, x in stacks.items() for index in np.ndindex(lead[name])}

    weights = unstacked(weights)
    decays = {key: x.ndim == 2 for key, x in weights.items()}
    kinds = {key: "muon" if key[1] and x.ndim == 2 else "adamw" for key, x in weights.items()}
    muon = optax.contrib.muon(0.02, beta=0.9, weight_decay=0.1, consistent_rms=0.2)
    adamw = optax.adamw(0.02, 0.9, 0.95, weight_decay=0.1, mask=lambda tree: {key: decays[key] for key in tree})
    optimizer = optax.partition({"muon": muon, "adamw": adamw}, kinds)
    state = optimizer.init(weights)
    update = jax.jit(optimizer.update)
    for gradient in gradients:
        changes, state = update(unstacked(gradient), state, weights)
        for key, change in changes.items():
            scale = 2.0 if "o_proj" in key[0] else 0.5 if "attn." in key[0] else 0.1 if "embed" in key[0] else 1
            weights[key] = weights[key] + scale * np.asarray(change)
    return weights


@pytest.mark.parametrize(
    ("model", "devices", "bucket"),
    [
        (MODEL, 7, {"stages": [{"devices": 3, "layers": 1}, {"devices": 4, "layers": 1, "tp": 2}]}),
        pytest.param(EXPERTS, 6, {"ep": 2}, marks=pytest.mark.slow),
        pytest.param(MODEL, 1, {}, marks=pytest.mark.exhaustive),
    ],
    ids=["padded stages", "experts", "one device"],
)
def test_muon_with_scaled_rates_is_optaxs_on_whole_matrices(model, devices, bucket, tmp_path):
    settings = {"model": model, "optimizer": MUON, "cpu_devices": devices, "buckets": [{"max_len": 16, **bucket}]}
    trainer = Trainer(tiny.config(tmp_path, settings))
    first = whole(trainer).weights
    rng = np.random.default_rng(0)
    gradients = [{name: rng.normal(size=x.shape).astype("f4") for name, x in first.items()} for _ in range(3)]
    trainer._update.compile()
    for gradient in gradients:
        update_with(trainer, {name: 8 * x for name, x in gradient.items()})  # over 4 targets, at a loss scale of 2
    state = whole(trainer)
    for (name, index), expected in by_optax(first, gradients).items():
        np.testing.assert_allclose(state.weights[name][index], expected, atol=2e-6, err_msg=name)

    memory = MemoryModel(shape_of(trainer._architecture), 4, "muon", trainer.config.data, devices)
    held = sum(x.nbytes for x in jax.tree.leaves(state))
    assert memory.resident(2, True, True) == pytest.approx(held, rel=0.03)  # it leaves out the norms

    trainer.save()
    trainer.close()
    resumed = Trainer(tiny.config(tmp_path, settings | {"cpu_devices": 2, "buckets": [{"max_len": 16}]}))
    jax.tree.map(np.testing.assert_array_equal, whole(resumed), state)


@pytest.mark.parametrize(("decay_steps", "falling"), [(5, 5), (None, 2), (99, 16)])
def test_wsd_warms_up_holds_and_falls_in_a_line(decay_steps, falling):
    config = OptimizerConfig(schedule="wsd", lr=2.0, min_lr=0.5, warmup_steps=4, decay_steps=decay_steps)
    parts = optax.linear_schedule(0, 2, 4), optax.constant_schedule(2.0), optax.linear_schedule(2, 0.5, falling)
    expected = optax.join_schedules(parts, [4, 20 - falling])(np.arange(1, 21))
    np.testing.assert_allclose(learning_rate(config, 20)(np.arange(20)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"embedding": 0.1}, "optimizer.lr_scales: 'embedding' matches no weight"),
        ({"mlp": -1}, "optimizer.lr_scales.mlp: should be greater"),
        ({"mlp": True}, "optimizer.lr_scales: should give each pattern a number"),
        (["mlp"], "optimizer.lr_scales: should give each pattern a number"),
    ],
)
def test_bad_scales_are_refused_before_anything_is_written(scales, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Trainer(tiny.config(tmp_path / "run", {"optimizer.lr_scales": scales}))
    assert not (tmp_path / "run").exists()
