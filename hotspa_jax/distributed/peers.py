"""How the processes of a job agree. Every process makes the same calls in the same order.

Messages go through `jax.distributed`'s coordinator, not the devices: that compiles nothing, works from any
thread, and can wait for days. A dead process is noticed by its heartbeat, not by a timeout here.
"""

import collections
import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from hotspa_jax._compat import distributed_state
from hotspa_jax.errors import InputError, RunError

FOREVER_MS = 2**31 - 1
_rounds: collections.Counter[str] = collections.Counter()
has_joined = threading.Event()  # for other threads: a client exists before it has connected


def rank() -> int:
    """This process's number. Unlike `jax.process_index()`, it does not start the back end."""
    return distributed_state().process_id


def count() -> int:
    return distributed_state().num_processes or 1


def is_connected() -> bool:
    return distributed_state().client is not None


def exchange_count() -> int:
    """How many exchanges of the main channel this process has come to."""
    return _rounds["main"]


def post(board: str, message: Any) -> dict[int, Any]:
    """Replace this process's JSON message on `board`, and return others' newest by rank. This waits for none of them.

    Process 0 gets all the others', and they get only its own, so the traffic grows no faster than the job.
    """
    if (client := distributed_state().client) is None:
        return {}
    own = "leader" if rank() == 0 else "followers"
    read = "followers" if rank() == 0 else "leader"
    client.key_value_set(f"hotspa/{board}/{own}/{rank()}", json.dumps(message), allow_overwrite=True)
    return _by_rank(client.key_value_dir_get(f"hotspa/{board}/{read}/"))


def flag(key: str) -> None:
    """Tell the others, without waiting for them. `key` ends with a slash."""
    distributed_state().client.key_value_set(f"{key}{rank()}", "", allow_overwrite=True)


def is_flagged(key: str) -> bool:
    return bool(distributed_state().client.key_value_dir_get(key))


def exchange(message: Any = None, channel: str = "main") -> dict[int, Any]:
    """Wait for every process, and return by rank the JSON messages that are not None. One channel a thread."""
    if count() == 1:
        return {} if message is None else {0: message}
    client = distributed_state().client
    _rounds[channel] += 1
    folder = f"hotspa/{channel}/{_rounds[channel]}/"
    if message is not None:
        client.key_value_set(f"{folder}{rank()}", json.dumps(message))
    client.wait_at_barrier(f"hotspa/{channel}", FOREVER_MS)
    messages = _by_rank(client.key_value_dir_get(folder))
    if messages:  # they may be errors, on which process 0 exits and takes the coordinator along
        client.wait_at_barrier(f"hotspa/{channel}", FOREVER_MS)
    return messages


def _by_rank(entries: Iterable[tuple[str, str]]) -> dict[int, Any]:
    return dict(sorted((int(key.rpartition("/")[2]), json.loads(text)) for key, text in entries))


@contextlib.contextmanager
def together() -> Iterator[None]:
    """An error in this block on any process is raised on all. The block itself must not wait for other processes."""
    try:
        yield
    except Exception as error:
        exchange([isinstance(error, InputError), str(error) or repr(error)])
        raise
    for process, (bad_input, message) in exchange().items():
        raise (InputError if bad_input else RunError)(f"process {process}: {message}")


def from_process_0(work: Callable[[], Any]) -> Any:
    """Process 0 does the work, and all get its JSON result or its error."""
    with together():
        result = work() if rank() == 0 else None
    return exchange(result).get(0)


def require_same(values: Mapping[str, Any]) -> None:
    """Raise an InputError on every process unless all hold the same JSON `values`."""
    first = exchange(values if rank() == 0 else None)[0]
    for process, (key, theirs, ours) in exchange(next(differences(first, values), None)).items():
        raise InputError(
            f"the processes of this job differ: {key} is {theirs} on process 0, but {ours} on process {process}"
        )


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, str, str]]:
    """Each dotted key at which two JSON values differ, with both sides as text."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".removeprefix("."))
    elif old != new:
        yield key, f"{json.dumps(old):.200}", f"{json.dumps(new):.200}"
