"""Hot-switch training of language models in JAX."""
