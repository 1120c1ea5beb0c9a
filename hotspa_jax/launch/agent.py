"""Runs one host's workers for the supervisor, and kills them as soon as the supervisor is gone.

Orders arrive on standard input and reports leave on standard error, a JSON object a line, so the same
exchange works through a pipe and through SSH. Standard output is process 0's.

    report {"port": a free one}                       the agent is up
    order  {"start": arguments, "workers": {process: its variables}}
    order  {"stop": true}                             save and exit
    order  {}                                         the supervisor is still there
    report {"process": 3, "line": "..."}              what a worker printed
    report {"process": 3, "frozen": 10}               it has been stopped, as by SIGSTOP, for that many seconds
    report {"process": 3, "status": 0}                how it ended
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from hotspa_jax.distributed.addresses import free_port

PR_SET_PDEATHSIG = 1
HEARTBEAT_SECONDS = 2  # between two of the supervisor's empty orders
FROZEN_SECONDS = 10
_reporting = threading.Lock()


def main(patience: float | None) -> None:
    """Serve until standard input ends, or has been silent for `patience` seconds, as it is over a cut link."""
    workers: dict[int, subprocess.Popen[bytes]] = {}
    frozen_since: dict[int, float] = {}

    def stop(*_: object) -> None:
        for worker in workers.values():
            worker.terminate()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    _report(port=free_port())
    try:
        for order in _orders(patience):
            if "stop" in order:
                stop()
            if "start" in order:
                for process, variables in order["workers"].items():
                    workers[int(process)] = _start(int(process), order["start"], variables)
                for process, worker in workers.items():  # only now: forking is unsafe beside threads
                    threading.Thread(target=_follow, args=(process, worker), daemon=True).start()
            # The watchdog would miss a process that is alone, or has yet to join the others.
            now = time.monotonic()
            frozen_since = {n: frozen_since.get(n, now) for n, worker in workers.items() if _is_frozen(worker)}
            for process, since in frozen_since.items():
                if now - since >= FROZEN_SECONDS:
                    _report(process=process, frozen=round(now - since))
    finally:
        for worker in workers.values():
            if worker.returncode is None:
                _kill_group(worker)
        for worker in workers.values():
            worker.wait()


def _orders(patience: float | None) -> Iterator[dict[str, Any]]:
    rest = b""
    while select.select([sys.stdin], [], [], patience)[0]:
        data = os.read(sys.stdin.fileno(), 2**16)
        if not data:
            return
        *lines, rest = (rest + data).split(b"\n")
        yield from map(json.loads, lines)


def _start(process: int, arguments: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if process else None,
        stderr=subprocess.STDOUT if process else subprocess.PIPE,
        start_new_session=True,
        preexec_fn=_die_with_parent if sys.platform == "linux" else None,
    )


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _follow(process: int, worker: subprocess.Popen[bytes]) -> None:
    """Relay a worker's output to the supervisor, and then its exit status."""

    def relay() -> None:
        for line in worker.stdout or worker.stderr or ():
            _report(process=process, line=line.decode(errors="replace").rstrip("\n"))

    output = threading.Thread(target=relay, daemon=True)
    output.start()
    status = worker.wait()
    _kill_group(worker)  # what it started would keep its pipe open
    output.join(timeout=5)
    _report(process=process, status=status)


def _is_frozen(worker: subprocess.Popen[bytes]) -> bool:
    if sys.platform == "linux" and worker.returncode is None:
        with contextlib.suppress(ChildProcessError):
            return os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _kill_group(worker: subprocess.Popen[bytes]) -> None:
    # Not SIGTERM: a worker answers that by finishing its step, for which it needs the others.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, signal.SIGKILL)


def _report(**fields: Any) -> None:
    # Through a file of its own: Python's exit waits for the lock of sys.stderr, which a cut link leaves held.
    with _reporting, contextlib.suppress(OSError), os.fdopen(sys.stderr.fileno(), "w", closefd=False) as reports:
        reports.write(json.dumps(fields) + "\n")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else None)
