"""A step before it is compiled: its route, its home layout, and a program for each bucket."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from hotspa_jax.config import DataConfig
from hotspa_jax.costs.model import CostModel, RouteCosts
from hotspa_jax.meshes.home import HomeTensor
from hotspa_jax.meshes.placement import device_factors, factor_mesh
from hotspa_jax.meshes.route import FP32, HOME, Edge, Leg, Moves
from hotspa_jax.meshes.stages import StagedPlacement
from hotspa_jax.meshes.strategy import Bucket, rows_per_call
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.model.loss import CROSS_ENTROPY, TokenLoss
from hotspa_jax.step.bucket import BucketProgram
from hotspa_jax.step.edges import EdgeProgram
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.staged import StagedProgram

log = logging.getLogger("hotspa_jax")
DTYPES = {"fp32": FP32, "bf16": np.dtype(jnp.bfloat16), "fp16": np.dtype(np.float16)}

Program = BucketProgram | StagedProgram


class StepSpec:
    def __init__(
        self,
        model: Architecture,
        dtype: np.dtype,
        kernel: str,
        buckets: Sequence[Bucket],
        data: DataConfig,
        hardware: Hardware,
        reduce_between_hosts: str = "fp32",
        home_follows_stages: bool = True,
        loss: TokenLoss = CROSS_ENTROPY,
    ) -> None:
        self.model = model
        self.hardware = hardware
        # A stage that is home to weights updates them, so it needs some that are trained.
        home_follows_stages &= any(weight.trained and not weight.ends for weight in weight_specs(model).values())
        cost_model = CostModel(model, dtype, hardware.network, reduce_between_hosts, home_follows_stages)
        self.costs = RouteCosts(cost_model, buckets)
        self.route = self.costs.route
        self.mesh = factor_mesh(hardware.devices, device_factors(hardware.hosts))
        # The master weights. At home, they and their gradient are ordinary global arrays, perhaps padded.
        self.home_tensors = {
            name: HomeTensor.of(weight, self.route.home, hardware.devices, weight.home_dtype(dtype))
            for name, weight in self.route.weights.items()
        }
        self.home = {name: tensor.like for name, tensor in self.home_tensors.items()}
        self.programs: dict[Bucket, Program] = {}
        self.edges: dict[Bucket, EdgeProgram] = {}
        gloo_hosts = hardware.hosts if hardware.platform == "cpu" else None
        for bucket, placement in self.route.placements.items():
            rows = rows_per_call(bucket, data)
            if isinstance(placement, StagedPlacement):
                self.programs[bucket] = StagedProgram(model, dtype, kernel, bucket, hardware, rows, loss=loss)
                continue
            mesh = factor_mesh(hardware.devices, placement.factors)
            program = BucketProgram(model, dtype, kernel, bucket, placement, mesh, gloo_hosts, rows, loss=loss)
            self.programs[bucket] = program
            if bucket in self.costs.edges:
                self.edges[bucket] = EdgeProgram(program, self.route.streamed(placement), self.home)
        self.scoring = {bucket: dataclasses.replace(own, trains=False) for bucket, own in self.programs.items()}
        for bucket in buckets:
            if bucket.overlap_home and bucket not in self.edges:
                log.warning(
                    "overlap_home does nothing for the bucket of max_len %d (%s): "
                    "no matrix's home layout is an equal split of its own",
                    bucket.max_len,
                    bucket.strategy,
                )

    def use_loss(self, loss: TokenLoss) -> None:
        """Replace the loss before training is compiled, as when the first batch has told the names of its extras."""
        self.programs = {bucket: dataclasses.replace(own, loss=loss) for bucket, own in self.programs.items()}
        for bucket, edge in self.edges.items():
            self.edges[bucket] = dataclasses.replace(edge, bucket=dataclasses.replace(edge.bucket, loss=loss))

    def legs_from_home(self) -> dict[Leg, Moves]:
        """The moves from the home layout into each bucket, which are all that evaluation needs."""
        return {
            (HOME, bucket): {
                (kind, name): move.from_arrays(self.home[name])
                for (kind, name), move in self.route.enter(placement).items()
            }
            for bucket, placement in self.route.placements.items()
        }

    def onward_legs(self) -> dict[Leg, Moves]:
        """The moves from each bucket to every later one and to home, since any bucket may be empty.

        Those around edge rounds are here too, as only training needs them.
        """
        route = self.route
        legs: dict[Leg, Moves] = {}
        for here, there in itertools.combinations(route.placements, 2):
            legs[here, there] = route.switch(route.placements[here], route.placements[there])
        for bucket, placement in route.placements.items():
            legs[bucket, HOME] = self._to_home(route.reduce(placement))
        from_home = self.legs_from_home()
        for bucket, edge in self.edges.items():
            entering = from_home[HOME, bucket]
            legs[HOME, Edge(bucket)] = {key: move for key, move in entering.items() if key[1] not in edge.streamed}
            legs[Edge(bucket), HOME] = self._to_home(route.leave_edge(route.placements[bucket]))
        return legs

    def _to_home(self, moves: Moves) -> Moves:
        return {(kind, name): move.to_arrays(self.home[name]) for (kind, name), move in moves.items()}
