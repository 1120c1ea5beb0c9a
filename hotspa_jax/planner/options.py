"""Every strategy and row size that fits a network's memory, each with a rough price."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.meshes.placement import Placement, device_factors, placements
from hotspa_jax.meshes.strategy import Bucket, Dimensions, Strategy, cut, even_chunks, row_unit, tensor_degrees
from hotspa_jax.planner.costs import Pricing, RowCost
from hotspa_jax.planner.layers import RECIPES
from hotspa_jax.planner.memory import MemoryModel

INTERLEAVES = (1, 2, 4)
LONGEST_PACKED = 16384  # rows longer than every document gain nothing past this


class Option(NamedTuple):
    bucket: Bucket  # with even stages and shares, and documents as long as its rows
    placement: Placement  # the default one
    most_layers: int  # that a stage has room for
    cost: RowCost
    moving: float  # seconds from the home layout and back


def row_sizes(max_len: int) -> list[int]:
    """Powers of two and the sizes halfway between, down to max_len / 64 and to the kernels' block; and max_len."""
    sizes = {base << n for base in (2, 3) for n in range(24)}
    longest = max(max_len, min(8 * max_len, LONGEST_PACKED))
    return sorted({max_len} | {size for size in sizes if max(max_len / 64, 128) <= size <= longest and not size % 128})


def strategies(model: Dimensions, devices: int, in_a_node: int) -> Iterator[Strategy]:
    """With no recompute. Tensor shards span at most two nodes."""
    divisors, layers = [n for n in range(1, devices + 1) if devices % n == 0], model.num_hidden_layers
    shards = [tp for tp in tensor_degrees(model) if tp <= 2 * in_a_node]
    for tp, pp, cp, fsdp in itertools.product(shards, divisors, divisors, divisors):
        dp, rest = divmod(devices, tp * pp * cp * fsdp)
        for interleave in INTERLEAVES if pp > 1 else (1,):
            if not rest and pp * interleave <= layers:
                yield Strategy(dp, tp, pp, cp, fsdp, "none", even_chunks(layers, pp, interleave), (1.0,) * dp)


def buckets_of(strategy: Strategy, sizes: Sequence[int]) -> Iterator[Bucket]:
    """Leaves out rows that would give a GPU only a few tokens, but never the longest."""
    unit = row_unit(strategy.tp, strategy.cp)
    for size in sizes:
        if size >= 64 * strategy.cp or size == sizes[-1]:
            yield Bucket(size, -(-size // unit) * unit, strategy)


def find_options(pricing: Pricing, memory: MemoryModel, room: float, sizes: Sequence[int]) -> list[Option]:
    """Each with the least recompute that fits it into `room` bytes."""
    options, factors = [], device_factors(pricing.network.hosts)
    for strategy in strategies(pricing.model, memory.devices, max(node.gpus for node in pricing.network.nodes)):
        placement, remats = placements(factors, strategy)[0], list(RECIPES)  # the least recompute first
        moving = _moving(pricing, placement)
        for bucket in buckets_of(strategy, sizes):
            while remats and memory.of(bucket := with_strategy(bucket, remat=remats[0])).peak > room:
                del remats[0]
            if not remats:
                break
            rows, most = pricing.rows(placement, remats[0], bucket.row_tokens), _most_layers(bucket, memory, room)
            chunks = cut(rows.spread(len(strategy.chunks), most), len(strategy.chunks))
            options.append(Option(bucket, placement, most, RowCost.of(rows, chunks), moving))
    return options


def with_strategy(bucket: Bucket, **changes: object) -> Bucket:
    return dataclasses.replace(bucket, strategy=dataclasses.replace(bucket.strategy, **changes))  # type: ignore[arg-type]


def _most_layers(bucket: Bucket, memory: MemoryModel, room: float) -> int:
    chunks = bucket.strategy.chunks
    even, layers = sum(chunk[0] for chunk in chunks), sum(map(sum, chunks))
    counts = range(even + 1, layers - len(chunks) * (bucket.strategy.pp - 1) + 1)
    return even + bisect.bisect_right(counts, room, key=lambda most: memory.of(bucket, most).peak)


def _moving(pricing: Pricing, placement: Placement) -> float:
    """Each GPU lacks what its replicas hold at home, and each node what those on other nodes do."""
    hosts, split = np.array(pricing.network.hosts), placement.tp + placement.pp + placement.fsdp
    parts, own = placement.size(split), len(np.unique(placement.ranks(split)[hosts == 0]))
    lacking = len(hosts) / parts - 1, (hosts[-1] + 1) * own / parts - 1
    return pricing.moving(*(pricing.working_bytes * max(share, 0) for share in lacking))
