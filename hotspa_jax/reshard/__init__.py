"""Moves arrays between layouts with the fewest bytes that any plan could. Knows nothing of models."""

from hotspa_jax.reshard.plans import Plan
from hotspa_jax.reshard.trees import plan, reshard

__all__ = ["Plan", "plan", "reshard"]
