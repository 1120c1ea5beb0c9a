"""The config's optimizer as an Optax transformation."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from hotspa_jax.config import OptimizerConfig
from hotspa_jax.meshes.layouts import WeightSpec


def learning_rate(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """By the count of earlier updates. It reaches `lr` at step `warmup_steps`, and `min_lr` at the last."""

    def schedule(count: ArrayLike) -> ArrayLike:
        step, peak = jnp.asarray(count) + 1, max(config.warmup_steps, 1)
        done = jnp.clip((step - peak) / max(steps - peak, 1), 0, 1)
        curves = {"constant": jnp.ones(()), "linear": 1 - done, "cosine": (1 + jnp.cos(math.pi * done)) / 2}
        left = curves[config.schedule]
        return jnp.where(step < peak, config.lr * step / peak, config.lr * left + config.min_lr * (1 - left))

    return schedule


def build_optimizer(
    config: OptimizerConfig, steps: int, weights: Mapping[str, WeightSpec]
) -> optax.GradientTransformation:
    # Norm scales and biases are the vectors, whether stacked over layers or not.
    decays = {name: sum(axis != "layers" for axis in weight.axes) > 1 for name, weight in weights.items()}
    b1, b2 = config.betas
    return optax.adamw(learning_rate(config, steps), b1, b2, config.eps, weight_decay=config.weight_decay, mask=decays)
