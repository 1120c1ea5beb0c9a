"""The config's `watch` section."""

from hotspa_jax.schema import Section


class WatchConfig(Section):
    pass
