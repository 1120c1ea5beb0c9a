import contextlib
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import optax
import pytest

from hotspa_jax import Trainer, cli
from hotspa_jax.errors import RunError
from tests import tiny


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def test_a_signal_stops_in_the_second_epoch_and_the_batches_go_on(fresh, unbroken, monkeypatch):
    signals = {3: signal.SIGTERM, 5: signal.SIGINT}
    handlers = [signal.getsignal(number) for number in signals.values()]
    step = Trainer.step

    def signalled_step(self):
        if number := signals.get(self.steps_done + 1):
            signal.raise_signal(number)
        return step(self)

    monkeypatch.setattr(Trainer, "step", signalled_step)
    for stop in signals:
        trainer = Trainer(tiny.config(fresh, {"steps": 8}))
        trainer.fit()
        assert (trainer.steps_done, tiny.checkpoints(fresh)[-1]) == (stop, f"step-{stop:08}")
        assert [signal.getsignal(number) for number in signals.values()] == handlers
    with ThreadPoolExecutor() as pool:  # the stopped trainer takes its folder back, off the main thread
        pool.submit(trainer.fit).result()
    assert tiny.results(fresh) == unbroken


@pytest.mark.parametrize(("ends", "number"), [(os.pipe, signal.SIGINT), (pty.openpty, signal.SIGHUP)])
def test_a_stop_saves_though_its_output_is_gone(stored, monkeypatch, ends, number):
    (far, near), step = ends(), Trainer.step

    def step_and_lose_the_output(self):
        os.close(far)
        signal.raise_signal(number)
        return step(self)

    monkeypatch.setattr(Trainer, "step", step_and_lose_the_output)
    hang_up = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        # Closing raises if text is left in the buffer, which at Python's exit would change the status.
        with os.fdopen(near, "w") as output, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            assert cli.main(["train", *tiny.arguments(stored, {"steps": 8})[2:]]) == 0
            assert cli.main(["train", "--config", str(stored / "missing.yaml")]) == 2
    finally:
        signal.signal(signal.SIGHUP, hang_up)
    assert tiny.checkpoints(stored)[-1] == "step-00000005"


def test_the_stop_status_is_only_for_an_unfinished_run(stored, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: (signal.raise_signal(signal.SIGTERM), step(self))[1])
    command = ["train", "--stop-status=75", *tiny.arguments(stored, {"steps": 6})[2:]]
    assert [cli.main(command) for _ in range(3)] == [75, 0, 0]


def test_non_finite_gradients_in_a_row_stop_the_job(fresh, caplog):
    trainer = Trainer(tiny.config(fresh, {"steps": 9, "optimizer.max_skipped": 3}), optax.scale(float("inf")))
    with pytest.raises(RunError, match=r"step 4: .* 3 steps in a row \(optimizer.max_skipped\)"):
        trainer.fit()
    assert [step["skipped"] for step in tiny.metrics(fresh)] == [False, True, True, True]
    assert caplog.text.count("its gradient is not finite") == 3


def test_a_full_disk_leaves_the_only_checkpoint_whole(stored, unbroken, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        folder = shutil.copytree(stored, disk / "run")
        shutil.rmtree(folder / "checkpoints/step-00000002")
        config = tiny.config(folder, {"steps": 6, "checkpoint.keep": 1})
        trainer = Trainer(config)
        trainer.step()
        for room in (0, 3, 8):  # pages: each fails at another file
            (disk / "filler").write_bytes(b"")
            (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room * 4096))
            with pytest.raises(RunError, match=r"step-00000005: No space left on device; .* from step 4"):
                trainer.save()
            assert tiny.checkpoints(folder) == ["step-00000004"]
        trainer.close()
        (disk / "filler").unlink()
        Trainer(config).fit()
        assert (tiny.results(folder), tiny.checkpoints(folder)) == (unbroken[:6], ["step-00000006"])
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_writes_that_fail_show_no_traceback(stored):
    profiles = {"trace_steps": [5, 6], "memory_steps": [5]}
    command = [
        "prlimit",
        "--fsize=5000",
        sys.executable,
        "-B",
        *tiny.arguments(stored, {"steps": 8, "profile": profiles}),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "cannot write the profile" in done.stderr
    assert done.stderr.endswith("step-00000006: File too large; the run will resume from step 4\n")


def test_a_second_ctrl_c_exits_at_once():
    script = """if True:
        from signal import SIGINT, raise_signal
        from hotspa_jax.distributed.stop import stop_requests
        with stop_requests() as told:
            raise_signal(SIGINT)
            print(told(), flush=True)
            raise_signal(SIGINT)
    """
    done = python("-c", script)
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "True\n")
    assert done.stderr.strip() == "stopping after this step and a checkpoint; Ctrl-C again exits at once"


def test_a_save_in_flight_ends_before_python_does(stored):
    script = f"""if True:
        import logging
        from hotspa_jax import Trainer
        from tests import tiny
        trainer = Trainer(tiny.config({str(stored)!r}, {{"steps": 8, "checkpoint.every": 5, "optimizer.eps": 0.01}}))
        assert not logging.root.handlers
        trainer.step()
    """
    done = python("-c", script)
    assert done.stderr == "resuming with the weights of step 4, though optimizer.eps was 1e-08 and is now 0.01\n"
    assert tiny.checkpoints(stored) == ["step-00000004", "step-00000005"]


def complaints(errors):
    """All but the warning that follows a kill before the first checkpoint."""
    return [line for line in errors.splitlines() if "the run starts over" not in line]


@pytest.mark.slow
def test_kill_9_at_random_moments(tmp_path):
    kills, draw = int(os.environ.get("HOTSPA_TEST_KILLS", "3")), random.Random(4)
    steps, folder = 8 * kills, tmp_path / "killed"
    command = [sys.executable, "-u", *tiny.arguments(folder, {"steps": steps, "checkpoint.every": 1})]
    killed = torn = 0
    for _ in range(kills):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
            # Some kills land among the compilations, and the rest among the steps and saves.
            early = draw.random() < 0.25
            lines = (line for line in job.stdout if line.startswith("devices" if early else "step"))
            for _ in range(1 if early else draw.randint(1, 4)):
                next(lines, None)
            time.sleep(draw.uniform(0, 3 if early else 0.2))
            job.kill()
            assert not complaints(job.communicate()[1])
        killed += job.returncode == -signal.SIGKILL
        with contextlib.suppress(FileNotFoundError):
            torn += any("partial" in name for name in tiny.checkpoints(folder))
    print(f"{killed} kills, {torn} during a save")
    assert killed
    done = python(*command[1:])
    assert (done.returncode, complaints(done.stderr)) == (0, [])
    Trainer(tiny.config(tmp_path / "unbroken", {"steps": steps, "checkpoint.every": steps})).fit()
    assert tiny.results(folder) == tiny.results(tmp_path / "unbroken")
