"""The model that a new run of a config would train, for the commands that read no weights."""

from hotspa_jax.checkpoint.origin import resolve_model, starts_from_a_run
from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import extended_size
from hotspa_jax.model.decoder import Architecture
from hotspa_jax.model.settings import resolve_architecture


def model_of(config: Config) -> Architecture:
    if starts_from_a_run(config):
        return resolve_model(config)[1].under_compression(config.compress)
    return resolve_architecture(config.model, extended_size(config)).under_compression(config.compress)


def with_its_tokenizer(config: Config) -> Config:
    """A run that starts from another has that one's tokenizer by default."""
    return resolve_model(config)[0] if starts_from_a_run(config) else config
