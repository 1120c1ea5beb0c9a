"""Every private name of JAX and Python that the package needs. None has a public twin.

Each is imported when it is first used, so a release that moves one breaks only what needs it.
"""

import threading
from collections.abc import Callable
from typing import Any

BACKEND_LOGGER = "jax._src.xla_bridge"  # where JAX reports a plugin that did not start


def distributed_state() -> Any:
    """Its `process_id`, `num_processes` and coordinator's `client` can be read without starting a back end."""
    from jax._src.distributed import global_state

    return global_state


def backend_has_started() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def bind_gloo(address: Callable[[], str]) -> None:
    """Make the CPU back end's collectives listen at `address()`, once it starts."""
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    def cpu_client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed_state().client, hostname=address())
        return xla_bridge.make_cpu_client(gloo)

    xla_bridge.register_backend_factory("cpu", cpu_client, fail_quietly=False)


def is_torn_cache_entry(entry: bytes) -> bool:
    """Whether a file of JAX's compilation cache is cut short. One that another compressor wrote is not."""
    from jax._src.compilation_cache import compress_executable, decompress_executable

    try:
        decompress_executable(entry)
    except Exception:  # each compressor has its own
        return entry[:1] in (b"", b"\0", compress_executable(b"")[:1])
    return False


def before_threads_end(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but while thread pools still take work."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
