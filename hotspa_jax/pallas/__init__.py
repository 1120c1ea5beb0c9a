"""Causal attention over packed rows, which skips the blocks between documents."""

from hotspa_jax.pallas.packed import attention

__all__ = ["attention"]
