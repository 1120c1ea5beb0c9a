"""The coordinator's address, and the checks that turn a network's faults into messages."""

import ipaddress
import os
import re
import socket
import time
from typing import NamedTuple, Self

from hotspa_jax.distributed.restarts import earlier_failures
from hotspa_jax.errors import InputError, RunError

LOOPBACK = "127.0.0.1"
# A name or an IP address, after an optional user. Neither can start with a dash, which ssh would read as an option.
HOST = re.compile(r"(?:(?P<user>\w[\w.-]*)@)?(?P<address>\w[\w.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*)", re.A)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, where: str) -> Self:
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"{where}: should be HOST:PORT, as in 10.0.0.1:29500, but is {text!r}")
        return cls(LOOPBACK if host == "localhost" else host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    """Judge by the spelling alone: Debian resolves a machine's own name to loopback, yet others reach it by that."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_this_machine(host: str) -> bool:
    """Whether a name or address is one of this machine's own."""
    if is_loopback(host) or host == socket.gethostname():
        return True
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(target)
            bound = Address(*probe.getsockname()[:2])
            # With ip_nonlocal_bind set any address can be bound, but only an own one is its own route's source.
            return is_loopback(bound.host) or own_address(bound) == bound.host
    except (OSError, UnicodeError):  # such as an alias that only ssh knows
        return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def check_free(address: Address) -> None:
    """Refuse a port that is in use: gRPC would crash, or silently share it with another job's coordinator."""
    host = address.host if is_loopback(address.host) else ""
    try:
        socket.create_server((host, address.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        kind = RunError if earlier_failures() else InputError  # what has worked before may be taken only briefly
        raise kind(f"cannot listen on port {address.port} of {address.host}: {reason}") from None


def await_listener(address: Address, seconds: float) -> None:
    """Return once the coordinator is up. JAX would wait too, but then abort with a stack dump."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection(address, timeout=10).close()
        except OSError as error:
            if time.monotonic() > deadline:
                reason = error.strerror or error
                # Not bad input: its host may still be waiting to be scheduled, and another try may find it.
                raise RunError(f"cannot reach process 0 at {address} after {seconds} s: {reason}") from None
        time.sleep(0.2)


def own_address(toward: Address) -> str:
    """This host's address on the network that leads to `toward`."""
    family, kind, _, _, target = socket.getaddrinfo(*toward, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # only looks up the route
        return probe.getsockname()[0]
