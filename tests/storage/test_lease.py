"""One writer at a time in a bucket. Holders that are killed or frozen are processes of their own."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotspa_jax.storage import Lease, lease

HOLDER = """if True:
    import sys
    from hotspa_jax import storage
    from hotspa_jax.storage import lease
    lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = 0.2, 1.0
    folder = storage.locate(sys.argv[1])
    assert storage.Lease.take(folder / "lease", folder)
    print(flush=True)
    input()
    (folder / "file").write_text("from the first")
"""


def take(bucket):
    return Lease.take(bucket / "lease", bucket)


@contextlib.contextmanager
def holder(bucket, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", HOLDER, str(bucket)]
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


def test_of_many_at_once_one_wins(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    for _ in range(3):  # of a new folder, and then of a released one
        start = threading.Barrier(6)
        with ThreadPoolExecutor(6) as pool:
            [winner] = filter(None, pool.map(lambda _: (start.wait(), take(bucket))[1], range(6)))  # noqa: B023
        winner.release()
    assert [claim.name for claim in (bucket / "lease").iterdir() if claim.name != "clock"] == ["00000003"]


def test_a_live_holder_keeps_it_and_a_killed_one_on_this_host_needs_no_wait(bucket, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", float("inf"))
    with holder(bucket):
        assert take(bucket) is None
    take(bucket).release()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_silent_holder_elsewhere_is_replaced_and_writes_no_more(bucket, tmp_path, monkeypatch, fate):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.0)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    with holder(bucket, TMPDIR=str(tmp_path)) as first:  # as on another host, we cannot see its sign of life
        first.send_signal(fate)
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        second = take(bucket)
        (bucket / "file").write_text("from the second")
        if fate == signal.SIGSTOP:
            first.send_signal(signal.SIGCONT)
            assert f"RunError: another job has taken {bucket}" in first.communicate("\n")[1]
        second.check()
        second.release()
    assert (bucket / "file").read_text() == "from the second"
