"""Which devices share a host."""

import functools
import hashlib
import socket
from collections.abc import Hashable, Iterable, Sequence

import jax
import numpy as np

from hotspa_jax.reshard.transfers import Hosts


def find_hosts(devices: Sequence[jax.Device]) -> Hosts:
    """Each device's host. Where the devices span processes, every process must make the first call."""
    if len({device.process_index for device in devices}) <= 1:
        return (0,) * len(devices)
    return number_hosts(_host_of_process()[device.process_index] for device in devices)


def number_hosts(labels: Iterable[Hashable]) -> Hosts:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


@functools.cache
def _host_of_process() -> list[bytes]:
    # A process is not a host: launchers often start one for each GPU.
    from jax.experimental import multihost_utils

    name = np.frombuffer(hashlib.sha256(socket.gethostname().encode()).digest(), np.uint8)
    with jax.set_mesh(None):
        return [row.tobytes() for row in multihost_utils.process_allgather(name)]
