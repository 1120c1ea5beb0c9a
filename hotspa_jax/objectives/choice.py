"""Builds the objective that a config names."""

from hotspa_jax.config import Config
from hotspa_jax.config.objective import DpoConfig, GrpoConfig, NextTokenConfig
from hotspa_jax.errors import InputError
from hotspa_jax.model.loss import LossFunction
from hotspa_jax.objectives.dpo import Dpo
from hotspa_jax.objectives.grpo import Grpo
from hotspa_jax.objectives.next_token import NextToken
from hotspa_jax.objectives.objective import Objective
from hotspa_jax.objectives.own_loss import OwnLoss
from hotspa_jax.objectives.reference_sums import ReferenceSums
from hotspa_jax.objectives.rollouts import Rollouts


def objective_for(config: Config, loss: LossFunction | None = None) -> Objective:
    """Every process calls this."""
    settings = config.objective
    if loss is not None:
        if settings != NextTokenConfig():
            key = "z_loss" if settings.name == "next_token" else f"name: {settings.name}"
            raise InputError(f"objective.{key} cannot go with a loss of your own, which replaces the objective")
        return OwnLoss(loss)
    if isinstance(settings, DpoConfig):
        return Dpo(settings, ReferenceSums(config.output_dir))
    if isinstance(settings, GrpoConfig):
        return Grpo(settings, Rollouts(config, settings))
    return NextToken(settings.z_loss)
