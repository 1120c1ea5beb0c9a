"""A bucket's peak memory on one GPU, before anything is compiled. `hotspa check` gives the compiled figure."""

import dataclasses
import functools
from typing import NamedTuple

from hotspa_jax.config.data import DataConfig
from hotspa_jax.costs.shape import Shape
from hotspa_jax.meshes.lanes import micro_batches_per_call
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.meshes.strategy import Bucket, Strategy, rows_per_call
from hotspa_jax.meshes.timetable import timetable
from hotspa_jax.model.context import split_context
from hotspa_jax.model.expert_parallel import FIRST_ROUND
from hotspa_jax.model.packed import PackedRow
from hotspa_jax.model.vocabulary import LOGITS_PER_CHUNK
from hotspa_jax.primes import prime_factors

# For each trained weight of a layer, and of the embedding or the head.
OPTIMIZER_BYTES = {"adamw": (8.0, 8.0), "adamw8bit": (2.07, 2.07), "muon": (4.0, 8.0)}
# Inside a layer with experts: arrays with a row for each choice, and further bytes for each of the experts' weights.
CHOICE_COPIES = 4
EXPERT_BYTES = 3


def _room_for_choices(strategy: Strategy) -> float:
    return FIRST_ROUND if strategy.ep > 1 else 1


class Memory(NamedTuple):
    """Bytes."""

    resident: float  # master weights and optimizer state
    working: float  # the strategy's weights and gradient
    kept: float  # for the backward passes of the rows in flight
    passing: float  # inside one layer, the loss or a switch

    @property
    def peak(self) -> float:
        return sum(self)


@dataclasses.dataclass(frozen=True)
class MemoryModel:
    shape: Shape
    itemsize: int
    optimizer: str
    data: DataConfig
    devices: int

    def of(self, bucket: Bucket, layers: int | None = None, is_home: bool = False) -> Memory:
        """Of one shared program, where each GPU holds what the largest stage needs. `layers` stands in for its own.

        `is_home` says that the home layout is known to follow this bucket's.
        """
        shape = self.shape
        strategy = bucket.strategy
        layers = layers or max(strategy.layers_per_stage)
        resident = self.resident(shape.layers, True, True) / self.devices
        working = layers * self.own_layer(strategy) + self.working_tables(strategy, True, True)
        kept = self._kept(bucket, layers)
        in_switch = self.in_switch(strategy, layers)
        if self.devices == 1 or (is_home and strategy.tp * strategy.fsdp == self.devices):
            # With no replicas, it works on frozen and compressed weights where they lie. fsdp does not split tables.
            in_place = shape.frozen_bytes(self.itemsize, layers, strategy.fsdp == 1, strategy.fsdp == 1)
            in_place += self._cast(layers)
            working -= in_place / self.devices
            in_switch = 0 if in_place else in_switch
        passing = max(self.in_loss(bucket), self.in_layer(bucket), in_switch - kept, self._in_update() - working - kept)
        return Memory(resident, working, kept, passing)

    def resident(self, layers: int, is_first: bool, is_last: bool) -> float:
        """At the home of these layers and ends: master weights, the optimizer's state, and frozen weights."""
        kept = layers, is_first, is_last
        in_layers, in_tables = OPTIMIZER_BYTES[self.optimizer]
        trained = (4 + in_layers) * self.shape.trained_by(*kept)
        trained += (in_tables - in_layers) * self.shape.trained_by(0, is_first, is_last)
        return trained + self.shape.frozen_bytes(self.itemsize, *kept) + self._cast(layers)

    def _in_update(self) -> float:
        """The gradient at home and, under Muon, a device's whole matrices before and after, with one at work."""
        shape = self.shape
        if self.optimizer != "muon" or shape.adapters:
            return 0
        matrix = shape.hidden * shape.mlp / max(shape.per_token, 1)
        own = -(-shape.layers * max(shape.experts, 1) // self.devices)
        return 4 * (shape.trained_weights / self.devices + (2 * own + 2) * matrix)

    def _cast(self, layers: int) -> float:
        """The compressed copy, which lies at home for as long as a step's buckets run."""
        return self.itemsize * layers * self.shape.matrices() if self.shape.compressed else 0

    def working_layer(self, strategy: Strategy) -> float:
        """A tensor shard's weights and gradient."""
        shards = strategy.tp, strategy.ep
        return self.shape.layer_bytes(self.itemsize, *shards) + 4 * self.shape.trained(*shards)

    def own_layer(self, strategy: Strategy) -> float:
        """The part of those that a device keeps under fsdp."""
        shape = self.shape
        shards = strategy.tp, strategy.ep
        experts = shape.matrix_itemsize(self.itemsize) * shape.of_experts(*shards) + 4 * shape.trained_experts(*shards)
        return (self.working_layer(strategy) - experts) / strategy.fsdp + experts / strategy.expert_fsdp

    def working_tables(self, strategy: Strategy, is_first: bool, is_last: bool) -> float:
        """The same for the embedding and the head, as far as a stage has them."""
        shape = self.shape
        trained = [shape.trains_embedding] * is_first + [shape.trains_head] * is_last
        return sum(self.itemsize + 4 * own for own in trained[: shape.tables]) * shape.table / strategy.tp

    def kept_values(self, strategy: Strategy) -> float:
        """What a tensor shard keeps of a token for a layer's backward pass."""
        shape = self.shape
        attention, mlp = shape.values(strategy.tp)
        stream = shape.hidden / strategy.tp
        selective = shape.norm_inputs * stream + attention
        if _has_ulysses(_Heads(shape.heads, shape.kv_heads), strategy.tp, strategy.cp):
            # Attention's output is kept from before its all-to-all, and from after.
            selective += shape.heads * shape.head_size / strategy.tp
        wide = (mlp - shape.mlp / strategy.tp) * _room_for_choices(strategy)
        values = {"full": stream, "selective": selective, "none": selective + wide}
        return values[strategy.remat]

    def tokens(self, rows: int, row_tokens: int) -> float:
        """The packed rows of a call."""
        return rows * row_tokens * 4 * len(PackedRow._fields)

    def _kept(self, bucket: Bucket, layers: int) -> float:
        strategy = bucket.strategy
        rows = rows_per_call(bucket, self.data)
        micro_batches = min(micro_batches_per_call(bucket, rows), 4 * strategy.pp)
        slots = timetable(strategy.pp, strategy.interleave, micro_batches).slots
        layers_in_flight = slots * -(-layers // strategy.interleave)
        residuals = layers_in_flight * bucket.row_tokens / strategy.cp * self.kept_values(strategy) * self.itemsize
        return residuals + self.tokens(rows, bucket.row_tokens)

    def in_loss(self, bucket: Bucket) -> float:
        """The multiples, here and below, count the arrays that are alive at once."""
        tokens = bucket.row_tokens / bucket.strategy.cp
        logits = tokens * self.shape.vocab / bucket.strategy.tp
        chunk = logits / -(-logits // LOGITS_PER_CHUNK)
        return (4 + self.itemsize) * chunk + 4 * self.itemsize * tokens * self.shape.hidden

    def in_layer(self, bucket: Bucket) -> float:
        strategy = bucket.strategy
        values = 2 * sum(self.shape.values(strategy.tp)) + 4 * self.shape.hidden
        values += CHOICE_COPIES * self.shape.per_token * self.shape.hidden * _room_for_choices(strategy)
        weights = self.working_layer(strategy) / (1 if strategy.fsdp > 1 or bucket.overlap_home else 2)
        if self.shape.quantized_bytes:  # widened
            weights += self.itemsize * self.shape.matrices(strategy.tp, strategy.ep)
        weights += EXPERT_BYTES * self.shape.of_experts(strategy.tp, strategy.ep)
        return self.itemsize * bucket.row_tokens / strategy.cp * values + weights

    def in_switch(self, strategy: Strategy, layers: int, has_table: bool = True) -> float:
        """A switch holds the largest tensor twice. Where it is whole here, the other layout has at most half of it."""
        shape = self.shape
        matrix = shape.hidden * shape.mlp / strategy.fsdp
        if shape.experts:
            matrix = shape.of_experts(ep=strategy.ep) / (shape.mlp_inputs + 1) / strategy.expert_fsdp
        is_frozen = (shape.frozen_experts if shape.experts else shape.frozen) == 1
        matrix *= shape.matrix_itemsize(self.itemsize) if is_frozen else 4
        table = (4 if shape.trains_embedding or shape.trains_head else self.itemsize) * shape.table
        largest = max(layers * matrix, has_table * table) / strategy.tp
        return largest / 2 if strategy.tp * strategy.pp * strategy.fsdp * strategy.ep == 1 else largest


class _Heads(NamedTuple):
    """A shape under the names that a model gives it."""

    num_attention_heads: int
    kv_heads: int


@functools.cache
def _has_ulysses(model: _Heads, tp: int, cp: int) -> bool:
    factors = tp, *prime_factors(cp)
    placement = Placement(factors, (), tp=(0,), cp=tuple(range(1, len(factors))), fsdp=(), pp=())
    return bool(split_context(model, placement).ulysses)
