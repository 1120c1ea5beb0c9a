"""The config's optimizer as an Optax transformation, and the update that applies it or the caller's own."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from hotspa_jax.config import OptimizerConfig
from hotspa_jax.meshes.home import HomeArray
from hotspa_jax.meshes.layouts import WeightSpec
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.model.decoder import weights_matching
from hotspa_jax.step.adam8 import scale_by_adam8
from hotspa_jax.step.muon import is_layers_matrix, scale_by_muon
from hotspa_jax.step.spec import StepSpec
from hotspa_jax.step.staged_update import StagedUpdate
from hotspa_jax.step.update import EvenUpdate, Rule, Update


def learning_rate(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Make the schedule, a function of the count of earlier updates.

    It reaches `lr` at step `warmup_steps`, and `min_lr` at the last. Under wsd it stays at `lr` until the last
    `decay_steps`, and then falls in a line.
    """

    def schedule(count: ArrayLike) -> ArrayLike:
        step = jnp.asarray(count) + 1
        peak = max(config.warmup_steps, 1)
        fall = peak
        if config.schedule == "wsd":
            fall = max(steps - (config.decay_steps or math.ceil(steps / 10)), peak)
        done = jnp.clip((step - fall) / max(steps - fall, 1), 0, 1)
        curves = {"constant": jnp.ones(()), "cosine": (1 + jnp.cos(math.pi * done)) / 2}
        left = curves.get(config.schedule, 1 - done)
        return jnp.where(step < peak, config.lr * step / peak, config.lr * left + config.min_lr * (1 - left))

    return schedule


def build_update(
    config: OptimizerConfig, steps: int, spec: StepSpec, own: optax.GradientTransformation | None = None
) -> Update:
    """The caller's `own` optimizer may join any elements, so it needs a home on all devices."""
    trained = spec.route.trained
    home = spec.home_tensors
    stages = []
    for arrays in zip(*(home[name].arrays for name in trained), strict=True):
        stages.append({name: array for name, array in zip(trained, arrays, strict=True) if array})
    if own is not None:
        [weights] = stages
        clip_norm = config.clip_norm if "clip_norm" in config.model_fields_set else None
        return EvenUpdate(Rule(own, clip_norm, weights), home)
    scales = {
        name: scale
        for pattern, scale in config.lr_scales.items()
        for name in weights_matching(spec.model, pattern, "optimizer.lr_scales")
    }
    rules = [_rule(config, learning_rate(config, steps), scales, weights, trained) for weights in stages]
    if isinstance(spec.route.home, Placement):
        return EvenUpdate(rules[0], home)
    return StagedUpdate(rules, home, spec.hardware)


def _rule(
    config: OptimizerConfig,
    rate: optax.Schedule,
    scales: Mapping[str, float],
    weights: Mapping[str, HomeArray],
    specs: Mapping[str, WeightSpec],
) -> Rule:
    # Norm scales and biases are the vectors, whether stacked over layers or not.
    decays = {name: sum(axis != "layers" for axis in specs[name].axes) > 1 for name in weights}
    adam = (*config.betas, config.eps)
    direction = scale_by_adam8(*adam, weights) if config.name == "adamw8bit" else optax.scale_by_adam(*adam)
    if config.name == "muon":
        matrices = {name: weight for name, weight in weights.items() if is_layers_matrix(specs[name])}
        direction = scale_by_muon(config.momentum, matrices, others=direction)

    def scale(changes: Any, _: Any) -> Any:
        return {name: scales[name] * x if name in scales else x for name, x in changes.items()}

    # A checkpoint names the state by its place in this chain, and the middle link has none.
    optimizer = optax.chain(
        direction,
        optax.chain(optax.add_decayed_weights(config.weight_decay, decays), optax.stateless(scale)),
        optax.scale_by_learning_rate(rate),
    )
    return Rule(optimizer, config.clip_norm, weights, takes_padding=True, rate=lambda state: rate(state[-1].count))
