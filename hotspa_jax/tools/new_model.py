"""The model that a new run of a config would train, for the commands that read no weights."""

from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import extended_size
from hotspa_jax.model.decoder import Architecture
from hotspa_jax.model.settings import resolve_architecture


def model_of(config: Config) -> Architecture:
    return resolve_architecture(config.model, extended_size(config)).under_compression(config.compress)
