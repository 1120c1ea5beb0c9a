"""Draws tokens from logits that are split over the vocabulary.

The largest of `logits / temperature + Gumbel noise` follows the softmax. The noise is a hash of the token's id and of
the draw's key, so it is the same on whichever device, and beside whichever other sequences, the draw is made.
"""

import hashlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hotspa_jax.model.vocabulary import VocabParallel

NOT_FINITE = -1  # in place of a token, where a logit is NaN or infinite


class Sampling(NamedTuple):
    """Run-time values, so that others compile nothing."""

    temperature: Any  # 0 takes the likeliest token
    top_k: Any  # 0 for all


def sample_key(seed: int, step: int, prompt: np.ndarray, number: int) -> bytes:
    """All that a sample's noise depends on. `number` is its number in its group."""
    return hashlib.blake2b(f"{seed} {step} {number} ".encode() + prompt.astype("<i4").tobytes()).digest()


def draw_key(key: bytes, drawn: int) -> np.ndarray:
    """int32 [2], for a sample's token after `drawn` others."""
    return np.frombuffer(hashlib.blake2b(drawn.to_bytes(8, "little"), key=key, digest_size=8).digest(), "<i4")


def draw(logits: Array, keys: Array, sampling: Sampling, vocabulary: VocabParallel) -> Array:
    """logits: fp32 [vocab/tp, sequences]; keys: [sequences, 2] -> [sequences], the same on every tensor shard"""
    ids = vocabulary.start + jnp.arange(len(logits))[:, None]
    is_token = ids < vocabulary.stop
    is_faulty = (is_token & ~jnp.isfinite(logits)).any(axis=0)
    logits = jnp.where(is_token, logits, -jnp.inf)

    # Of the two ways to write the sum, this takes the one that cannot overflow.
    noise = _gumbel(ids, keys) * jnp.minimum(sampling.temperature, 1)
    scores = logits / jnp.maximum(sampling.temperature, 1) + noise
    scores = jnp.where(_ordered(logits) >= _kth_largest(logits, sampling.top_k, vocabulary), scores, -jnp.inf)
    scores = lax.optimization_barrier(scores)  # inside the argmax, a CPU would make the noise one number at a time

    own = jnp.where(is_faulty, NOT_FINITE, vocabulary.start + scores.argmax(axis=0))
    tokens, tops = (vocabulary.tp.all_gather(x[None]) for x in (own, scores.max(axis=0)))  # each [tp, sequences]
    best = jnp.take_along_axis(tokens, tops.argmax(axis=0, keepdims=True), axis=0)[0]
    return jnp.where((tokens == NOT_FINITE).any(axis=0), NOT_FINITE, best)


def _gumbel(ids: Array, keys: Array) -> Array:
    """ids: [vocab/tp, 1] -> [vocab/tp, sequences]. `jax.random` cannot make a shard of an array by itself."""
    first, second = lax.bitcast_convert_type(keys, jnp.uint32).T
    bits = _mix(_mix(ids.astype(jnp.uint32) ^ first) + second)
    # Small values make the large noise that lets a rare token win, and fp32 is at its finest near 0.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer: a permutation of uint32, in which each bit in flips half of the bits out."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _ordered(x: Array) -> Array:
    """fp32 -> uint32 in the same order"""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return jnp.where(bits >> 31, ~bits, bits | np.uint32(2**31))


def _kth_largest(logits: Array, k: Array, vocabulary: VocabParallel) -> Array:
    """[sequences], as `_ordered` has it, or 0 if k is 0. It is found a bit at a time, so k need not be a constant."""

    def one_bit(done: Array, found: Array) -> Array:
        higher = found | (np.uint32(2**31) >> done.astype(jnp.uint32))
        counts = vocabulary.tp.all_gather((_ordered(logits) >= higher).sum(axis=0)[None])
        return jnp.where(counts.sum(axis=0) >= k, higher, found)

    return lax.fori_loop(0, jnp.where(k > 0, 32, 0), one_bit, jnp.zeros(logits.shape[1], jnp.uint32))
