"""Makes SIGTERM a clean stop while `hotspa train` starts up, when there is nothing to save and much to wait for."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from hotspa_jax.console import BestEffort, say
from hotspa_jax.distributed import peers, stop

POLL_SECONDS = 0.5
LINGER_SECONDS = 2.0  # for all to hear of the stop before their connections break
KEY = "hotspa/early-stop/"


@contextlib.contextmanager
def stopping_early(status: int) -> Iterator[None]:
    """In this block SIGTERM makes all of the job's processes exit with `status`, until `stop_requests` takes over.

    A thread does it, since Python's handlers wait for the main thread, which may be waiting for other processes.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    stop.has_stepped.clear()
    with contextlib.ExitStack() as undo:
        signals, wake_up = os.pipe()
        undo.callback(os.close, signals)
        os.set_blocking(wake_up, False)
        watcher = threading.Thread(target=_watch, args=(signals, status), name="early stop", daemon=True)
        watcher.start()
        undo.callback(watcher.join, LINGER_SECONDS)  # it may be asking a process 0 that is gone
        undo.callback(os.close, wake_up)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False))
        undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _leave_to_the_watcher))
        yield


def _leave_to_the_watcher(*_: object) -> None:
    """Hold the main thread, which should start nothing more. After a step the process is ending anyway."""
    if not stop.has_stepped.is_set():
        time.sleep(4 * LINGER_SECONDS)


def _watch(signals: int, status: int) -> None:
    """Until the first step has ended, or the pipe of signals is closed."""
    while not stop.has_stepped.is_set():
        if select.select([signals], [], [], POLL_SECONDS)[0]:
            numbers = os.read(signals, 64)
            if not numbers or stop.has_stepped.is_set():
                return
            if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is _leave_to_the_watcher:
                _exit(status)
        if _is_asked_elsewhere():
            _exit(status)


def _is_asked_elsewhere() -> bool:
    with contextlib.suppress(RuntimeError):  # the job is failing, which others report
        return _has_joined() and peers.is_flagged(KEY)
    return False


def _has_joined() -> bool:
    return peers.has_joined.is_set() and peers.is_connected()


def _exit(status: int) -> NoReturn:
    try:
        say("stopped during start-up; run again to go on")
        BestEffort(sys.stdout).flush()
        if _has_joined():
            threading.Thread(target=peers.flag, args=(KEY,), daemon=True).start()  # process 0 may not answer
            time.sleep(LINGER_SECONDS * (2 if peers.rank() == 0 else 1))
    finally:
        os._exit(status)
