"""Decoding's programs: the embedding, a block of layers, and the draw. All replicas run them in lockstep."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hotspa_jax.decoding.cache import Cache, CachedRow, LayerCache, Pieces
from hotspa_jax.decoding.layout import own_kv_heads
from hotspa_jax.decoding.sampling import Sampling, draw
from hotspa_jax.decoding.scheduler import Piece
from hotspa_jax.decoding.sizes import Sizes
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.placement import Placement, axis_names, factor_mesh
from hotspa_jax.meshes.route import FP32
from hotspa_jax.model.decoder import EMBEDDING, Architecture, Weights, assemble, by_layer, output_of, weight_specs
from hotspa_jax.model.parallel import Parallel
from hotspa_jax.model.vocabulary import VocabParallel
from hotspa_jax.reshard.buffers import abstract_buffers
from hotspa_jax.step.fsdp import FullySharded
from hotspa_jax.step.spec import StepSpec
from hotspa_jax.step.stack import Index, LayerStack, Span

FIELDS = len(Pieces._fields)


class Shape(NamedTuple):
    """Of a call, on each replica."""

    pieces: int
    width: int


class Working(NamedTuple):
    """The weights in the layout for decoding."""

    ends: Weights  # those outside the layers
    blocks: list[Weights]  # each a stack of consecutive layers
    first_layers: list[Array]  # each block's


class DecodingPrograms:
    """Weights, caches and activations are buffers: each device's own array, stacked along axis 0."""

    def __init__(self, spec: StepSpec, placement: Placement, sizes: Sizes, context: int) -> None:
        self._model = model = spec.model
        self._sizes = sizes
        self._context = context
        self._dtype = FP32 if sizes.unstacked else spec.route.dtype
        self._block_layers = 1 if sizes.unstacked else model.num_hidden_layers
        self._mesh = factor_mesh(spec.hardware.devices, placement.factors)
        self._per_device = P(self._mesh.axis_names)
        self._by_replica = P(axis_names(placement.replicas) or None)

        gloo_hosts = spec.hardware.hosts if spec.hardware.platform == "cpu" else None
        group = functools.partial(Group.of, placement=placement, hosts=gloo_hosts)
        kernel = next(iter(spec.programs.values())).kernel  # for the experts
        self._parallel = Parallel(kernel, tp=group(placement.tp, role="tp"), ep=group(placement.ep, role="ep"))
        self._replicas = group(placement.replicas)
        self._fsdp = FullySharded(functools.partial(group, role="fsdp"), weight_specs(model), placement)

        # Tokens are split over the tensor shards between layers, as in training.
        tp = self._parallel.tp.size
        self.prefill = Shape(sizes.pieces + -sizes.pieces % tp, sizes.piece_tokens)
        self.batches = sorted({batch + -batch % tp for batch in sizes.batches})
        self.places = 0  # of the cache that the layers are compiled for
        self._compiled: dict[tuple[str, Shape | None], jax.stages.Compiled] = {}
        self._unstack = jax.jit(self._on_each_device(self._unstacked, self._per_device))

    def working(self, buffers: Weights) -> Working:
        """Take over the weights that the switch has brought."""
        ends = {name: buffers.pop(name) for name in list(buffers) if not name.startswith("layers.")}
        first_layers = range(0, self._model.num_hidden_layers, self._block_layers)
        blocks = [buffers]
        if self._sizes.unstacked:
            ends, blocks = self._unstack((ends, buffers))
        return Working(ends, blocks, [self.upload(np.int32(layer), P()) for layer in first_layers])

    def compile(self, weights: Working, places: int) -> None:
        """Compile every shape of call, for a cache of `places`. Another size compiles only the layers again."""
        if places == self.places:
            return
        per_device = self._per_device
        ends, block = jax.tree.map(lambda x: self._like(x, per_device), (weights.ends, weights.blocks[0]))
        rows = self._block_layers * own_kv_heads(self._model, self._parallel.tp.size) * places
        half = abstract_buffers((rows, self._model.head_size), self._dtype, self._mesh)
        layer = self._like(np.int32(0), P())
        sampling = Sampling(self._like(np.float32(0), P()), self._like(np.int32(0), P()))

        zeros = functools.partial(jnp.zeros, half.shape, half.dtype)
        traces: dict[tuple[str, Shape | None], jax.stages.Traced] = {}
        traces["cache", None] = jax.jit(lambda: Cache(zeros(), zeros()), out_shardings=half.sharding).trace()
        for shape in [self.prefill, *(Shape(batch, 1) for batch in self.batches)]:
            pieces = self._like(self._table([], shape), self._by_replica)
            tokens = shape.pieces * shape.width // self._parallel.tp.size
            x = abstract_buffers((tokens, self._model.hidden_size), self._dtype, self._mesh)
            run = functools.partial(self._layers, places)
            traces["layers", shape] = self._trace(run, (x, Cache(half, half), block, layer, pieces), per_device, (0, 1))
            if not self.places:
                traces["embed", shape] = self._trace(self._embed, (ends, pieces), per_device)
            if not self.places and shape != self.prefill:
                keys = self._like(np.zeros((self._replicas.size, shape.pieces, 2), np.int32), self._by_replica)
                traces["draw", shape] = self._trace(self._draw, (ends, x, keys, sampling), P())
        with watchdog.paused("compiling"), ThreadPoolExecutor(os.cpu_count()) as pool:
            lowered = [trace.lower() for trace in traces.values()]
            self._compiled.update(zip(traces, pool.map(jax.stages.Lowered.compile, lowered), strict=True))
            peers.exchange()  # another process may compile for longer than a first collective waits
        self.places = places

    def empty_caches(self, weights: Working) -> list[Cache]:
        """One for each block."""
        return [self._compiled["cache", None]() for _ in weights.blocks]

    def forward(self, weights: Working, caches: list[Cache], pieces: Sequence[Sequence[Piece]], shape: Shape) -> Array:
        """Run each replica's pieces through the layers, and replace `caches` with ones that have their tokens too."""
        table = self.upload(self._table(pieces, shape), self._by_replica)
        x = self._compiled["embed", shape](weights.ends, table)
        for n, (block, first_layer) in enumerate(zip(weights.blocks, weights.first_layers, strict=True)):
            x, caches[n] = self._compiled["layers", shape](x, caches[n], block, first_layer, table)
        return x

    def draw(self, weights: Working, x: Array, keys: np.ndarray, sampling: Sampling) -> np.ndarray:
        """keys: [replicas, batch, 2] -> the next tokens, [replicas, batch], on every process"""
        program = self._compiled["draw", Shape(keys.shape[1], 1)]
        return np.asarray(program(weights.ends, x, self.upload(keys, self._by_replica), sampling))

    def upload(self, value: Any, spec: P) -> Array:
        """Every process has the whole value."""
        return jax.make_array_from_callback(value.shape, NamedSharding(self._mesh, spec), lambda index: value[index])

    def _table(self, pieces: Sequence[Sequence[Piece]], shape: Shape) -> np.ndarray:
        """[replicas, pieces, fields + width]: one array, since each upload takes time."""
        table = np.zeros((self._replicas.size, shape.pieces, FIELDS + shape.width), np.int32)
        for replica, own in enumerate(pieces):
            for number, (piece, tokens) in enumerate(own):
                table[replica, number, : FIELDS + len(tokens)] = *piece, *tokens
        return table

    def _like(self, value: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=NamedSharding(self._mesh, spec))

    def _on_each_device(self, run: Callable[..., Any], in_specs: Any, out_specs: P | None = None) -> Any:
        out_specs = self._per_device if out_specs is None else out_specs
        return jax.shard_map(run, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _trace(
        self, run: Callable[..., Any], arguments: tuple[Any, ...], out_spec: P, donated: tuple[int, ...] = ()
    ) -> jax.stages.Traced:
        mapped = self._on_each_device(run, jax.tree.map(lambda like: like.sharding.spec, arguments), out_spec)
        jitted = jax.jit(mapped, donate_argnums=donated, out_shardings=NamedSharding(self._mesh, out_spec))
        with jax.default_matmul_precision("highest" if self._dtype == FP32 else "default"):
            return jitted.trace(*arguments)

    # What follows runs on one device.

    def _unstacked(self, weights: tuple[Weights, Weights]) -> tuple[Weights, list[Weights]]:
        ends, stacks = jax.tree.map(lambda x: x.astype(FP32) if jnp.issubdtype(x.dtype, jnp.floating) else x, weights)
        return ends, [{name: x[n : n + 1] for name, x in stacks.items()} for n in range(self._model.num_hidden_layers)]

    def _vocabulary(self) -> VocabParallel:
        return VocabParallel(self._model.vocab_size, self._parallel.tp, self._model.to_logits)

    def _embed(self, ends: Weights, table: Array) -> Array:
        """-> [tokens/tp, hidden]"""
        pieces, tokens = _read(table)
        x = self._vocabulary().embed(ends[EMBEDDING], tokens.ravel())
        positions = pieces.positions(tokens.shape[1]).reshape(-1, len(x))
        embedded = assemble(self._model, ends, "embedded")
        return x if embedded is None else embedded(x, positions[self._parallel.tp.rank])

    def _layers(
        self, places: int, x: Array, cache: Cache, block: Weights, first_layer: Array, table: Array
    ) -> tuple[Array, Cache]:
        pieces, tokens = _read(table)
        positions = pieces.positions(tokens.shape[1]).ravel()

        def pattern(own: Architecture) -> tuple[Array, Array]:
            """The first key that each query sees, as in training, and its rotary angles."""
            document = own.row(lax.iota(jnp.int32, self._context), Parallel())
            return document.first[positions], own.rotation(positions)

        pattern_of = by_layer(self._model, pattern)

        def layer(n: Index, weights: Weights, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
            x, cache = carry
            number = first_layer + n
            first, rotation = pattern_of(number)
            own = LayerCache(cache, n, places)
            row = CachedRow(
                first, positions, rotation, self._parallel, pieces, own, self._sizes.keys_per_turn, layer=number
            )
            x, _ = output_of(assemble(self._model, weights, "layers")(x, row))
            return x, own.cache

        return LayerStack(block, self._fsdp, overlap=False).forward(Span(0, self._block_layers), layer, (x, cache))

    def _draw(self, ends: Weights, x: Array, keys: Array, sampling: Sampling) -> Array:
        x = self._parallel.tp.all_gather(assemble(self._model, ends, "norm")(x))
        products = jnp.einsum("vh,sh->vs", ends[self._model.head], x, preferred_element_type=jnp.float32)
        tokens = draw(self._model.to_logits(products), keys[0], sampling, self._vocabulary())
        return self._replicas.all_gather(tokens[None])


def _read(table: Array) -> tuple[Pieces, Array]:
    """A replica's pieces, and their tokens: [pieces, width]."""
    return Pieces(*table[0, :, :FIELDS].T), table[0, :, FIELDS:]
