"""Edge rounds, under `overlap_home`: the moves from and to the home layout, beside a step's first and last row.

The first row's forward pass gathers each layer's matrices from the master weights, as `fsdp` would, and keeps them for
all later passes. The last row's backward pass reduce-scatters each layer's finished gradient, and leaves each device's
share in its place in the accumulator. One program does either or both, on one row of every lane.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.lanes import own_row
from hotspa_jax.meshes.layouts import Splits
from hotspa_jax.model.decoder import Weights
from hotspa_jax.step.bucket import BucketProgram, MicroBatches
from hotspa_jax.step.stack import Carry, Index, LayerStack, Span, add_terms, put, take
from hotspa_jax.step.stage import Pass, State, TrainingStage, when
from hotspa_jax.step.tallies import Scales


class HomeShards:
    """The collectives between a layer's matrix and its shards in the home layout."""

    def __init__(self, groups: Mapping[str, list[tuple[int, Group]]], dtypes: Mapping[str, np.dtype]) -> None:
        self._groups = groups  # for each matrix, the devices that split each dimension
        self._dtypes = dtypes

    def __contains__(self, name: str) -> bool:
        return name in self._groups

    def all_gather(self, name: str, shard: Array) -> Array:
        if name not in self:
            return shard
        matrix = shard.astype(self._dtypes[name])
        for dim, group in self._groups[name]:
            matrix = group.all_gather(matrix, dim)
        return matrix

    def reduce_scatter(self, name: str, gradient: Array) -> Array:
        for dim, group in reversed(self._groups.get(name, ())):
            gradient = group.reduce_scatter(gradient, dim)
        return gradient

    def corner(self, name: str, shard: Array) -> list[Index]:
        """Where this device's shard starts in the matrix."""
        ranks = {dim: group.rank for dim, group in self._groups[name]}
        return [ranks.get(dim, 0) * size for dim, size in enumerate(shard.shape)]


UNSHARDED = HomeShards({}, {})


class GatheringStack(LayerStack):
    """Its forward loop reads the `master` shards, and leaves the working weights in `filled`."""

    def __init__(self, weights: Weights, master: Weights, shards: HomeShards, overlap: bool) -> None:
        super().__init__(weights | master, shards, overlap)
        self.filled = {name: weights[name] for name in master}

    def forward(self, span: Span, layer: Callable[[Index, Weights, Carry], Carry], carry: Carry) -> Carry:
        def keeping(n: Index, weights: Weights, carried: tuple[Carry, Weights]) -> tuple[Carry, Weights]:
            carry, stacks = carried
            return layer(n, weights, carry), {name: put(stack, weights[name], n) for name, stack in stacks.items()}

        carry, self.filled = super().forward(span, keeping, (carry, self.filled))
        return carry


class ReducingStack(LayerStack):
    """Its backward loop leaves a sum over all devices in each one's own shard. The rest of a matrix is then stale."""

    def __init__(self, weights: Weights, shards: HomeShards, overlap: bool) -> None:
        super().__init__(weights, UNSHARDED, overlap)
        self._shards = shards

    def accumulate(self, name: str, stack: Array, index: Index, terms: list[Array]) -> Array:
        if name not in self._shards:
            return super().accumulate(name, stack, index, terms)
        shard = self._shards.reduce_scatter(name, add_terms(take(stack, index), terms))
        corner = index, *self._shards.corner(name, shard)
        return lax.dynamic_update_slice(stack, shard[None], corner, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class EdgeProgram:
    """Traces and compiles the program that runs a bucket's edge round."""

    bucket: BucketProgram
    streamed: Mapping[str, Splits]
    home: Mapping[str, jax.ShapeDtypeStruct]

    @property
    def shards_like(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The streamed matrices, as they leave home."""
        specs = self.bucket.specs
        return {
            name: self.home[name].update(dtype=specs[name].leaving_dtype(self.bucket.dtype)) for name in self.streamed
        }

    def trace(self) -> jax.stages.Traced:
        """`(master, stacks, weights, *sums, rows, does, scales) -> (stacks, sums)`

        `master` and `stacks` have the streamed matrices at home and at work, and `weights` has all others. `does` says
        whether the round gathers and whether it reduces. `sums` are the gradient, the residuals and the loss.
        """
        mesh = self.bucket.mesh
        per_device = P(mesh.axis_names)
        master = self.shards_like
        weights, *sums, rows, _, scales = self.bucket.arguments_like
        stacks = {name: weights.pop(name) for name in self.streamed}
        does = jax.ShapeDtypeStruct((2,), np.bool_, sharding=NamedSharding(mesh, P()))
        like = master, stacks, weights, *sums, rows, does, scales
        in_specs = jax.tree.map(lambda x: x.sharding.spec, like)
        run = jax.shard_map(self._run, mesh=mesh, in_specs=in_specs, out_specs=per_device, check_vma=False)
        jitted = jax.jit(run, donate_argnums=(1, 3, 4, 5), out_shardings=NamedSharding(mesh, per_device))
        with self.bucket.precision():
            return jitted.trace(*like)

    def compile(self) -> jax.stages.Compiled:
        return self.bucket.compile(self.trace)

    def trace_stacks(self) -> jax.stages.Traced:
        """Trace `() -> stacks`, the room that the gather fills."""
        weights, *_ = self.bucket.arguments_like
        mesh = self.bucket.mesh

        def own() -> Weights:  # outside a shard_map, each device would make room for the buffers of all
            like = {name: weights[name] for name in self.streamed}
            return jax.tree.map(lambda x: lax.empty(x.sharding.shard_shape(x.shape), x.dtype), like)

        return jax.jit(
            jax.shard_map(own, mesh=mesh, in_specs=(), out_specs=P(mesh.axis_names), check_vma=False)
        ).trace()

    def _run(
        self,
        master: Weights,
        stacks: Weights,
        weights: Weights,
        gradient: Weights,
        residuals: list[Array],
        loss: Array,
        rows: MicroBatches,
        does: Array,
        scales: Scales,
    ) -> tuple[Weights, tuple[Weights, list[Array], Array]]:
        program = self.bucket
        gathers, reduces = does
        lane, _ = program.lane(weights | stacks, rows, scales)
        stage = lane.stages[program.shapes.index(own_row(program.shapes))]
        assert isinstance(stage, TrainingStage)
        group = functools.partial(Group.of, placement=program.placement, hosts=program.gloo_hosts, role="home")
        groups = {name: [(dim - 1, group(axes)) for dim, axes in splits] for name, splits in self.streamed.items()}
        shards = HomeShards(groups, {name: stack.dtype for name, stack in stacks.items()})

        def over(layers: LayerStack) -> TrainingStage:
            other = copy.copy(stage)
            other.layers = layers
            return other

        def gather(carried: tuple[Weights, State]) -> tuple[Weights, State]:
            stacks, state = carried
            layers = GatheringStack(weights | stacks, master, shards, program.overlap)
            state = over(layers).forward(Pass(0), state)
            return layers.filled, state

        stacks, state = when(gathers, gather, (stacks, stage.start(gradient, residuals, loss)))
        plain = over(LayerStack(weights | stacks, UNSHARDED, program.overlap))
        reducing = over(ReducingStack(weights | stacks, shards, program.overlap))
        state = when(~gathers, functools.partial(plain.forward, Pass(0)), state)
        state = when(~reduces, functools.partial(plain.backward, Pass(0)), state)
        state = when(reduces, functools.partial(reducing.backward, Pass(0)), state)
        return stacks, (state.gradient, state.residuals, state.loss)
