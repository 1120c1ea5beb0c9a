"""What GPUs, nodes and their links can do: datasheet figures, and the shares of them that training reaches."""

import dataclasses
from typing import NamedTuple

GIB = 2**30
POOL = 0.9  # of a GPU's memory, for training; the rest is left to NCCL and the CUDA context
# The shares of a link's rated speed that large messages reach, and the seconds that starting one takes. Inside a
# node, Vidur's all-reduces reach 0.56 on DGX A100 and 0.77 on DGX H100. Between nodes, Sailor's sends reach 0.92.
WITHIN_SHARE, WITHIN_LATENCY = 0.7, 2.3e-5
HOPPER_LATENCY = 1.3e-5  # inside a node
BETWEEN_SHARE, BETWEEN_LATENCY = 0.9, 4e-5


class Link(NamedTuple):
    bandwidth: float  # bytes a second, as reached
    latency: float

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth

    @classmethod
    def within(cls, rated: float) -> "Link":
        return cls(WITHIN_SHARE * rated, WITHIN_LATENCY)

    @classmethod
    def between(cls, rated: float) -> "Link":
        return cls(BETWEEN_SHARE * rated, BETWEEN_LATENCY)


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    flops: float  # the peak, dense, in 16 bits
    fp32_flops: float
    memory: float
    bandwidth: float  # of its memory
    products: float = 0.8  # the share of the peak that large matrix products reach
    attention: float = 0.5  # and the attention kernels
    streaming: float = 0.8  # the share of the memory's bandwidth that everything else reaches
    launch: float = 1e-4  # the least that a layer's forward pass takes, however little it holds


@dataclasses.dataclass(frozen=True)
class Node:
    name: str
    gpu: Gpu
    gpus: int
    within: Link  # what one GPU receives from the others in the node
    between: Link  # what the whole node receives from other nodes
    price: float | None = None  # for an hour
    addresses: tuple[str, ...] = ()  # of the nodes of this kind


def _node(gpu: Gpu, within: float, between: float, gpus: int = 8, latency: float = WITHIN_LATENCY) -> Node:
    return Node(gpu.name, gpu, gpus, Link.within(within)._replace(latency=latency), Link.between(between))


def _hopper(name: str, flops: float, gib: float, bandwidth: float) -> Gpu:
    # Triton kernels reach about a third of the peak on Hopper: they use neither wgmma's overlap nor TMA.
    # The products' share is fitted to nanotron's runs on H100s (benchmarks/cost_model.py).
    return Gpu(name, flops, flops / 14.8, gib * GIB, bandwidth, products=0.6, attention=0.35)


def _ampere(name: str) -> Gpu:
    # From Hydraulis's fits for A800s, attention from their squared terms. Streaming is Calculon's figure.
    return Gpu(name, 312e12, 19.5e12, 79 * GIB, 2.04e12, products=0.85, attention=0.7, streaming=0.9)


# Memory is what CUDA reports. The 8-GPU nodes have one InfiniBand card for each GPU. The first name that is
# found in a device's kind applies.
NODES = {
    node.name: node
    for node in [
        _node(_hopper("H100 PCIe", 756e12, 79, 2.0e12), 64e9, 200e9),
        _node(_hopper("H100 NVL", 835e12, 93, 3.9e12), 64e9, 200e9),
        _node(_hopper("H100", 989e12, 79, 3.35e12), 450e9, 400e9, latency=HOPPER_LATENCY),
        _node(_hopper("H200", 989e12, 139, 4.8e12), 450e9, 400e9, latency=HOPPER_LATENCY),
        _node(_hopper("H800", 989e12, 79, 3.35e12), 200e9, 400e9, latency=HOPPER_LATENCY),
        _node(_ampere("A100"), 300e9, 200e9),
        _node(_ampere("A800"), 200e9, 200e9),
        _node(Gpu("A10", 125e12, 31e12, 22.2 * GIB, 0.6e12, products=0.55, attention=0.4), 16e9, 12.5e9, gpus=4),
    ]
}
# As on the benchmarks' rig: each device is half a core, and each pair of them shares 1 Gbit/s.
CPU = Node(
    "CPU", Gpu("CPU", 50e9, 50e9, 4 * GIB, 4e9, attention=0.3, launch=1e-3), 2, Link(5e8, 1e-3), Link(1.12e8, 1e-3)
)


def known_node(device_kind: str) -> Node | None:
    return next((node for name, node in NODES.items() if name in device_kind), None)


def known_gpu(device_kind: str) -> Gpu | None:
    return node.gpu if (node := known_node(device_kind)) else None


def gpu_name(platform: str, device_kind: str) -> str:
    """As cluster files and profiles call it."""
    gpu = CPU.gpu if platform == "cpu" else known_gpu(device_kind)
    return gpu.name if gpu else device_kind


def resized(node: Node, gpus: int) -> Node:
    """With this many of its GPUs, and their share of its link to other nodes."""
    between = node.between._replace(bandwidth=node.between.bandwidth * gpus / node.gpus)
    return dataclasses.replace(node, gpus=gpus, between=between)


def machine_for(platform: str, device_kind: str) -> Node:
    """Dispatch needs only the ratios, so a GPU that is not listed passes for an A100."""
    return CPU if platform == "cpu" else known_node(device_kind) or NODES["A100"]
