"""What devices and their links can do."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Machine:
    flops: float  # a device's peak, dense, in 16 bits
    within: float  # bytes a second that a device receives from inside its host
    between: float  # and from other hosts
    latency: float  # seconds to start a collective
    efficiency: float = 0.55  # the share of the peak that a layer's arithmetic reaches; a guess for GPUs


# From datasheets, with one InfiniBand card for each GPU. The first name found in a device's kind applies.
GPUS = {
    "H100 PCIe": Machine(756e12, 64e9, 25e9, 2e-5),
    "H100 NVL": Machine(835e12, 64e9, 25e9, 2e-5),
    "H100": Machine(989e12, 450e9, 50e9, 2e-5),
    "H200": Machine(989e12, 450e9, 50e9, 2e-5),
    "H800": Machine(989e12, 200e9, 50e9, 2e-5),
    "A100": Machine(312e12, 300e9, 25e9, 2e-5),
    "A800": Machine(312e12, 200e9, 25e9, 2e-5),
}
# Half a core and half of a 1 Gbit/s link, as on the benchmarks' rig.
CPU = Machine(30e9, 500e6, 62e6, 1e-3, efficiency=0.8)


def known_gpu(device_kind: str) -> Machine | None:
    return next((machine for name, machine in GPUS.items() if name in device_kind), None)


def machine_for(platform: str, device_kind: str) -> Machine:
    """Dispatch needs only the ratios, so a GPU that is not listed passes for an A100."""
    return CPU if platform == "cpu" else known_gpu(device_kind) or GPUS["A100"]
