"""The key-value cache, and attention over it.

A replica's cache is one line of places, each for a token's keys and values. A sequence has two ranges of it: its
prompt's, which its group shares, and its own.

    places     [ prompt A | A's 1st sample . . | A's 2nd sample . | prompt B | B's 1st sample . . . | free ]

A call runs *pieces* of equal width, each some consecutive tokens of one sequence. Decoding has one token a piece. The
prefill has more, and a long prompt is several pieces, which see each other since all write before any reads.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.model.parallel import Row
from hotspa_jax.model.rope import rotate

HIDDEN = -1e30  # the score of a key that a query does not see


class Pieces(NamedTuple):
    """Each field is int32 [pieces], or a number for one piece. A piece of zeros is padding."""

    start: Any  # the position of its first token in its sequence
    length: Any  # its tokens, before any padding
    shared: Any  # how many of the sequence's tokens lie in the prompt's range
    prompt_place: Any  # where that range starts
    own_place: Any  # and where the other does

    def positions(self, width: int) -> Array:
        """[pieces, width]. Padding repeats the last token's, so that it lies inside the model's context."""
        return self.start[:, None] + jnp.minimum(jnp.arange(width), jnp.maximum(self.length - 1, 0)[:, None])

    def places(self, positions: Array) -> Array:
        """positions: [pieces, n] -> the places of those tokens"""
        past_prompt = positions - self.shared[:, None]
        return jnp.where(past_prompt < 0, self.prompt_place[:, None] + positions, self.own_place[:, None] + past_prompt)


class Cache(NamedTuple):
    """Each [layers * kv_heads/tp * places, head_dim]. XLA gathers and scatters a matrix's rows without copying it."""

    keys: Any
    values: Any


@dataclasses.dataclass
class LayerCache:
    """One layer's part of a cache, while a program is traced."""

    cache: Cache
    layer: Array | int  # among those of the cache
    places: int

    def write(self, places: Array, is_token: Array, k: Array, v: Array) -> None:
        """places, is_token: [tokens]. k, v: [tokens, kv_heads, head_dim]"""
        rows = jnp.where(is_token, self._rows(places, k.shape[1]), len(self.cache.keys)).T
        keys, values = self.cache
        self.cache = Cache(keys.at[rows].set(k, mode="drop"), values.at[rows].set(v, mode="drop"))

    def read(self, places: Array, kv_heads: int) -> tuple[Array, Array]:
        """places: [pieces, n] -> keys and values, each [kv_heads, pieces, n, head_dim]"""
        rows = self._rows(places, kv_heads)
        keys, values = (x.at[rows].get(mode="promise_in_bounds") for x in self.cache)
        return keys, values

    def _rows(self, places: Array, kv_heads: int) -> Array:
        return jnp.add.outer((self.layer * kv_heads + jnp.arange(kv_heads)) * self.places, places)


@dataclasses.dataclass(frozen=True)
class CachedRow(Row):
    """Pieces laid end to end, for a layer to run on as it does in training. `first` and `last` are positions."""

    pieces: Pieces
    cache: LayerCache
    keys_per_turn: int

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        count = len(self.pieces.start)
        positions = self.last.reshape(count, -1)
        is_token = jnp.arange(positions.shape[1]) < self.pieces.length[:, None]
        self.cache.write(self.pieces.places(positions).ravel(), is_token.ravel(), rotate(k, self.rotation), v)

        _, kv_heads, head_dim = k.shape
        sharing = q.shape[1] // kv_heads
        grouped = rotate(q, self.rotation).reshape(count, -1, kv_heads, sharing, head_dim).transpose(2, 0, 1, 3, 4)
        first, last = (jnp.repeat(x.reshape(count, -1), sharing, axis=1) for x in (self.first, self.last))
        out = self._over_cache(grouped.reshape(kv_heads, count, -1, head_dim), first, last)
        return out.reshape(grouped.shape).transpose(1, 2, 0, 3, 4).reshape(q.shape).astype(q.dtype)

    def _over_cache(self, q: Array, first: Array, last: Array) -> Array:
        """The online softmax of flash attention. Its turns are as many as the longest sequence needs, at run time.

        q and the result: [kv_heads, pieces, queries, head_dim]. first, last: [pieces, queries]
        """
        earliest = first.min(axis=1, keepdims=True)
        latest = last.max(axis=1, keepdims=True)

        def turn(number: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, out = sums
            positions = earliest + number * self.keys_per_turn + jnp.arange(self.keys_per_turn)
            k, v = self.cache.read(self.pieces.places(jnp.minimum(positions, latest)), len(q))
            is_seen = (first[..., None] <= positions[:, None]) & (positions[:, None] <= last[..., None])
            scores = jnp.einsum("hpqd,hpkd->hpqk", q, k, preferred_element_type=jnp.float32) * q.shape[3] ** -0.5
            scores = jnp.where(is_seen, scores, HIDDEN)
            new_top = jnp.maximum(top, scores.max(axis=3, keepdims=True))
            weights = jnp.exp(scores - new_top)
            decay = jnp.exp(top - new_top)  # 0 at the first key that is seen, which drops whatever came before
            term = jnp.einsum("hpqk,hpkd->hpqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
            return new_top, total * decay + weights.sum(axis=3, keepdims=True), out * decay + term

        zeros = jnp.zeros((*q.shape[:3], 1), jnp.float32)
        turns = (latest - earliest).max() // self.keys_per_turn + 1
        _, total, out = lax.fori_loop(0, turns, turn, (zeros + HIDDEN, zeros, jnp.zeros(q.shape, jnp.float32)))
        return out / total
