import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from hotspa_jax import InputError, Trainer
from hotspa_jax.distributed.hangs import Report, describe_hang
from tests import tiny
from tests.launch.jobs import HOTSPA, finish, start, wait_for

HOST = socket.gethostname()


@pytest.mark.parametrize(
    ("given", "seconds"), [("30min", 1800), ("90s", 90), ("1.5h", 5400), ("1h 30m", 5400), (45, 45), (None, None)]
)
def test_a_timeout_is_a_duration_that_survives_being_stored(tmp_path, given, seconds):
    config = tiny.config(tmp_path, {"watch.step_timeout": given})
    stored = config.parse(json.loads(config.model_dump_json()), "the checkpoint")
    assert config.watch.timeout_on("gpu") == stored.watch.timeout_on("cpu") == seconds


@pytest.mark.parametrize("given", [0, "0s", -1, "soon", "30 parsecs", "", True, float("inf"), [60]])
def test_what_is_no_duration_is_refused(tmp_path, given):
    with pytest.raises(InputError, match=r"watch\.step_timeout: (should be a duration .* null for none|does not take)"):
        tiny.config(tmp_path, {"watch.step_timeout": given})


def test_the_default_is_on_and_gives_cpus_longer(tmp_path):
    watch = tiny.config(tmp_path).watch
    assert watch.timeout_on("cpu") > watch.timeout_on("gpu") >= 1800


def test_a_run_resumes_under_another_timeout(stored, caplog):
    assert Trainer(tiny.config(stored, {"steps": 8, "watch.step_timeout": "2h"})).steps_done == 4
    assert not caplog.records


def test_no_process_is_blamed_without_cause():
    waiting = Report("a", 7, "waiting for the devices", progress=50, expired=1800)
    message = describe_hang({0: waiting, 1: waiting}, [], 2)
    assert "at step 7: no progress for 30min" in message and "suspect a device or the network" in message
    assert "not known which" in describe_hang({1: waiting}, [], 2)


def test_a_frozen_hosts_processes_are_not_all_listed():
    reports = {process: Report(f"host{process // 8}", 7, "logging", progress=50) for process in range(16)}
    assert "process 11 on host1 and 4 more" in describe_hang(reports, range(8, 16), 16)


@pytest.fixture
def job(tmp_path):
    """Starts `hanging.py` as each process of a job."""
    started = []

    def start_job(processes, fault, faulty, timeout):
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared = {"HOTSPA_PROCESSES": processes, "HOTSPA_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
        shared["PYTHONUNBUFFERED"] = ""
        command = sys.executable, "-m", "tests.distributed.hanging", tmp_path, fault, faulty, timeout
        started.extend(start(*command, HOTSPA_PROCESS_ID=process, **shared) for process in range(processes))
        return started

    yield start_job
    for process in started:
        process.kill()
        process.communicate()


def the_one_message(processes):
    results = [finish(process, timeout=240) for process in processes]
    errors = "".join(result.stderr for result in results)
    assert [result.returncode for result in results] == [1] * len(results), errors
    assert all("unflushed" in result.stdout for result in results)
    (message,) = errors.splitlines()
    return message


def test_a_lone_process_that_hangs_ends(job):
    message = the_one_message(job(1, "in a step", 0, "3s"))
    assert message.startswith("error: the job hangs at step 3: no progress for 3s (watch.step_timeout) while running")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "fault", "faulty", "step", "place"),
    [
        (3, "in a step", 1, 3, "while running the buckets"),
        pytest.param(2, "in an evaluation", 0, 2, "while evaluating", marks=pytest.mark.exhaustive),
        pytest.param(2, "between steps", 1, 3, "outside the Trainer's calls", marks=pytest.mark.exhaustive),
    ],
)
def test_the_process_that_hangs_is_named(job, processes, fault, faulty, step, place):
    message = the_one_message(job(processes, fault, faulty, "8s"))
    assert f"at step {step}: no progress for 8s" in message
    assert f"the others wait for process {faulty} on {HOST}, stuck {place}" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frozen", "timeout"),
    [
        pytest.param(0, "7s", marks=pytest.mark.exhaustive),
        pytest.param(0, "auto", marks=pytest.mark.exhaustive),
        (1, "auto"),
    ],
)
def test_a_frozen_process_is_named_whether_the_timeout_or_the_heartbeat_comes_first(job, frozen, timeout):
    processes = job(3, "frozen", frozen, timeout)
    message = the_one_message(processes[:frozen] + processes[frozen + 1 :])
    assert message.startswith("error: the job hangs at step 3: ")
    assert f"no answer from process {frozen} on {HOST}," in message


@pytest.mark.slow
def test_a_long_compile_an_idle_user_and_a_silent_spell_end_nothing(job, tmp_path):
    results = [finish(process, timeout=240) for process in job(2, "slow", 1, "7s")]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "written in the alarm\n"), (0, "")]
    assert len(tiny.metrics(tmp_path)) == 4


@pytest.mark.slow
def test_launch_shows_the_message_alone_and_leaves_no_process(tmp_path):
    changes = {"steps": 10**6, "cpu_devices": 1, "watch.step_timeout": "7s", "checkpoint.every": 10**6}
    launcher = start(*HOTSPA, "launch", "--processes", 2, *tiny.arguments(tmp_path, changes)[2:])
    try:
        log = tmp_path / "metrics.jsonl"
        wait_for(lambda: log.exists() and log.read_text().count("\n") > 2, 240)
        (agent,) = children(launcher.pid)
        workers = children(agent)
        os.kill(workers[1], signal.SIGSTOP)
        result = finish(launcher, timeout=120)
    finally:
        launcher.kill()
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message.startswith("error: the job hangs at step ") and f"no answer from process 1 on {HOST}" in message
    assert not any(Path(f"/proc/{worker}").exists() for worker in workers)


def children(parent):
    """In the order of their starts."""
    return list(map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()))
