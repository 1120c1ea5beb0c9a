"""One device's share of decoding: the embedding, a block of layers, and the draw. Traced inside a `shard_map`."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.decoding.cache import Cache, CachedRow, LayerCache, Pieces
from hotspa_jax.decoding.sampling import Sampling, draw
from hotspa_jax.decoding.sizes import Sizes
from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.model.decoder import (
    EMBEDDING,
    Architecture,
    Weights,
    assemble,
    by_layer,
    matrices_of,
    output_of,
    weight_specs,
)
from hotspa_jax.model.parallel import Parallel
from hotspa_jax.model.vocabulary import VocabParallel
from hotspa_jax.reshard.transfers import Hosts
from hotspa_jax.step.fsdp import FullySharded
from hotspa_jax.step.stack import Index, LayerStack, Span

FIELDS = len(Pieces._fields)


class Shard:
    """A `table` is [1, pieces, fields + width]: for each of this replica's pieces, its `Pieces` and its tokens.

    Between layers the tokens are split over the tensor shards, as in training: x is [pieces * width / tp, hidden].
    """

    def __init__(
        self,
        model: Architecture,
        kernel: str,
        placement: Placement,
        gloo_hosts: Hosts | None,
        context: int,
        sizes: Sizes,
    ) -> None:
        group = functools.partial(Group.of, placement=placement, hosts=gloo_hosts)
        self._model = model
        self._context = context
        self._sizes = sizes
        self._parallel = Parallel(kernel, tp=group(placement.tp, role="tp"), ep=group(placement.ep, role="ep"))
        self._replicas = group(placement.replicas)
        self._fsdp = FullySharded(functools.partial(group, role="fsdp"), weight_specs(model), placement)

    def embed(self, ends: Weights, table: Array) -> Array:
        pieces, tokens = _read(table)
        x = self._vocabulary().embed(ends[EMBEDDING], tokens.ravel())
        positions = pieces.positions(tokens.shape[1]).reshape(-1, len(x))
        embedded = assemble(self._model, ends, "embedded")
        return x if embedded is None else embedded(x, positions[self._parallel.tp.rank])

    def layers(
        self, x: Array, cache: Cache, block: Weights, first_layer: Array, table: Array, *, places: int
    ) -> tuple[Array, Cache]:
        """Run a block of layers, and put the tokens' keys and values in its cache, which has `places`."""
        pieces, tokens = _read(table)
        positions = pieces.positions(tokens.shape[1]).ravel()

        def pattern(own: Architecture) -> tuple[Array, Array]:
            """The first key that each query sees, as in training, and its rotary angles."""
            document = own.row(lax.iota(jnp.int32, self._context), Parallel())
            return document.first[positions], own.rotation(positions)

        keys_per_turn = self._sizes.keys_per_turn
        pattern_of = by_layer(self._model, pattern)

        def layer(n: Index, weights: Weights, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
            x, cache = carry
            number = first_layer + n
            first, rotation = pattern_of(number)
            own = LayerCache(cache, n, places)
            row = CachedRow(first, positions, rotation, self._parallel, pieces, own, keys_per_turn, layer=number)
            module = assemble(self._model, weights, "layers")
            for matrix in matrices_of(module).values():
                matrix.weight_first = self._sizes.weight_first and tokens.shape[1] == 1
            x, _ = output_of(module(x, row))
            return x, own.cache

        span = Span(start=0, layers=len(next(iter(block.values()))))
        return LayerStack(block, self._fsdp, overlap=False).forward(span, layer, (x, cache))

    def draw(self, ends: Weights, x: Array, keys: Array, sampling: Sampling) -> Array:
        """keys: [1, pieces, 2] -> every replica's next tokens: [replicas, pieces]"""
        x = self._parallel.tp.all_gather(assemble(self._model, ends, "norm")(x))
        products = jnp.einsum("vh,sh->vs", ends[self._model.head], x, preferred_element_type=jnp.float32)
        tokens = draw(self._model.to_logits(products), keys[0], sampling, self._vocabulary())
        return self._replicas.all_gather(tokens[None])

    def _vocabulary(self) -> VocabParallel:
        return VocabParallel(self._model.vocab_size, self._parallel.tp, self._model.to_logits)


def _read(table: Array) -> tuple[Pieces, Array]:
    """The pieces, and their tokens: [pieces, width]."""
    return Pieces(*table[0, :, :FIELDS].T), table[0, :, FIELDS:]
