"""`hotspa launch --restarts`: first over workers that stand in for training, and then with real ones."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from hotspa_jax import InputError, Trainer, cli, storage
from hotspa_jax.checkpoint.folder import FolderLock
from hotspa_jax.checkpoint.starts import read_starts
from hotspa_jax.distributed import restarts
from hotspa_jax.distributed.addresses import free_port
from hotspa_jax.launch import supervisor
from hotspa_jax.launch.hostfile import read_hostfile
from hotspa_jax.launch.sites import AGENT, Site, local_site
from hotspa_jax.launch.supervisor import supervise
from tests import tiny
from tests.launch.jobs import HOTSPA, finish, start, survivors, wait_for
from tests.step.test_home import STAGES, THREE_LAYERS

# Notes its start, and once all of the job's processes have, process 0 does what its plan says for that start.
WORKER = """
import json, os, signal, sys, time
from pathlib import Path
env = os.environ
failures = json.loads(env["HOTSPA_FAILURES"])
note = [env.get("NAME"), env["HOTSPA_OTHER_HOSTS"], [cause for _, cause in failures]]
Path(f"start-{len(failures)}-{env['HOTSPA_PROCESS_ID']}").write_text(json.dumps(note))
if env["HOTSPA_PROCESS_ID"] == "0":
    while sum(1 for n in Path().glob(f"start-{len(failures)}-*") if n.read_text()) < int(env["HOTSPA_PROCESSES"]):
        time.sleep(0.01)
    exec(sys.argv[1 + len(failures)])
"""
KILL = "os.kill(os.getpid(), 9)"
NEVER_CONFIRMS = Site("b", "127.0.0.1", ("sh", "-c", '"$@"; exit 255', "sh", sys.executable, *AGENT), 1, {})


def launch(*plan, sites=None, most=3):
    return supervise(sites or [local_site(1)], ["-c", WORKER, *plan], restarts=most)


def starts():
    """For each, what its processes noted."""
    numbers = sorted({path.name.split("-")[1] for path in Path().glob("start-*")})
    return [[json.loads(path.read_text()) for path in sorted(Path().glob(f"start-{n}-*"))] for n in numbers]


def host(name, is_spare=False):
    """It answers unless there is a file NAME.down."""
    script = f'if [ -e {name}.down ]; then echo no route >&2; exit 255; fi; exec "$@"'
    return Site(name, "127.0.0.1", ("sh", "-c", script, "sh", sys.executable, *AGENT), 1, {"NAME": name}, is_spare)


def test_each_kind_of_failure_is_retried_and_errors_in_a_row_wait_longer(monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "PAUSE_SECONDS", (0, 0.01, 0.02))
    outage = "sys.exit('error: the store cannot be reached')"
    hang = "print('error: the job hangs at step 3', file=sys.stderr, flush=True); time.sleep(60)"
    assert launch(KILL, outage, outage, hang, f"sys.exit({restarts.STOPPED})", "", most=5) == 0
    assert starts()[-1][0][2] == [
        "process 0 on this machine died of signal 9 (Killed)",
        *["process 0 on this machine: the store cannot be reached"] * 2,
        "the job hangs at step 3",
        "a signal to one of its processes stopped the job",
    ]
    said = [line for line in capfd.readouterr().err.splitlines() if line.startswith("restart")]
    assert said[:4] == ["restart 1 of 5", "restart 2 of 5", "restart 3 of 5, in 0.01 s", "restart 4 of 5"]


@pytest.mark.parametrize(("own", "status"), [(restarts.BAD_INPUT, 2), (restarts.DIVERGED, 1)])
def test_bad_input_and_divergence_are_not_retried(own, status):
    assert launch(f"sys.exit({own})", "") == status
    assert len(starts()) == 1


def test_the_restarts_run_out(capfd):
    assert launch(KILL, KILL, "", most=1) == 137
    assert len(starts()) == 2 and "error: giving up after 1 restart: process 0" in capfd.readouterr().err


@pytest.mark.parametrize("caught", ["", "signal.signal(15, lambda *_: sys.exit(1)); "])
def test_nothing_restarts_after_a_signal_to_the_launcher(caught):
    status = launch(f"{caught}os.kill({os.getpid()}, 15); time.sleep(60)", "")
    assert (status, len(starts())) == (1 if caught else 0, 1)


@pytest.mark.slow
def test_a_lone_frozen_process_is_replaced():
    assert launch("os.kill(os.getpid(), signal.SIGSTOP)", "") == 0
    assert starts()[1][0][2] == ["process 0 on this machine was frozen"]


def test_a_spare_takes_a_place_a_host_is_left_out_and_one_comes_back(capfd):
    lose_a = "Path('a.down').touch(); os.kill(os.getppid(), 9); time.sleep(60)"
    plan = lose_a, f"Path('b.down').touch(); {KILL}", f"Path('b.down').unlink(); {KILL}", ""
    assert launch(*plan, sites=[host("a"), host("c", is_spare=True), host("b")]) == 0
    assert ["".join(name for name, *_ in notes) for notes in starts()] == ["ab", "cb", "c", "cb"]
    assert [notes[0][1] for notes in starts()] == ["", "1", "1", "1"]
    said = capfd.readouterr().err
    assert "c takes the place of a" in said and "a takes the place of b: no route" in said and "leaving out a" in said


def test_a_lost_host_is_named_when_its_peer_fails_first():
    assert launch("sys.exit('error: a collective timed out')", "", sites=[host("a"), NEVER_CONFIRMS]) == 0
    assert starts()[1][0][2] == ["lost b, and process 0 on a: a collective timed out"]


def test_a_lost_host_restarts_nothing_after_a_signal_to_the_launcher():
    fails_to_stop = f"signal.signal(15, lambda *_: sys.exit(1)); os.kill({os.getpid()}, 15); time.sleep(60)"
    status = launch(fails_to_stop, "", sites=[host("a"), NEVER_CONFIRMS])
    assert (status, len(starts())) == (1, 1)


def test_the_first_start_needs_a_host_for_every_place():
    Path("a.down").touch()
    with pytest.raises(InputError, match="cannot start on a: no route"):
        launch("", sites=[host("a"), host("b")])
    assert launch("", sites=[host("a"), host("b"), host("c", is_spare=True)]) == 0
    assert [name for name, *_ in starts()[0]] == ["c", "b"]


def test_a_hostfile_marks_spares():
    path = Path("hosts")
    path.write_text("a slots=2\nb spare slots=2\n")
    assert [(host.slots, host.is_spare) for host in read_hostfile(path)] == [(2, False), (2, True)]
    for text, message in ("a spare", "names only spares"), ("a\nb\nb spare", "line 3: b is a spare on only some"):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_hostfile(path)


def test_a_restart_waits_for_the_lock_and_plans_for_its_devices_with_the_same_data(stored, unbroken, monkeypatch):
    config = tiny.config(stored, {"steps": 6, "cpu_devices": 1, "buckets": [{"max_len": 16, "tp": 2}]})
    with pytest.raises(InputError, match="tp 2 takes 2 devices"):
        Trainer(config)
    failure = restarts.Failure(1.0, "lost b")
    for name, value in restarts.variables([failure], other_hosts=True).items():
        monkeypatch.setenv(name, value)
    lock = FolderLock(stored)
    threading.Timer(1.5, lock.release).start()
    Trainer(config).fit()
    assert [loss for _, loss, _ in tiny.results(stored)] == pytest.approx([x[1] for x in unbroken[:6]], rel=1e-5)
    newest = read_starts(stored)[-1]
    assert (newest.first_step, newest.devices, newest.failures) == (5, 1, (failure,))
    fitting = tiny.config(stored, {"steps": 8, "buckets": [{"max_len": 16, "remat": "full"}]})
    assert Trainer(fitting).config.buckets == fitting.buckets


def test_divergence_can_have_a_status_of_its_own(fresh):
    settings = {"steps": 9, "optimizer.lr": 1e38, "optimizer.max_skipped": 1}
    assert cli.main(["train", "--divergence-status=70", *tiny.arguments(fresh, settings)[2:]]) == 70


@pytest.mark.slow
def test_sigterm_to_one_process_during_start_up_stops_both_cleanly(tmp_path):
    script = """
import os, sys, time
from hotspa_jax import cli
from hotspa_jax.distributed import peers
from hotspa_jax.trainer import Trainer
Trainer._open_data = lambda *_: (peers.rank() and os.kill(os.getpid(), 15), time.sleep(600))
sys.exit(cli.main(["train", "--stop-status=9", *sys.argv[1:]]))
"""
    command = sys.executable, "-c", script, *tiny.arguments(tmp_path / "run", {"cpu_devices": 1})[2:]
    job = {"HOTSPA_PROCESSES": 2, "HOTSPA_COORDINATOR": f"127.0.0.1:{free_port()}"}
    for process in [start(*command, HOTSPA_PROCESS_ID=n, **job) for n in range(2)]:
        result = finish(process, timeout=300)
        assert (result.returncode, result.stderr) == (9, "stopped during start-up; run again to go on\n")


def test_sigterm_to_the_launcher_during_start_up_is_a_clean_stop(tmp_path):
    job = start(*HOTSPA, "launch", "--processes=2", "--restarts=1", *tiny.arguments(tmp_path / "run")[2:])
    wait_for(lambda: len(survivors(tmp_path)) == 4)  # with the agent and both workers
    job.send_signal(signal.SIGTERM)
    result = finish(job, timeout=60)
    assert result.returncode == 0 and "restart" not in result.stderr and "Traceback" not in result.stderr
    assert not survivors(tmp_path)


CACHING = """
import json, os, sys
from pathlib import Path
from hotspa_jax import cli
from hotspa_jax.checkpoint import compile_cache, tiles
from hotspa_jax.monitor.compiles import record_compiles
compile_cache.disable_cache = lambda: None  # as on GPUs
tiles.MANY_CHUNKS = 8  # so that a save cuts some tensors anew
with record_compiles() as compiles:
    assert cli.main(["train", *sys.argv[1:]]) == 0
Path(f"compiles-{os.environ['HOTSPA_PROCESS_ID']}").write_text(str(len(compiles)))
"""


@pytest.mark.exhaustive
def test_a_restart_from_a_bucket_compiles_nothing_even_on_a_stage_without_process_0(bucket, monkeypatch):
    settings = THREE_LAYERS | {
        "cpu_devices": 2,
        "buckets": STAGES,
        "model.freeze": ["embed_tokens", "k_proj"],
        "optimizer": {"name": "muon", "schedule": "wsd", "lr_scales": {"mlp": 0.5, "norm": 2}},
        "eval": {"files": str(tiny.DOCUMENTS), "every": 3},
    }
    counts = []
    for seed in range(2):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))  # no program may follow the order of a set
        assert supervise([local_site(2)], ["-c", CACHING, *tiny.arguments(bucket / "run", settings)[2:]]) == 0
        counts.append([int(Path(f"compiles-{n}").read_text()) for n in range(2)])
        storage.remove_folder(bucket / "run/checkpoints/step-00000004")
    assert all(counts[0]) and counts[1] == [0, 0]
