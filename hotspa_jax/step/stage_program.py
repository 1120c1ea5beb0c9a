"""One stage's own programs: one for each kind of pass, on the stage's devices alone."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from hotspa_jax.meshes.layouts import WeightSpec
from hotspa_jax.meshes.stages import PlacedStage
from hotspa_jax.meshes.timetable import BACKWARD, FORWARD, WEIGHTS
from hotspa_jax.model.decoder import Weights, weight_specs
from hotspa_jax.reshard.buffers import abstract_buffers
from hotspa_jax.step.bucket import BucketProgram, MicroBatches
from hotspa_jax.step.kept import ResidualStacks
from hotspa_jax.step.split_stage import SplitStage
from hotspa_jax.step.stage import Pass, State, TrainingStage
from hotspa_jax.step.tallies import Scales


class Kept(NamedTuple):
    """What a stage's passes leave for its later ones."""

    residuals: list[Any]  # for the backward pass
    stash: list[Any]  # for the weights' gradients, where they are put off


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageProgram(BucketProgram):
    """Its bucket, placement and mesh are the stage's, as if that were all of the job. A pass has a row on each lane."""

    placed: PlacedStage
    slots: int  # of residuals
    put_off: int  # the turns by which the weights' gradients follow a backward pass
    box_tokens: int  # of a box, in which a device takes or gives activations or their gradient; one size a pipeline

    @functools.cached_property
    def specs(self) -> Mapping[str, WeightSpec]:
        return self.placed.weights(weight_specs(self.model))

    @property
    def directions(self) -> list[int]:
        if not self.trains:
            return [FORWARD]
        return [FORWARD, BACKWARD, WEIGHTS] if self.put_off else [FORWARD, BACKWARD]

    @functools.cached_property
    def box_like(self) -> jax.ShapeDtypeStruct:
        return abstract_buffers((self.box_tokens, self.model.hidden_size), self.dtype, self.mesh)

    @functools.cached_property
    def residuals_like(self) -> Any:
        if not self.trains:
            return Kept(self.scores_like, [])

        def kept(weights: Weights, rows: MicroBatches) -> Kept:
            _, residuals, stash = self._stage(weights, rows, None)
            layers = self.placed.layers
            return Kept(residuals.zeros(self.slots, layers), stash.zeros(self.put_off + 1, layers))

        return self.buffers_made_by(kept)

    def trace_pass(self, direction: int) -> jax.stages.Traced:
        """`(weights, gradient, kept, loss, rows, box, turn, scales) -> (gradient, kept, loss, box)`

        The box that comes out is None where no pass needs it.
        """
        weights, gradient, kept, loss, rows, _, scales = self.arguments_like
        turn = jax.ShapeDtypeStruct((), np.int32, sharding=NamedSharding(self.mesh, P()))
        like = weights, gradient, kept, loss, rows, self.box_like, turn, scales
        per_device = P(self.mesh.axis_names)
        run = jax.shard_map(
            functools.partial(self._run_pass, direction),
            mesh=self.mesh,
            in_specs=jax.tree.map(lambda x: x.sharding.spec, like),
            out_specs=per_device,
            check_vma=False,
        )
        results = NamedSharding(self.mesh, per_device)
        jitted = jax.jit(run, donate_argnums=(1, 2, 3), out_shardings=results, keep_unused=True)
        with self.precision():
            return jitted.trace(*like)

    def compile_pass(self, direction: int) -> jax.stages.Compiled:
        return self.compile(functools.partial(self.trace_pass, direction))

    def _run_pass(
        self,
        direction: int,
        weights: Weights,
        gradient: Weights,
        kept: Kept,
        loss: Any,
        rows: MicroBatches,
        box: Array,
        turn: Array,
        scales: Scales,
    ) -> tuple[Weights, Kept, Any, Array | None]:
        stage, _, _ = self._stage(weights, rows, scales)
        work = Pass(turn, slot=turn % self.slots)
        stash = kept.stash
        stash_slot = turn % (self.put_off + 1)
        if direction == WEIGHTS:
            return stage.backward_weights(work, gradient, stash, stash_slot), kept, loss, None

        state = State(box[: stage.own_tokens], kept.residuals, gradient, loss)
        if direction == FORWARD:
            state = stage.forward(work, state)
            is_needed = self.trains or "last" not in self.placed.ends
        else:
            if self.put_off:
                state, stash = stage.backward_inputs(work, state, stash, stash_slot)
            else:
                state = stage.backward(work, state)
            is_needed = "first" not in self.placed.ends
        out = jnp.pad(state.x, ((0, len(box) - len(state.x)), (0, 0))) if is_needed else None
        return state.gradient, Kept(state.residuals, stash), state.loss, out

    def _stage(
        self, weights: Weights, rows: MicroBatches, scales: Scales | None
    ) -> tuple[Any, ResidualStacks, ResidualStacks]:
        """This device's stage, and the stacks of its residuals and its stash."""
        stash = ResidualStacks(flat=False)
        kind = functools.partial(SplitStage, stash=stash) if self.put_off else TrainingStage
        lane, residuals = self.lane(
            weights, rows, scales, kind, ends=self.placed.ends, first_layer=self.placed.first_layer
        )
        return lane.stages[0], residuals, stash
