"""Models in Flax NNX. They name their axes and hold no strategy. These names are all that a new model needs."""

from hotspa_jax.model.decoder import Architecture
from hotspa_jax.model.parallel import Linear, Row, contract, expand, keep
from hotspa_jax.model.settings import register

__all__ = ["Architecture", "Linear", "Row", "contract", "expand", "keep", "register"]
