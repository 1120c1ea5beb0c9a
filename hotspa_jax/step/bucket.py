"""One bucket's program: it runs rows under the bucket's strategy and adds to the loss and the gradient."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.lanes import RowShape, at_degree, lane_axes, micro_batches_per_call, row_shapes
from hotspa_jax.meshes.layouts import WeightSpec, working_layout
from hotspa_jax.meshes.placement import Axes, Placement, axis_names
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.context import ContextParallel, split_context
from hotspa_jax.model.decoder import Architecture, Weights, weight_specs
from hotspa_jax.model.loss import CROSS_ENTROPY, TokenLoss
from hotspa_jax.model.packed import PLACE, PackedRow
from hotspa_jax.model.parallel import Parallel
from hotspa_jax.reshard.buffers import abstract_buffers
from hotspa_jax.reshard.transfers import Hosts
from hotspa_jax.step.fsdp import FullySharded
from hotspa_jax.step.kept import ResidualStacks
from hotspa_jax.step.lane import Lane
from hotspa_jax.step.own_splits import OwnShards
from hotspa_jax.step.pipeline import residual_slots, run_micro_batches
from hotspa_jax.step.stack import Shards
from hotspa_jax.step.stage import Stage, TrainingStage
from hotspa_jax.step.tallies import Scales, tallies_like

# A flag that XLA_FLAGS names is left to it.
GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": False,  # its guesses of time would undo the order of step/overlap.py
    "xla_gpu_enable_triton_gemm": False,  # cuBLAS has the large products, and needs no tuning at start-up
    "xla_gpu_all_gather_combine_threshold_bytes": 0,  # XLA would wait for a combined one at once
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 0,
    "xla_gpu_collective_permute_combine_threshold_bytes": 0,
    "xla_gpu_dot_merger_threshold_mb": 0,  # it would join the weights of products that share an input, on every call
}
OVERLAP_PLATFORMS = ("gpu",)  # where collectives run beside arithmetic; a CPU would only pay for the smaller pieces


class MicroBatches(NamedTuple):
    """A lane's rows for one call."""

    rows: PackedRow  # each field [rows_per_call * row_tokens]: the rows end to end
    shapes: Any  # [most micro-batches]: each row's place among the program's shapes


class Call(NamedTuple):
    """The rows of one call of a bucket's program."""

    lanes: dict[int, Any]  # for each lane that this process takes part in, what `micro_batches` made of its rows
    counts: np.ndarray  # [lanes]: how many rows each has
    # An edge round has one row on every lane, and does either of these or both.
    gathers: bool = False
    reduces: bool = False


Calls = Mapping[Bucket, Sequence[Call]]


@dataclasses.dataclass(frozen=True)
class BucketProgram:
    """Traces and compiles the program that runs one bucket's rows on all devices."""

    model: Architecture
    dtype: np.dtype
    kernel: str
    bucket: Bucket
    placement: Placement
    mesh: Mesh
    gloo_hosts: Hosts | None  # each device's host, where the devices are CPUs
    rows_per_call: int  # the full rows that a lane has room for; what it does take is a run-time value
    trains: bool = True  # or runs forward only, with an empty gradient
    loss: TokenLoss = CROSS_ENTROPY

    @functools.cached_property
    def specs(self) -> Mapping[str, WeightSpec]:
        """The weights that the program has."""
        return weight_specs(self.model)

    @functools.cached_property
    def overlap(self) -> bool:
        """Whether the program is laid out for collectives to run beside arithmetic."""
        return self.mesh.devices.flat[0].platform in OVERLAP_PLATFORMS

    @functools.cached_property
    def shapes(self) -> tuple[RowShape, ...]:
        return row_shapes(self.bucket, self.placement)

    @property
    def micro_batches_per_call(self) -> int:
        return micro_batches_per_call(self.bucket, self.rows_per_call)

    @property
    def rows_like(self) -> MicroBatches:
        def like(size: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(self.mesh, self._by_lane)
            return jax.ShapeDtypeStruct((self.bucket.strategy.lanes, size), dtype, sharding=sharding)

        tokens = self.rows_per_call * self.bucket.row_tokens
        ids = like(tokens)
        extras = dict.fromkeys(self.loss.extras, like(tokens, np.float32)) if self.trains else {PLACE: ids}
        shapes = like(self.micro_batches_per_call)
        return MicroBatches(PackedRow(tokens=ids, targets=ids, positions=ids, extras=extras), shapes)

    @property
    def counts_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.bucket.strategy.lanes,), np.int32, sharding=NamedSharding(self.mesh, P()))

    @functools.cached_property
    def lane_of_devices(self) -> np.ndarray:
        return self.placement.ranks(self._lane_axes)

    @functools.cached_property
    def local_lanes(self) -> list[int]:
        local = [device.process_index == jax.process_index() for device in self.mesh.devices.flat]
        return np.unique(self.lane_of_devices[local]).tolist()

    def micro_batches(self, rows: Sequence[PackedRow]) -> MicroBatches:
        """Lay a lane's rows end to end. What lies past the last is never read."""
        laid = jax.tree.map(lambda like: np.zeros(like.shape[1:], like.dtype), self.rows_like)
        sizes = [shape.tokens for shape in self.shapes]
        start = 0
        for number, row in enumerate(rows):
            laid.shapes[number] = sizes.index(len(row.tokens))
            room = laid.rows._replace(extras={name: laid.rows.extras[name] for name in row.extras})
            for field, values in zip(jax.tree.leaves(room), jax.tree.leaves(row), strict=True):
                field[start : start + len(values)] = values
            start += len(row.tokens)
        return laid

    def upload(self, call: Call) -> tuple[MicroBatches, Array]:
        """Put a call's rows and counts on the devices."""
        like = self.counts_like
        counts = jax.make_array_from_callback(like.shape, like.sharding, lambda _: call.counts)
        return self.upload_rows(call.lanes), counts

    def upload_rows(self, lanes: Mapping[int, MicroBatches]) -> MicroBatches:
        def field(like: jax.ShapeDtypeStruct, *local: np.ndarray) -> Array:
            by_lane = dict(zip(lanes, local, strict=True))

            def shard(index: Any) -> np.ndarray:
                return by_lane[index[0].start or 0][None]

            return jax.make_array_from_callback(like.shape, like.sharding, shard)

        return jax.tree.map(field, self.rows_like, *lanes.values())

    def trace(self) -> jax.stages.Traced:
        """`(weights, gradient, residuals, loss, rows, counts, scales) -> (gradient, residuals, loss)`

        The first four are buffers: each device's own array, stacked along axis 0.
        """
        per_device = P(self.mesh.axis_names)
        run = jax.shard_map(
            self._run,
            mesh=self.mesh,
            in_specs=(per_device, per_device, per_device, per_device, self._by_lane, P(), P()),
            out_specs=per_device,
            check_vma=False,
        )
        jitted = jax.jit(run, donate_argnums=(1, 2, 3), out_shardings=NamedSharding(self.mesh, per_device))
        with self.precision():
            return jitted.trace(*self.arguments_like)

    @property
    def arguments_like(self) -> tuple[Any, ...]:
        replicated = NamedSharding(self.mesh, P())
        scales = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), self.any_scales)
        gradient, loss = self.sums_like
        return self._buffers(self.dtype), gradient, self.residuals_like, loss, self.rows_like, self.counts_like, scales

    @property
    def any_scales(self) -> Scales:
        """With the fields that this program takes, for calls in which their values do not matter."""
        return Scales.of(self.model, 1.0 if self.trains and self.dtype == np.float16 else None)

    def precision(self) -> AbstractContextManager[None]:
        """fp32 means fp32: a GPU would otherwise multiply in TF32."""
        return jax.default_matmul_precision("highest" if self.dtype == np.float32 else "default")

    def compile(self, trace: Callable[[], jax.stages.Traced] | None = None) -> jax.stages.Compiled:
        """Compile this program or, with the same options, another that runs its rows."""
        devices = self.mesh.devices.ravel()
        device = next((device for device in devices if device.process_index == jax.process_index()), devices[0])
        overridden = os.environ.get("XLA_FLAGS", "")
        options = {name: value for name, value in GPU_OPTIONS.items() if name not in overridden}
        # Kernels are tiled for the default device's architecture. This may run in a thread, with the caller's x64.
        with jax.default_device(device), jax.enable_x64(False):
            return (trace or self.trace)().lower().compile(options if device.platform == "gpu" else None)

    def compile_zeros(self) -> jax.stages.Compiled:
        """`() -> (gradient, loss)`, the zeros that the first bucket adds to."""
        return trace_zeros(self.sums_like, self.mesh).lower().compile()

    def compile_residuals(self) -> jax.stages.Compiled:
        """`() -> residuals`. They are arguments, since as temporaries they would need one unbroken block."""
        return trace_zeros(self.residuals_like, self.mesh).lower().compile()

    @functools.cached_property
    def residuals_like(self) -> list[jax.ShapeDtypeStruct]:
        """Room for what the forward passes of the rows in flight keep for their backward passes."""
        if not self.trains:
            return self.scores_like

        def residuals(weights: Weights, rows: MicroBatches) -> list[Array]:
            lane, stacks = self.lane(weights, rows, None)
            return stacks.zeros(residual_slots(lane), max(map(max, self.bucket.strategy.virtual_stages)))

        return self.buffers_made_by(residuals)

    @property
    def scores_like(self) -> list[jax.ShapeDtypeStruct]:
        """Room for the places and the log-probabilities of each row's targets, as far as a context shard has them."""
        shape = self.micro_batches_per_call, self.bucket.row_tokens // self.bucket.strategy.cp
        return [abstract_buffers(shape, dtype, self.mesh) for dtype in (np.int32, np.float32)]

    def buffers_made_by(self, make: Callable[[Weights, MicroBatches], Any]) -> Any:
        """Describe the results of a function of one device's weights and rows."""
        per_device = P(self.mesh.axis_names)
        run = jax.shard_map(
            make, mesh=self.mesh, in_specs=(per_device, self._by_lane), out_specs=per_device, check_vma=False
        )
        sharding = NamedSharding(self.mesh, per_device)
        shapes = jax.eval_shape(run, self._buffers(self.dtype), self.rows_like)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)

    def _run(
        self,
        weights: Weights,
        gradient: Weights,
        residuals: list[Array],
        loss: Array,
        rows: MicroBatches,
        counts: Array,
        scales: Scales | None,
    ) -> tuple[Weights, list[Array], Array]:
        lane, _ = self.lane(weights, rows, scales)
        number = Group.of(self._lane_axes, self.placement).rank
        start = lane.start(gradient, residuals, loss)
        state = run_micro_batches(lane, self.placement, counts[number], counts.max(), start)
        return state.gradient, state.residuals, state.loss

    def lane(
        self,
        weights: Weights,
        batches: MicroBatches,
        scales: Scales | None,
        kind: Callable[..., TrainingStage] = TrainingStage,
        **settings: Any,
    ) -> tuple[Lane, ResidualStacks]:
        """Build this device's pipeline stage for each shape of row. `settings` change its `index` or its `ends`."""
        placement = self.placement
        group = functools.partial(Group.of, placement=placement, hosts=self.gloo_hosts)
        fsdp: Shards = FullySharded(functools.partial(group, role="fsdp"), self.specs, placement)
        if any(spec.split for spec in self.specs.values()):  # only from a ds_parallel_config, which has no fsdp
            fsdp = OwnShards(self.specs, placement)
        stacks = ResidualStacks(flat=len(self.shapes) > 1)
        build = functools.partial(kind, stacks=stacks) if self.trains else Stage
        settings.setdefault("index", group(placement.pp).rank)
        rows = batches.rows.at(0)  # of the axis of lanes, a device has only its own
        shapes = batches.shapes[0]
        sizes = jnp.array([shape.tokens for shape in self.shapes])[shapes]
        starts = jnp.cumsum(sizes) - sizes

        def stage(shape: RowShape) -> Stage:
            split = split_context(self.model, at_degree(placement, shape.degree))
            cp = ContextParallel(group(split.ulysses, role="cp"), group(split.kv_gather, role="cp"))
            return build(
                model=self.model,
                dtype=self.dtype,
                strategy=self.bucket.strategy,
                parallel=Parallel(self.kernel, group(placement.tp, role="tp"), cp, group(placement.ep, role="ep")),
                fsdp=fsdp,
                overlap=self.overlap,
                weights=weights,
                scales=scales or jax.tree.map(jnp.asarray, self.any_scales),
                shape=shape,
                loss=self.loss,
                row_of=lambda n: jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, starts[n], shape.tokens), rows),
                **settings,
            )

        # The stacks are cut for the first shape to ask. A lane's own full row has the largest residuals.
        stages = {shape: stage(shape) for shape in sorted(self.shapes, key=lambda shape: shape.lanes)}
        return Lane([stages[shape] for shape in self.shapes], shapes), stacks

    @property
    def _lane_axes(self) -> Axes:
        return lane_axes(self.placement, self.bucket.strategy.min_cp)

    @property
    def _by_lane(self) -> P:
        return P(axis_names(self._lane_axes) or None)

    @property
    def sums_like(self) -> tuple[Mapping[str, jax.ShapeDtypeStruct], Any]:
        """The gradient and the loss."""
        buffers = self._buffers(np.dtype(np.float32))
        gradient = {name: like for name, like in buffers.items() if self.trains and self.specs[name].trained}
        return gradient, tallies_like(self.model, self.mesh)

    def _buffers(self, dtype: np.dtype) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: abstract_buffers(
                working_layout(spec, self.placement).buffer_shape, spec.working_dtype(dtype), self.mesh
            )
            for name, spec in self.specs.items()
        }


def trace_zeros(like: Any, mesh: Mesh) -> jax.stages.Traced:
    """Trace a program that makes a tree of buffers, with no arguments."""
    per_device = NamedSharding(mesh, P(mesh.axis_names))
    return jax.jit(lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like), out_shardings=per_device).trace()
