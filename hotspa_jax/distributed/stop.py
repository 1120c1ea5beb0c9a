"""Turns SIGTERM, Ctrl-C and a hang-up into a request to stop, on which all processes act after the same step."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hotspa_jax.distributed import peers

_polls = itertools.count()
has_stepped = threading.Event()  # all processes have ended a step inside `stop_requests`


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that every process calls after each step: has any of them been told to stop?

    The preemption service of `jax.distributed` would not do alone: it misses Ctrl-C, and stops a step later.
    """
    asked = False

    def ask(number: int, _: Any) -> None:
        nonlocal asked
        asked = True
        if number == signal.SIGINT:
            # The system's own handler ends even a process that is stuck outside Python. But spare a notebook.
            signal.signal(number, signal.default_int_handler if hasattr(sys, "ps1") else signal.SIG_DFL)
            if peers.rank() == 0:
                with contextlib.suppress(OSError):  # not `print`, which the signal may have interrupted
                    os.write(2, b"\nstopping after this step and a checkpoint; Ctrl-C again exits at once\n")

    def told_to_stop() -> bool:
        told = peers.exchange(_preempted() or asked or None)
        has_stepped.set()
        return bool(told)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup the run goes on
        numbers.append(signal.SIGHUP)
    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, ask) for number in numbers if may_handle}
    try:
        yield told_to_stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _preempted() -> bool:
    """Whether the service took a SIGTERM: one that came during start-up, or to a job off the main thread."""
    from jax.experimental import multihost_utils

    try:
        return multihost_utils.reached_preemption_sync_point(next(_polls))
    except RuntimeError:  # it is turned off
        return False
