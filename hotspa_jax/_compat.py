"""Every private name of JAX and Python that the package needs. None has a public twin.

Each is imported when it is first used, so a release that moves one breaks only what needs it.
"""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def compile_cache_in(entries: Any, writes: Callable[[Any], bool] | None) -> Iterator[None]:
    """Have JAX keep its compilation cache in `entries`, which has `get` and `put`, unless that is None.

    JAX lets only process 0 write. Here another does too, where `writes` is given and says so of a program's devices.
    """
    from jax._src import compilation_cache, compiler

    compile_and_write = compiler._compile_and_write_cache
    file_cache = compilation_cache.get_file_cache

    def on_any_process(*arguments: Any, **named: Any) -> Any:
        executable = compile_and_write(*arguments, **named)
        given = inspect.signature(compile_and_write).bind(*arguments, **named).arguments
        may_write = distributed_state().process_id and not given["host_callbacks"]
        if may_write and writes and writes(given["executable_devices"]):
            key, name, backend = given["cache_key"], given["module_name"], given["backend"]
            try:
                compilation_cache.put_executable_and_time(key, name, executable, backend, 0)
            except Exception as error:  # as for process 0, it costs only a compilation
                warnings.warn(f"cannot write {name} to the compilation cache: {error}", stacklevel=1)
        return executable

    compiler._compile_and_write_cache = on_any_process
    if entries is not None:
        compilation_cache.get_file_cache = lambda path: (entries, path)
    try:
        yield
    finally:
        compiler._compile_and_write_cache = compile_and_write
        compilation_cache.get_file_cache = file_cache


def before_threads_end(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but while thread pools still take work."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
