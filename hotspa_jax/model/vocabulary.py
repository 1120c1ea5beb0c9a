"""The two ends of a model, split over the vocabulary: the embedding and the loss.

Their gradients are written out, so that they go straight into the fp32 accumulator and so that the
logits of a whole row never exist at once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.strategy import split_bounds
from hotspa_jax.model.loss import CROSS_ENTROPY, TokenLoss
from hotspa_jax.model.packed import NO_TARGET, PackedRow

LOGITS_PER_CHUNK = 2**28  # 1 GiB of fp32; the loss is computed for one chunk of a row's tokens at a time


class VocabParallel:
    """One shard's range of token ids. A table is [vocab/tp, hidden], with padding after a short range."""

    def __init__(self, size: int, tp: Group, logits: Callable[[Array], Array], loss: TokenLoss = CROSS_ENTROPY) -> None:
        """`logits` gives them from the products with the head."""
        self._logits = logits
        self._loss = loss
        bounds = jnp.asarray(split_bounds(size, tp.size), jnp.int32)
        self.tp = tp
        self.padded = size % tp.size != 0
        self.start = bounds[tp.rank]
        self.stop = bounds[tp.rank + 1]

    def _local(self, ids: Array, table: Array) -> Array:
        """Map token ids to indexes of this shard's table, or to one past its end where another shard has them."""
        return jnp.where((self.start <= ids) & (ids < self.stop), ids - self.start, len(table))

    def embed(self, table: Array, tokens: Array) -> Array:
        """tokens: [tokens] -> [tokens/tp, hidden]"""
        return self.tp.reduce_scatter(table.at[self._local(tokens, table)].get(mode="fill", fill_value=0))

    def embed_backward(self, gradient: Array, tokens: Array, dx: Array) -> Array:
        """Add the table's gradient to `gradient`, given dx: [tokens/tp, hidden]."""
        dx = self.tp.all_gather(dx).astype(gradient.dtype)
        return gradient.at[self._local(tokens, gradient)].add(dx, mode="drop")

    def logprobs(self, table: Array, x: Array, row: PackedRow) -> Array:
        """x: [tokens/tp, hidden] -> [tokens]: each target's log-probability, and 0 where there is none"""

        def one_chunk(chunk: tuple[Array, PackedRow]) -> Array:
            x, row = chunk
            logits = self._tempered_logits(_products(x, table))
            logprob, _ = self._log_softmax(logits, self._is_target(row.targets, table))
            return jnp.where(row.targets != NO_TARGET, logprob, 0)

        return lax.map(one_chunk, self._chunks(table, x, row)).ravel()[: len(row.targets)]

    def loss_and_backward(
        self, table: Array, gradient: Array | None, x: Array, row: PackedRow, scale: Array | None = None
    ) -> tuple[Array, Array, Any]:
        """Return the loss, dx, and `gradient` (if any) plus the table's. `scale` multiplies the gradients only."""

        def one_chunk(gradient: Array | None, chunk: tuple[Array, PackedRow]) -> tuple[Array | None, Any]:
            x, row = chunk
            loss, d_products = self._loss_and_slope(table, x, row)
            d_products = (d_products if scale is None else d_products * scale).astype(x.dtype)
            if gradient is not None:
                gradient += jnp.einsum("tv,th->vh", d_products, x, preferred_element_type=jnp.float32)
            return gradient, (loss, d_products @ table)

        gradient, (losses, dx) = lax.scan(one_chunk, gradient, self._chunks(table, x, row))
        return losses.sum(), self.tp.reduce_scatter(dx.reshape(-1, dx.shape[2])[: len(row.targets)]), gradient

    def _chunks(self, table: Array, x: Array, row: PackedRow) -> tuple[Array, PackedRow]:
        """Gather the tokens and cut them into equal chunks: [chunks, chunk, hidden], and a row of [chunks, chunk]."""
        chunks = -(-len(row.targets) * len(table) // LOGITS_PER_CHUNK)
        spare = -len(row.targets) % chunks
        x = jnp.pad(self.tp.all_gather(x), ((0, spare), (0, 0))).reshape(chunks, -1, x.shape[1])
        padded = jax.tree.map(lambda field: jnp.pad(field, (0, spare)), row)
        padded = padded._replace(targets=jnp.pad(row.targets, (0, spare), constant_values=NO_TARGET))
        return x, jax.tree.map(lambda field: field.reshape(chunks, -1), padded)

    def _loss_and_slope(self, table: Array, x: Array, row: PackedRow) -> tuple[Array, Array]:
        """A chunk's summed loss, the same on every shard, and its gradient by the products: [chunk, vocab/tp]."""
        logits, pullback = jax.vjp(self._tempered_logits, _products(x, table))
        is_target = self._is_target(row.targets, table)
        logprob, log_z = self._log_softmax(logits, is_target)
        counted = row.targets != NO_TARGET
        loss, by_logprob, by_log_z = self._loss.sum_and_slopes(logprob, log_z, row.extras, counted)
        softmax = jnp.exp(logits - log_z[:, None])
        d_logits = softmax * (by_log_z - by_logprob)[:, None] + is_target * by_logprob[:, None]
        return loss, pullback(jnp.where(counted[:, None], d_logits, 0))[0]

    def _tempered_logits(self, products: Array) -> Array:
        logits = self._logits(products) / self._loss.temperature
        if self.padded:
            is_token = jnp.arange(logits.shape[1]) < self.stop - self.start
            logits = jnp.where(is_token, logits, jnp.finfo(logits.dtype).min)
        return logits

    def _is_target(self, targets: Array, table: Array) -> Array:
        """[chunk] -> [chunk, vocab/tp]"""
        return jnp.arange(len(table)) == self._local(targets, table)[:, None]

    def _log_softmax(self, logits: Array, is_target: Array) -> tuple[Array, Array]:
        """Each [chunk, vocab/tp] -> the targets' log-probabilities, and the logarithms of the denominators."""
        top = logits.max(axis=1)
        own = jnp.stack([top, jnp.exp(logits - top[:, None]).sum(axis=1), (logits * is_target).sum(axis=1)])
        tops, sums, picked = self.tp.all_gather(own[None]).swapaxes(0, 1)  # each [tp, chunk]
        top = tops.max(axis=0)
        log_z = top + jnp.log((sums * jnp.exp(tops - top)).sum(axis=0))
        return picked.sum(axis=0) - log_z, log_z


def _products(x: Array, table: Array) -> Array:
    return jnp.einsum("th,vh->tv", x, table, preferred_element_type=jnp.float32)
