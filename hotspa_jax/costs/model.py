"""The cost model that dispatch and the planner share."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import numpy as np

from hotspa_jax.costs.edges import EdgeSavings, edge_savings
from hotspa_jax.costs.layers import LayerCosts, recipe_for
from hotspa_jax.costs.network import Network, Replicas, link
from hotspa_jax.costs.routes import choose_route
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.costs.staged import StagedCosts, mean_row_seconds
from hotspa_jax.costs.stages import RowSeconds, StageCosts
from hotspa_jax.costs.switches import SwitchCosts
from hotspa_jax.meshes.lanes import RowShape, at_degree, own_row, row_shapes
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.meshes.stages import AnyPlacement, stage_placement
from hotspa_jax.meshes.strategy import Bucket, StageStrategy
from hotspa_jax.model.context import split_context
from hotspa_jax.model.decoder import Architecture

UPDATE_BYTES = 36  # of memory traffic for each trained weight: the norm, then AdamW's reads and writes


class CostModel:
    """A model on a network, under any strategies. It remembers what it has worked out."""

    def __init__(
        self,
        model: Architecture,
        dtype: np.dtype,
        network: Network,
        reduce_between_hosts: str = "fp32",
        home_follows_stages: bool = True,
    ) -> None:
        self.home_follows_stages = home_follows_stages
        self.model = model
        self.shape = shape_of(model)
        self.dtype = dtype
        self.network = network
        self.switches = SwitchCosts(model, dtype, network, reduce_between_hosts)
        self._replicas = functools.cache(self._sort_replicas)
        self._stages = functools.cache(self._price_stages)

    def stages(self, placement: Placement, remat: str, tokens: int, degree: int | None = None) -> StageCosts:
        """For any way to share the layers among them. A row takes `degree` of the `cp` devices, or all of them."""
        plain = dataclasses.replace(placement, virtual_stages=(), end_stages=1)
        return self._stages(plain, remat, tokens, degree or placement.size(placement.cp))

    def by_shape(self, bucket: Bucket, placement: Placement) -> dict[RowShape, StageCosts]:
        remat = bucket.strategy.remat
        return {row: self.stages(placement, remat, row.tokens, row.degree) for row in row_shapes(bucket, placement)}

    def own_stage(self, stage: StageStrategy, tokens: int, puts_off: bool) -> StageCosts:
        """Of a stage with its own program, as if it were at both ends of its pipeline."""
        plain = dataclasses.replace(stage_placement(stage), virtual_stages=())
        return self._stages(plain, stage.strategy.remat, tokens, stage.strategy.cp, stage.devices, puts_off)

    def pipelines(self, bucket: Bucket) -> list[StagedCosts]:
        """Of a bucket whose stages have their own programs."""
        return [StagedCosts(bucket, pipeline, self.own_stage, self.network) for pipeline in bucket.strategy.pipelines]

    def update_seconds(self, home: AnyPlacement | None = None) -> float:
        """Each device updates its own share. By default the home layout gives them equal ones."""
        if home is None or isinstance(home, Placement):
            return UPDATE_BYTES * self.shape.trained_weights / len(self.network.hosts) / self.network.streaming
        seconds = []
        for stage in home.stages:
            trained = self.shape.trained_by(stage.layers, "first" in stage.ends, "last" in stage.ends)
            seconds.append(UPDATE_BYTES * trained / len(stage.devices) / self.network.streaming_of(stage.devices))
        return max(seconds)

    def _price_stages(
        self,
        placement: Placement,
        remat: str,
        tokens: int,
        degree: int,
        devices: tuple[int, ...] = (),
        puts_off: bool = False,
    ) -> StageCosts:
        """`devices` are those of one stage, where the placement is not of all."""
        layers = LayerCosts(
            self.shape,
            self.dtype.itemsize,
            recipe_for(remat, self.network.gpus),
            tp=placement.size(placement.tp),
            cp=degree,
            context_traffic=split_context(self.model, at_degree(placement, degree)).traffic,
            in_pipeline=bool(placement.pp or devices),
            fsdp=placement.size(placement.fsdp),
            puts_off=puts_off,
            ep=placement.size(placement.ep),
            expert_fsdp=placement.size(tuple(set(placement.fsdp) - set(placement.ep))),
        )
        return StageCosts(layers, self._replicas(placement, degree, devices), tokens)

    def _sort_replicas(self, placement: Placement, degree: int, devices: tuple[int, ...]) -> Replicas:
        roles = placement.dp, placement.pp, placement.fsdp, placement.cp, placement.tp
        grid = np.argsort(placement.ranks(sum(roles, ()))).reshape([placement.size(axes) for axes in roles])
        if devices:
            grid = np.take(devices, grid)
        split = split_context(self.model, at_degree(placement, degree))
        replicas = self.network.replicas(grid, placement.size(split.ulysses), split.ulysses_share, degree)
        if not placement.ep:
            return replicas
        others = tuple(axis for axis in range(len(placement.factors)) if axis not in placement.ep)
        groups = np.argsort(placement.ranks(others), kind="stable").reshape(-1, placement.size(placement.ep))
        prices = self.network.gather(np.take(devices, groups) if devices else groups, all_to_all=True)
        return replicas.with_ep(link(*prices.max(axis=0)))


class RouteCosts:
    """The cheapest route through a config's buckets, and what dispatch needs to know of each."""

    def __init__(self, costs: CostModel, buckets: Sequence[Bucket]) -> None:
        self.cost_model = costs
        self.route = choose_route(costs.switches, buckets, costs.home_follows_stages)
        self.pairs = costs.shape.pairs
        self.rows: dict[Bucket, dict[RowShape, RowSeconds]] = {}
        self.pipelines: dict[Bucket, list[StagedCosts]] = {}  # of the buckets whose stages have their own programs
        self.shapes: dict[Bucket, dict[RowShape, StageCosts]] = {}  # of the others
        self.stages: dict[Bucket, StageCosts] = {}  # of their full rows
        self.edges: dict[Bucket, EdgeSavings] = {}  # of those that can run edge rounds
        for bucket, placement in self.route.placements.items():
            if isinstance(placement, Placement):
                self._price_shared(bucket, placement)
            else:
                self.pipelines[bucket] = costs.pipelines(bucket)
                self.rows[bucket] = {RowShape(1, bucket.row_tokens, 1): mean_row_seconds(self.pipelines[bucket])}

    def _price_shared(self, bucket: Bucket, placement: Placement) -> None:
        costs = self.cost_model
        shapes = self.shapes[bucket] = costs.by_shape(bucket, placement)
        layers = np.array(bucket.strategy.virtual_stages)
        self.stages[bucket] = next(iter(shapes.values()))
        self.rows[bucket] = {shape: RowSeconds.of(stages, layers) for shape, stages in shapes.items()}
        if bucket.overlap_home and self.route.streamed(placement):
            row = shapes[own_row(shapes)]
            self.edges[bucket] = edge_savings(self.route, placement, row, costs.switches, costs.network)

    def switch_seconds(self, buckets: Collection[Bucket]) -> float:
        """Of moving weights and gradients, in a step that runs these buckets."""
        stops = [placement for bucket, placement in self.route.placements.items() if bucket in buckets]
        return self.cost_model.switches.seconds(self.route.home, stops)
