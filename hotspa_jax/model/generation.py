"""Continues a sequence a token at a time, with a key-value cache. Any architecture's layers run as they are."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hotspa_jax.errors import RunError
from hotspa_jax.model.decoder import EMBEDDING, Architecture, Weights, assemble, output_of
from hotspa_jax.model.parallel import Parallel, Row
from hotspa_jax.model.rope import rotate

PREFILL_TOKENS = 64  # of a prompt at a time, so that one program serves every length
SMALLEST_CACHE = 256


@dataclasses.dataclass
class Sampler:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int | None = None
    random: np.random.Generator = dataclasses.field(default_factory=np.random.default_rng)

    def __call__(self, logits: np.ndarray) -> int:
        if not np.isfinite(logits).all():
            raise RunError("the model's logits are not finite; its weights are damaged or overflow its precision")
        if self.temperature == 0:
            return int(logits.argmax())
        best = np.argsort(-logits, kind="stable")[: self.top_k]
        noise = self.temperature * self.random.gumbel(size=len(best))  # its argmax follows the softmax
        return int(best[(logits[best] + noise).argmax()])


@dataclasses.dataclass(frozen=True)
class CachedRow(Row):
    """Consecutive tokens of one sequence, at the positions `last`. `attend` puts their keys and values in `cache`."""

    cache: list[Array]  # keys and values, each [kv_heads, capacity, head_dim]

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        new = rotate(k, self.rotation), v
        self.cache[:] = [
            lax.dynamic_update_slice_in_dim(old, x.swapaxes(0, 1), self.last[0], axis=1)
            for old, x in zip(self.cache, new, strict=True)
        ]
        keys, values = self.cache
        grouped = rotate(q, self.rotation).reshape(len(q), len(keys), -1, q.shape[2])
        scores = jnp.einsum("qhgd,hkd->hgqk", grouped, keys, preferred_element_type=jnp.float32) * q.shape[2] ** -0.5
        key = jnp.arange(keys.shape[1])
        weights = jax.nn.softmax(scores, where=(self.first[:, None] <= key) & (key <= self.last[:, None]))
        return jnp.einsum("hgqk,hkd->qhgd", weights.astype(v.dtype), values).reshape(q.shape)


class Generator:
    """Generates tokens after a prompt.

    Each layer is a call of one small program, so it compiles at once and layers can lie on several devices.
    """

    def __init__(
        self, config: Architecture, weights: Iterable[tuple[str, np.ndarray]], devices: Sequence[jax.Device]
    ) -> None:
        """`weights` are in the type to compute in, with any adapters merged."""
        self._config = config.as_merged
        count = config.num_hidden_layers
        self._devices = [devices[n * len(devices) // count] for n in range(count)]
        self._layers: list[Weights] = [{} for _ in range(count)]
        self._ends: Weights = {}
        for name, weight in weights:
            if name.startswith("layers."):
                for layer, device, part in zip(self._layers, self._devices, weight, strict=True):
                    layer[name] = jax.device_put(part, device)
            else:
                self._ends[name] = jax.device_put(weight, devices[0])
        empty = np.zeros((config.kv_heads, 0, config.head_size), self._ends[EMBEDDING].dtype)
        self._caches = [jax.device_put([empty, empty], device) for device in self._devices]
        self._cached: list[int] = []  # the tokens whose keys and values the caches hold

    def __call__(self, prompt: Sequence[int], limit: int, sample: Sampler) -> Iterator[int]:
        """Up to `limit` tokens after `prompt`. What it shares with the last call's tokens is not computed again."""
        self._reserve(len(prompt) + max(limit, PREFILL_TOKENS))
        differing = (n for n, (old, new) in enumerate(zip(self._cached, prompt, strict=False)) if old != new)
        common_prefix = next(differing, len(prompt))
        del self._cached[min(common_prefix, len(prompt) - 1) :]  # the last token must run, for its logits
        while len(prompt) - len(self._cached) > PREFILL_TOKENS:
            self._advance(prompt[len(self._cached) :][:PREFILL_TOKENS])
        tokens = prompt[len(self._cached) :]
        for _ in range(limit):
            tokens = [sample(np.asarray(self._advance(tokens)))]
            yield tokens[0]

    def _advance(self, tokens: Sequence[int]) -> Array:
        """The logits after these tokens. Padding leaves keys in the cache, which are replaced before any is seen."""
        padding = PREFILL_TOKENS - len(tokens) if len(tokens) > 1 else 0
        padded = np.pad(np.array(tokens, np.int32), (0, padding))
        with jax.default_matmul_precision("highest" if self._ends[EMBEDDING].dtype == np.float32 else "default"):
            x = _embed(self._config, self._ends, padded, len(self._cached))
            for n, device in enumerate(self._devices):
                x = jax.device_put(x, device)
                settings = self._config, self._config.of_layer(n)
                x, self._caches[n] = _layer(*settings, self._layers[n], self._caches[n], x, n, len(self._cached))
            self._cached += tokens
            return _logits(self._config, self._ends, jax.device_put(x, self._devices[0]), len(tokens) - 1)

    def _reserve(self, tokens: int) -> None:
        """Grow the caches to hold `tokens`. Sizes are powers of two, so that a long chat seldom compiles."""
        more = max(1 << (tokens - 1).bit_length(), SMALLEST_CACHE) - self._caches[0][0].shape[1]
        if more > 0:
            self._caches = jax.tree.map(lambda cache: jnp.pad(cache, ((0, 0), (0, more), (0, 0))), self._caches)


@functools.partial(jax.jit, static_argnums=0)
def _embed(config: Architecture, ends: Weights, tokens: Array, start: int) -> Array:
    x = ends[EMBEDDING][tokens]
    embedded = assemble(config, ends, "embedded")
    return x if embedded is None else embedded(x, start + jnp.arange(len(tokens), dtype=jnp.int32))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _layer(
    config: Architecture, own: Architecture, weights: Weights, cache: list[Array], x: Array, number: int, start: int
) -> tuple[Array, list[Array]]:
    """As in training, the layer's `own` settings make its row, and the model's make its module."""
    positions = start + jnp.arange(len(x), dtype=jnp.int32)
    capacity = cache[0].shape[1]
    first = own.row(jnp.arange(capacity, dtype=jnp.int32), Parallel()).first[positions]  # as in training
    row = CachedRow(first, positions, own.rotation(positions), Parallel(), list(cache), layer=number)
    x, _ = output_of(assemble(config, weights, "layers")(x, row))
    return x, row.cache


@functools.partial(jax.jit, static_argnums=0)
def _logits(config: Architecture, ends: Weights, x: Array, index: int) -> Array:
    last = assemble(config, ends, "norm")(x[index][None])[0]
    return config.to_logits(jnp.einsum("vh,h->v", ends[config.head], last, preferred_element_type=jnp.float32))
