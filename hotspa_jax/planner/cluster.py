"""A cluster file: kinds of node and how many there are. From it, the clusters to rent and the orders to try."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from hotspa_jax.errors import InputError
from hotspa_jax.launch.hostfile import HOST
from hotspa_jax.planner.machines import CPU, NODES, Gpu, Link, Node
from hotspa_jax.planner.units import Bytes, Flops, Latency, Rate
from hotspa_jax.schema import BadKey, Section, read_yaml

MOST_GPUS = 8192
MOST_RENTALS = 1000
ALL_ORDERS = 32  # with more ways to order the nodes than this, only the likely ones are tried

Cluster = Mapping[Node, int]  # how many of each kind


class _Kind(Section):
    gpu: str
    name: Annotated[str, Field(pattern=r"^\w[\w. -]{0,39}$")] | None = None
    gpus: Annotated[int, Field(ge=1, le=256)]
    count: Annotated[int, Field(ge=1, le=MOST_GPUS)] | None = None
    hosts: tuple[str, ...] = ()
    memory: Bytes | None = None
    flops: Flops | None = None
    memory_bandwidth: Rate | None = None
    within: Rate | None = None
    between: Rate | None = None
    latency: Latency | None = None
    price_per_hour: NonNegativeFloat | None = None

    @field_validator("gpu", "name", mode="before")
    @classmethod
    def _a_number_is_a_name(cls, name: Any) -> Any:
        return str(name) if type(name) is int else name

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = [key for key in ("memory", "flops", "memory_bandwidth", "within", "between") if not getattr(self, key)]
        if needed and not self._known:
            raise BadKey("gpu", f"{self.gpu!r} is not one of {', '.join(NODES)}; for another, give {', '.join(needed)}")
        if not re.fullmatch(r"\w[\w. -]{0,39}", self.gpu):
            raise BadKey("gpu", f"should be a short name of letters, digits, spaces and dashes, but is {self.gpu!r}")
        if self.hosts and self.count not in (None, len(self.hosts)):
            raise BadKey("hosts", f"names {len(self.hosts)} hosts, but count is {self.count}")
        for host in self.hosts:
            if not HOST.fullmatch(host):
                raise BadKey("hosts", f"{host!r} is not a host name or address")
        return self

    @property
    def _known(self) -> Node | None:
        return next((node for node in (*NODES.values(), CPU) if node.name.lower() == self.gpu.lower()), None)

    def node(self) -> Node:
        known = self._known or NODES["A100"]
        flops = self.flops or known.gpu.flops
        gpu: Gpu = dataclasses.replace(
            known.gpu,
            name=known.name if self._known else self.gpu,
            flops=flops,
            fp32_flops=known.gpu.fp32_flops * flops / known.gpu.flops,
            memory=self.memory or known.gpu.memory,
            bandwidth=self.memory_bandwidth or known.gpu.bandwidth,
        )
        within = Link.within(self.within).bandwidth if self.within else known.within.bandwidth
        shared = known.between.bandwidth * self.gpus / known.gpus
        between = Link(Link.between(self.between).bandwidth if self.between else shared, known.between.latency)
        return Node(
            self.name or gpu.name,
            gpu,
            self.gpus,
            known.within._replace(bandwidth=within),
            between._replace(latency=self.latency or between.latency),
            self.price_per_hour,
            self.hosts,
        )


class _File(Section):
    nodes: Annotated[tuple[_Kind, ...], Field(min_length=1, max_length=8)]


def read_cluster(path: Path) -> Cluster:
    kinds = _File.parse(read_yaml(path, "cluster file"), str(path)).nodes
    nodes = [kind.node() for kind in kinds]
    for what, names in ("name", [n.name for n in nodes]), ("host", [host for n in nodes for host in n.addresses]):
        for name, count in collections.Counter(names).items():
            if count > 1:
                raise InputError(f"{path}: {count} entries of nodes have the {what} {name!r}; each needs its own")
    cluster = {node: kind.count or len(kind.hosts) or 1 for node, kind in zip(nodes, kinds, strict=True)}
    if gpus_of(cluster) > MOST_GPUS:
        raise InputError(f"{path}: has {gpus_of(cluster):,} GPUs, and the planner takes up to {MOST_GPUS:,}")
    return cluster


def gpus_of(cluster: Cluster) -> int:
    return sum(node.gpus * count for node, count in cluster.items())


def describe(cluster: Cluster) -> str:
    return " + ".join(f"{count} x {node.gpus} {node.name}" for node, count in cluster.items())


def in_runs(nodes: Sequence[Node]) -> str:
    return ", ".join(f"{len(list(run))} {name}" for name, run in itertools.groupby(node.name for node in nodes))


def price_of(nodes: Sequence[Node]) -> float | None:
    """For an hour."""
    prices = [node.price for node in nodes if node.price is not None]
    return sum(prices) if len(prices) == len(nodes) else None


def rentals(cluster: Cluster) -> list[Cluster]:
    """The cluster and its parts, the smallest first. Past 8 nodes of a kind, counts go 12, 16, 24, 32, and so on."""
    sizes = {*range(8), *(base << n for base in (2, 3) for n in range(13))}
    counts = [sorted({most, *(size for size in sizes if size < most)}) for most in cluster.values()]
    if (total := math.prod(map(len, counts)) - 1) > MOST_RENTALS:
        raise InputError(f"{describe(cluster)} can be rented in {total:,} ways, and the limit is {MOST_RENTALS:,}")
    parts = [{node: n for node, n in zip(cluster, choice, strict=True) if n} for choice in itertools.product(*counts)]
    return sorted(filter(None, parts), key=gpus_of)


def orders(cluster: Cluster, most: int = ALL_ORDERS) -> list[tuple[Node, ...]]:
    """Every order, if there are at most `most`. Or else each kind side by side, starting anywhere, or dealt evenly."""
    every = list(itertools.islice(_permutations(dict(cluster)), most + 1))
    if len(every) <= most:
        return every
    row = [node for node, count in cluster.items() for _ in range(count)]
    places = [(n + 0.5) / count for count in cluster.values() for n in range(count)]
    dealt = [row[n] for n in sorted(range(len(row)), key=places.__getitem__)]
    starts = {*itertools.accumulate(cluster.values()), *range(0, len(row), -(-len(row) // max(most // 2 - 2, 1)))}
    turned = [row[start:] + row[:start] for start in sorted(starts)]
    return list(dict.fromkeys(tuple(way) for order in [*turned, dealt] for way in (order, order[::-1])))


def _permutations(left: dict[Node, int]) -> Iterator[tuple[Node, ...]]:
    """Each distinct order once, by choosing the places of one kind after another."""
    node, *others = left
    total = sum(left.values())
    for places in itertools.combinations(range(total), left[node]):
        for rest in _permutations({kind: left[kind] for kind in others}) if others else [()]:
            chosen, remaining = set(places), iter(rest)
            yield tuple(node if place in chosen else next(remaining) for place in range(total))


def hostfile(nodes: Sequence[Node]) -> str:
    """The nodes in this order. A kind without `hosts` gets names to replace."""
    taken: collections.Counter[Node] = collections.Counter()
    lines = []
    for node in nodes:
        names = node.addresses or {taken[node]: f"{node.name.lower().replace(' ', '-')}-{taken[node]}"}
        lines.append(f"{names[taken[node]]} slots={node.gpus}  # {node.name}\n")
        taken[node] += 1
    return "".join(lines)
