"""The supervisor, over workers that stand in for training."""

import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from tests.launch.jobs import HOTSPA, IDLE, finish, run, start, supervised, survivors, wait_for, worker_ids
from tests.oracle import write_config


def test_a_warning_appears_once_and_standard_output_is_process_zeros():
    script = "import os, sys; print('I am', os.environ['HOTSPA_PROCESS_ID']); print('careful', file=sys.stderr)"
    result = run(*supervised(script, 3))
    assert (result.returncode, result.stdout) == (0, "I am 0\n")
    assert sorted(result.stderr.splitlines()) == ["I am 1", "I am 2", "careful"]


def test_the_first_failure_is_shown_and_ends_the_rest(tmp_path):
    script = f"import os\nif os.environ['HOTSPA_PROCESS_ID'] == '1': raise SystemExit('the cause')\n{IDLE}"
    result = run(*supervised(script, 3))
    assert result.returncode == 1
    assert result.stderr == "the cause\nprocess 1 on this machine exited with status 1, which ends the job\n"
    assert not survivors(tmp_path) and not list(tmp_path.glob("saving-*"))


def test_a_killed_worker_ends_the_rest(tmp_path):
    job = start(*supervised(IDLE, 2))
    os.kill(worker_ids(2)[1], signal.SIGKILL)
    result = finish(job)
    assert result.returncode == 137 and "process 1 on this machine died of signal 9" in result.stderr
    assert not survivors(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_every_worker_save(number, tmp_path):
    job = start(*supervised(IDLE, 2))
    worker_ids(2)
    os.killpg(job.pid, number)  # as a terminal does
    assert finish(job).returncode == 0
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_a_hang_up_lets_every_worker_save_though_nothing_can_be_shown(tmp_path):
    job = start(*supervised(f"import sys; print('careful', file=sys.stderr)\n{IDLE}", 2), SAVE_SECONDS=3)
    job.stderr.close()
    worker_ids(2)
    job.send_signal(signal.SIGHUP)
    with job.stdout:
        assert job.wait(60) == 0
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    job = start(*supervised(IDLE, 2), SAVE_SECONDS=300)
    worker_ids(2)
    job.send_signal(signal.SIGINT)
    wait_for(Path("saving-1").exists)
    job.send_signal(signal.SIGINT)
    assert finish(job, timeout=60).returncode == 130
    assert not survivors(tmp_path)


@pytest.mark.parametrize("victim", ["supervisor", "agent"])
def test_kill_9_leaves_no_orphans(victim, tmp_path):
    job = start(*supervised(IDLE, 2))
    workers = worker_ids(2)
    (agent,) = set(survivors(tmp_path)) - {job.pid, *workers}
    os.kill(job.pid if victim == "supervisor" else agent, signal.SIGKILL)
    assert finish(job, timeout=60).returncode != 0
    wait_for(lambda: not survivors(tmp_path))


def assert_refused(result, message):
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_bad_config_is_refused_before_any_host_is_asked(tmp_path):
    config = write_config(tmp_path, 1, [{"max_len": 256}])
    assert_refused(run(*HOTSPA, "launch", "steps=2", "--hostfile", "none", "--config", config, "seed=-1"), "seed")


def test_a_coordinator_with_a_port_is_refused(tmp_path):
    config = write_config(tmp_path, 1, [{"max_len": 256}])
    assert_refused(run(*HOTSPA, "launch", "--hostfile=none", "--coordinator=a:1", "--config", config), "--port")


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs an ssh client")
def test_an_unreachable_host_is_named(tmp_path):
    config = write_config(tmp_path, 1, [{"max_len": 256}])
    Path("hosts").write_text("127.0.0.1 slots=2\n")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        result = run(*HOTSPA, "launch", "--hostfile", "hosts", "--ssh-port", port, "--config", config)
    assert_refused(result, f"cannot start on 127.0.0.1: ssh: connect to host 127.0.0.1 port {port}: Connection refused")


def test_a_port_in_use_is_named(tmp_path):
    config = write_config(tmp_path, 1, [{"max_len": 256}])
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:  # as another coordinator would
        port = taken.getsockname()[1]
        result = run(*HOTSPA, "launch", "--processes", 2, "--port", port, "--config", config)
    assert_refused(result, f"cannot listen on port {port} of 127.0.0.1: Address already in use")
    assert not survivors(tmp_path)
