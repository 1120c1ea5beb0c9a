"""Compiles decoding's programs for every shape of call. All replicas run them in lockstep."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Lowered

from hotspa_jax.decoding.cache import Cache
from hotspa_jax.decoding.layout import DecodingLayout, own_kv_heads, token_elements
from hotspa_jax.decoding.sampling import Sampling
from hotspa_jax.decoding.shard import FIELDS, Shard
from hotspa_jax.decoding.sizes import Sizes
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.meshes.placement import axis_names, factor_mesh
from hotspa_jax.model.decoder import EMBEDDING, Architecture, Weights
from hotspa_jax.reshard.buffers import abstract_buffers
from hotspa_jax.step.hardware import Hardware

SMALLEST_CACHE = 2**26  # elements on a device. A cache of another size compiles the layers again, so it starts roomy.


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

    empty_cache: Compiled  # a block's

    def __init__(
        self, model: Architecture, kernel: str, hardware: Hardware, layout: DecodingLayout, sizes: Sizes, context: int
    ) -> None:
        """`kernel` matters only to experts."""
        self.model = model
        self.layout = layout
        self._context = context
        self._is_unstacked = sizes.unstacked
        self._block_layers = 1 if sizes.unstacked else model.num_hidden_layers
        placement = layout.placement
        gloo_hosts = hardware.hosts if hardware.platform == "cpu" else None
        self._shard = Shard(model, kernel, placement, gloo_hosts, context, sizes)

        self.mesh = factor_mesh(hardware.devices, placement.factors)
        self._per_device = NamedSharding(self.mesh, P(self.mesh.axis_names))
        self.by_replica = NamedSharding(self.mesh, P(axis_names(placement.replicas) or None))
        self.replicated = NamedSharding(self.mesh, P())

        tp = layout.strategy.tp
        self.prefill = Shape(sizes.pieces + -sizes.pieces % tp, sizes.piece_tokens)
        self.batches = sorted({batch + -batch % tp for batch in sizes.batches})
        self.places = 0  # of the cache that the layers are compiled for
        self.embed: dict[Shape, Compiled] = {}
        self.layers: dict[Shape, Compiled] = {}
        self.draw: dict[Shape, Compiled] = {}
        self._one_layer = self._jit(_one_layer, (self._per_device.spec, P()), self._per_device)

    def batch_for(self, samples: int) -> int:
        """The smallest that holds them, or else the largest."""
        return next((batch for batch in self.batches if batch >= samples), self.batches[-1])

    def working(self, buffers: Weights) -> Working:
        """Take the weights out of `buffers`, one at a time, so that each is freed if it is copied."""
        first_layers = range(0, self.model.num_hidden_layers, self._block_layers)
        weights = Working({}, [{} for _ in first_layers], [upload(np.int32(n), self.replicated) for n in first_layers])
        for name in list(buffers):
            buffer = buffers.pop(name)
            if not name.startswith("layers."):
                weights.ends[name] = _widened(buffer) if self._is_unstacked else buffer
                continue
            parts = [self._one_layer(buffer, n) for n in weights.first_layers] if self._is_unstacked else [buffer]
            jax.block_until_ready(parts)
            for block, part in zip(weights.blocks, parts, strict=True):
                block[name] = part
        return weights

    def compile(self, weights: Working, places: int) -> None:
        """Compile what is missing for a cache of at least `places`. A larger cache needs only the layers again."""
        if places <= self.places:
            return
        smallest = SMALLEST_CACHE // token_elements(self.model, self.layout.strategy.tp)
        power_of_two = 1 << (max(places, smallest) - 1).bit_length()
        places = self.layout.within_room(min(power_of_two, self.batches[-1] * self._context))

        dtype = weights.ends[EMBEDDING].dtype
        with watchdog.paused("compiling"), ThreadPoolExecutor(os.cpu_count()) as pool:
            with jax.default_matmul_precision("highest" if dtype == np.float32 else "default"):
                empty_cache, *lowered = self._lower(weights, places)
            futures = [{shape: pool.submit(program.compile) for shape, program in own.items()} for own in lowered]
            for compiled, own in zip((self.embed, self.layers, self.draw), futures, strict=True):
                compiled |= {shape: future.result() for shape, future in own.items()}
            self.empty_cache = empty_cache.compile()
            peers.exchange()  # another process may compile for longer than a first collective waits
        self.places = places

    def _lower(
        self, weights: Working, places: int
    ) -> tuple[Lowered, dict[Shape, Lowered], dict[Shape, Lowered], dict[Shape, Lowered]]:
        """The programs for `empty_cache`, `embed`, `layers` and `draw`."""
        strategy = self.layout.strategy
        dtype = weights.ends[EMBEDDING].dtype
        ends, block = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._per_device),
            (weights.ends, weights.blocks[0]),
        )
        rows = self._block_layers * own_kv_heads(self.model, strategy.tp) * places
        half = abstract_buffers((rows, self.model.head_size), dtype, self.mesh)
        number = jax.ShapeDtypeStruct((), np.int32, sharding=self.replicated)
        sampling = Sampling(temperature=number.update(dtype=np.float32), top_k=number)

        def for_pieces(pieces: int, values: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((strategy.replicas, pieces, values), np.int32, sharding=self.by_replica)

        def lower(run: Any, arguments: tuple[Any, ...], results: NamedSharding, **options: Any) -> Lowered:
            specs = jax.tree.map(lambda like: like.sharding.spec, arguments)
            return self._jit(run, specs, results, **options).lower(*arguments)

        embed, layers, draw = {}, {}, {}
        run_layers = functools.partial(self._shard.layers, places=places)
        for shape in dict.fromkeys([self.prefill, *(Shape(batch, 1) for batch in self.batches)]):
            table = for_pieces(shape.pieces, FIELDS + shape.width)
            x = abstract_buffers((shape.pieces * shape.width // strategy.tp, self.model.hidden_size), dtype, self.mesh)
            arguments = x, Cache(half, half), block, number, table
            layers[shape] = lower(run_layers, arguments, self._per_device, donate_argnums=(0, 1))
            if shape not in self.embed:
                embed[shape] = lower(self._shard.embed, (ends, table), self._per_device)
            if shape not in self.draw and shape.width == 1:
                draw[shape] = lower(self._shard.draw, (ends, x, for_pieces(shape.pieces, 2), sampling), self.replicated)

        zeros = functools.partial(jnp.zeros, half.shape, dtype)
        return jax.jit(lambda: Cache(zeros(), zeros()), out_shardings=half.sharding).lower(), embed, layers, draw

    def _jit(self, run: Callable[..., Any], specs: Any, results: NamedSharding, **options: Any) -> Any:
        mapped = jax.shard_map(run, mesh=self.mesh, in_specs=specs, out_specs=results.spec, check_vma=False)
        return jax.jit(mapped, out_shardings=results, **options)


def upload(value: Any, sharding: NamedSharding) -> Array:
    """Every process has the whole value."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _one_layer(stack: Array, layer: Array) -> Array:
    """As a stack of one."""
    return _widened(jax.lax.dynamic_slice_in_dim(stack, layer, 1))
