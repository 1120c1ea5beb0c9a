"""A bucket whose stages each have their own programs. To the step it looks as a `BucketProgram` does.

Its weights, gradient, residuals and rows have a part for each stage, which is None where this process has no device.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from hotspa_jax.dispatch.packing import write_row
from hotspa_jax.meshes.lanes import RowShape
from hotspa_jax.meshes.placement import factor_mesh
from hotspa_jax.meshes.stages import StagedPlacement
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.meshes.walk import in_flight, put_off
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.model.loss import CROSS_ENTROPY, TokenLoss
from hotspa_jax.model.packed import PackedRow
from hotspa_jax.reshard.buffers import flat_mesh
from hotspa_jax.reshard.hosts import number_hosts
from hotspa_jax.reshard.parts import from_parts
from hotspa_jax.step.bucket import Call, MicroBatches, trace_zeros
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.stage_program import StageProgram
from hotspa_jax.step.tallies import tallies_like
from hotspa_jax.step.walker import PipelineWalker, Walker


@dataclasses.dataclass(frozen=True)
class StagedProgram:
    model: Architecture
    dtype: np.dtype
    kernel: str
    bucket: Bucket
    hardware: Hardware
    rows_per_call: int  # that each lane has room for
    trains: bool = True
    loss: TokenLoss = CROSS_ENTROPY

    @functools.cached_property
    def pipelines(self) -> list[list[StageProgram]]:
        strategy = self.bucket.strategy
        placed = iter(StagedPlacement.of(strategy).stages)
        pipelines = []
        for pipeline in strategy.pipelines:
            widths = strategy.widths(pipeline)
            fewest_shards = min(stage.strategy.tp * stage.strategy.cp for stage in pipeline)
            programs = []
            stages = zip(pipeline, widths, in_flight(widths), put_off(widths, strategy.schedule), strict=True)
            for stage, width, slots, delay in stages:
                own = next(placed)
                hosts = number_hosts(self.hardware.hosts[n] for n in own.devices)
                turns = -(-self.rows_per_call // width)
                program = StageProgram(
                    self.model,
                    self.dtype,
                    self.kernel,
                    dataclasses.replace(self.bucket, strategy=stage.strategy),
                    own.placement,
                    factor_mesh([self.hardware.devices[n] for n in own.devices], own.placement.factors),
                    hosts if self.hardware.platform == "cpu" else None,
                    turns,
                    self.trains,
                    self.loss,
                    placed=own,
                    slots=min(slots, turns),
                    put_off=delay,
                    box_tokens=self.bucket.row_tokens // fewest_shards,
                )
                programs.append(program)
            pipelines.append(programs)
        return pipelines

    @property
    def stages(self) -> list[StageProgram]:
        return [stage for pipeline in self.pipelines for stage in pipeline]

    @property
    def mesh(self) -> Mesh:
        return flat_mesh(self.hardware.devices)

    @property
    def shapes(self) -> tuple[RowShape, ...]:
        return (RowShape(1, self.bucket.row_tokens, 1),)

    @property
    def micro_batches_per_call(self) -> int:
        return self.rows_per_call

    @functools.cached_property
    def lane_of_devices(self) -> np.ndarray:
        """Dispatch has a lane for each row of a pipeline's round. An unused device counts to the first lane."""
        lanes = np.zeros(len(self.hardware.devices), int)
        for pipeline, stage in self._numbered():
            lanes[list(stage.placed.devices)] = self._lane(pipeline, stage.lane_of_devices)
        return lanes

    @functools.cached_property
    def local_lanes(self) -> list[int]:
        return sorted({self._lane(pipeline, n) for pipeline, stage in self._numbered() for n in stage.local_lanes})

    def micro_batches(self, rows: Sequence[PackedRow]) -> list[PackedRow]:
        """A lane's rows are laid end to end only in `upload`, for each stage."""
        return list(rows)

    def upload(self, call: Call) -> tuple[list[MicroBatches | None], np.ndarray]:
        """Put on each stage's devices the rows that they run. Also count each pipeline's rounds, for the host."""
        lockstep = self.bucket.strategy.lockstep
        empty = write_row([], self.bucket.row_tokens)
        uploads: list[MicroBatches | None] = []
        widths = [width for own in self.bucket.strategy.pipelines for width in self.bucket.strategy.widths(own)]
        for (pipeline, stage), width in zip(self._numbered(), widths, strict=True):
            laid = {}
            for lane in stage.local_lanes:
                rows = call.lanes[self._lane(pipeline, lane)]
                filled = rows + [empty] * (-len(rows) % width)  # to the end of the last pass
                laid[lane] = stage.micro_batches(filled[lane // lockstep :: width])
            uploads.append(stage.upload_rows(laid) if laid else None)
        return uploads, call.counts[::lockstep]

    def compile(self) -> Walker:
        """`(weights, gradient, residuals, loss, rows, counts, scales) -> (gradient, residuals, loss)`"""
        strategy = self.bucket.strategy
        schedule = strategy.schedule if self.trains else "forward"
        settings = self.hardware, strategy.lockstep, schedule, self.rows_per_call
        pipelines = zip(self.pipelines, map(strategy.widths, strategy.pipelines), strict=True)
        return Walker([PipelineWalker(stages, widths, *settings) for stages, widths in pipelines])

    def compile_zeros(self) -> Callable[[], tuple[dict[str, Any], Array]]:
        """`() -> (gradient, loss)`"""
        gradients = self._on_own_stages(lambda stage: stage.sums_like[0])
        loss = trace_zeros(tallies_like(self.model, self.mesh), self.mesh).lower().compile()
        names = [name for name, weight in weight_specs(self.model).items() if weight.trained]

        def zeros() -> tuple[dict[str, Any], Array]:
            parts = [own or {} for own in gradients()]
            return {name: from_parts([own.get(name) for own in parts]) for name in names}, loss()

        return zeros

    def compile_residuals(self) -> Callable[[], list[Any]]:
        return self._on_own_stages(lambda stage: stage.residuals_like)

    def _on_own_stages(self, like: Callable[[StageProgram], Any]) -> Callable[[], list[Any]]:
        """Compile what makes zeros for each stage that this process takes part in."""
        programs: list[jax.stages.Compiled | None] = []
        for stage in self.stages:
            is_own = self.hardware.runs(stage.placed.devices)
            programs.append(trace_zeros(like(stage), stage.mesh).lower().compile() if is_own else None)
        return lambda: [program() if program else None for program in programs]

    def _numbered(self) -> list[tuple[int, StageProgram]]:
        return [(number, stage) for number, pipeline in enumerate(self.pipelines) for stage in pipeline]

    def _lane(self, pipeline: int, of_stage: Any) -> Any:
        lockstep = self.bucket.strategy.lockstep
        return pipeline * lockstep + of_stage % lockstep
