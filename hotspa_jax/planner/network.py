"""Nodes in a row, and what collectives and sends cost among their GPUs."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.planner.machines import Gpu, Link, Node, resized

FREE = Link(np.inf, 0.0)


class Cell(NamedTuple):
    """The GPUs of one stage of one replica. They run in lockstep, so the slowest of them and of their links counts.

    A link here prices an all-gather, by the size of its result, and the reduce-scatter that mirrors it.
    """

    gpus: tuple[Gpu, ...]  # each kind once
    tp: Link = FREE
    cp: Link = FREE
    fsdp: Link = FREE


class Replicas(NamedTuple):
    """Replicas that have the same GPUs in each stage. Where their links differ, the slowest count."""

    members: tuple[int, ...]
    cells: tuple[Cell, ...]  # for each stage
    sends: tuple[Link, ...]  # for each GPU of each stage, to the next; the last stage's goes to the first


class Network:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = tuple(nodes)
        self._hosts = np.repeat(np.arange(len(nodes)), [node.gpus for node in nodes])
        self.hosts: tuple[int, ...] = tuple(self._hosts.tolist())
        self.gpus = tuple(dict.fromkeys(node.gpu for node in nodes))
        self._bits = np.array([1 << self.gpus.index(node.gpu) for node in nodes])[self._hosts]
        # For each GPU: seconds a byte, and latency. Between nodes a GPU has its share of the node's link.
        self._within = np.array([(1 / n.within.bandwidth, n.within.latency) for n in nodes])[self._hosts]
        self._between = np.array([(n.gpus / n.between.bandwidth, n.between.latency) for n in nodes])[self._hosts]

    @classmethod
    def of(cls, node: Node, hosts: Sequence[int]) -> "Network":
        """Nodes like `node`, each with as many of its GPUs, and as much of its link, as `hosts` gives it."""
        return cls([resized(node, gpus) for gpus in collections.Counter(hosts).values()])

    def gather(self, groups: np.ndarray, all_to_all: bool = False) -> np.ndarray:
        """groups: [..., members] of GPUs -> [..., 2]: the seconds a byte and the latency of each group's all-gather.

        It crosses between nodes once and then spreads inside each, while all other groups do the same. In an
        all-to-all with a result of the same size, each GPU's bytes cross by themselves.
        """
        spans = 1 + np.count_nonzero(np.diff(np.sort(self._hosts[groups])), axis=-1)
        local = groups.shape[-1] / spans
        inside = np.stack([(1 - 1 / local) / (spans if all_to_all else 1), local > 1], axis=-1)
        across = np.stack([(1 - 1 / spans) / (1 if all_to_all else local), np.ceil(np.log2(spans))], axis=-1)
        return inside * self._within[groups].max(axis=-2) + across * self._between[groups].max(axis=-2)

    def send(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """[..., 2]: the seconds a byte and the latency of each of these sends, when all run at once."""
        crosses = self._hosts[senders] != self._hosts[receivers]
        ends = []
        for gpus in senders, receivers:
            hosts, costs = self._hosts[gpus], self._between[gpus]
            sharing = np.bincount(hosts[crosses], minlength=len(self.nodes)) / np.bincount(self._hosts)
            costs[..., 0] *= sharing[hosts]
            ends.append(costs)
        return np.where(crosses[..., None], np.maximum(*ends), self._within[senders])

    def replicas(self, grid: np.ndarray, trading: int = 1, traded: float = 0) -> list[Replicas]:
        """grid: [dp, pp, fsdp, cp, tp] of GPUs. Sorts the replicas into kinds.

        Groups of `trading` context shards get the share `traded` of their traffic by all-to-all, and gather the rest.
        """
        dp, pp, fsdp, cp, tp = grid.shape
        context = np.zeros((dp, pp, 2))
        for axis, share in (3, traded), (4, 1 - traded):
            groups = np.moveaxis(grid.reshape(dp, pp, fsdp, trading, -1, tp), axis, -1)
            if (size := groups.shape[-1]) > 1:
                cost = self.gather(groups, all_to_all=axis == 3).reshape(dp, pp, -1, 2).max(axis=2)
                context += cost * (share * (1 - 1 / cp) / (1 - 1 / size), 1)
        costs = [self.gather(grid), context, self.gather(np.moveaxis(grid, 2, -1))]
        costs.append(self.send(grid, np.roll(grid, -1, axis=1)))
        bits = np.bitwise_or.reduce(self._bits[grid].reshape(dp, pp, -1, 1), axis=2)
        table = np.concatenate([bits, *(cost.reshape(dp, pp, -1, 2).max(axis=2) for cost in costs)], axis=2)
        kinds = collections.defaultdict(list)
        for replica, gpus in enumerate(bits):
            kinds[gpus.tobytes()].append(replica)
        return [self._replicas(members, table[members].max(axis=0).tolist()) for members in kinds.values()]

    def _replicas(self, members: list[int], stages: list[list[float]]) -> Replicas:
        cells, sends = [], []
        for bits, *costs in stages:
            *gathers, send = (link(*costs[n : n + 2]) for n in range(0, len(costs), 2))
            cells.append(Cell(tuple(gpu for n, gpu in enumerate(self.gpus) if int(bits) >> n & 1), *gathers))
            sends.append(send)
        return Replicas(tuple(members), tuple(cells), tuple(sends))


def link(seconds_a_byte: float, latency: float) -> Link:
    return Link(1 / seconds_a_byte if seconds_a_byte else np.inf, latency)
