"""Kills and freezes the workers of `hotspa launch --restarts` at random, and compares the run with an unbroken one.

Each job takes an equal share of the faults. A fault comes during start-up, or within half a second of a start's first
step, when the job is saving most of the time. Linux only.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

FREEZES = 0.25  # of the faults
IN_START_UP = 0.4
PATIENCE_SECONDS = 600
CONFIG = {
    "steps": 10**6,  # the benchmark stops each job
    "precision": "fp32",
    "model": {
        "vocab_size": 32,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "optimizer": {"lr": 0.01, "schedule": "constant"},
    "buckets": [{"max_len": 16}],
    "checkpoint": {"every": 2, "keep": 2},
    "watch": {"tensorboard": False, "time_every": None, "step_timeout": "1min"},
}


class Fault(NamedTuple):
    kind: str
    in_start_up: bool
    recovery: float | None  # seconds to the end of the next step, unless another fault came first


class Job:
    """A launcher on two CPU devices."""

    def __init__(self, folder: Path, processes: int, *more: str) -> None:
        self.folder = folder
        self.processes = processes
        self.log = folder.with_suffix(".log")
        settings = f"--config={folder.parent / 'config.yaml'}", f"output_dir={folder}", f"cpu_devices={2 // processes}"
        command = [sys.executable, "-m", "hotspa_jax", "launch", f"--processes={processes}", *settings, *more]
        quick = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen(command, env=os.environ | quick, stdout=subprocess.DEVNULL, stderr=log)

    def close(self) -> None:
        self.launcher.kill()  # its agent then kills the workers
        self.launcher.wait()

    def wait_for(self, find: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := find()):
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.folder.name} has not survived:\n{self.log.read_text()[-4000:]}")
            time.sleep(0.1)
        return found

    def new_workers(self, old: list[int]) -> list[int]:
        def find() -> list[int]:
            workers = [pid for agent in children(self.launcher.pid) for pid in children(agent) if pid not in old]
            return workers if len(workers) == self.processes else []

        return self.wait_for(find)

    def first_step_after(self, moment: float) -> float:
        """When it ended."""

        def find() -> float | None:
            with contextlib.suppress(FileNotFoundError):
                newest = json.loads((self.folder / "starts.json").read_text())["starts"][-1]
                return newest["first_step_ended"] if newest["began"] > moment else None
            return None

        return self.wait_for(find)

    def results(self) -> list[tuple[int, float, float]]:
        if self.launcher.wait(PATIENCE_SECONDS):
            raise RuntimeError(f"{self.folder.name} has ended badly:\n{self.log.read_text()[-4000:]}")
        steps = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [(step["step"], step["loss"], step["grad_norm"]) for step in steps]


def children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return []


def torment(folder: Path, processes: int, count: int, seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    faults = []
    moment = time.time()
    with contextlib.closing(Job(folder, processes, f"--restarts={2 * count}")) as job:
        workers = job.new_workers([])
        start_up = job.first_step_after(moment) - moment
        in_start_up = False
        for number in range(count):
            time.sleep(draw.uniform(0, start_up if in_start_up else 0.5))
            kind = "freeze" if draw.random() < FREEZES else "kill"
            moment = time.time()
            os.kill(draw.choice(workers), signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
            workers = job.new_workers(workers)
            restarted = time.time()
            next_in_start_up = number < count - 1 and draw.random() < IN_START_UP
            recovery = None
            if not next_in_start_up:
                recovery = job.first_step_after(restarted - 0.2) - moment
                start_up = time.time() - restarted
            faults.append(Fault(kind, in_start_up, recovery))
            in_start_up = next_in_start_up
            print(f"{folder.name}: fault {number + 1} of {count}, {faults[-1]}", file=sys.stderr, flush=True)
        job.launcher.terminate()
        results = job.results()
        restarts = sum(line.startswith("restart ") for line in job.log.read_text().splitlines())
    return {"processes": processes, "faults": faults, "restarts": restarts, "results": results}


def summarize(folder: Path, processes: int, jobs: list[dict[str, Any]]) -> dict[str, Any]:
    steps = max(len(job["results"]) for job in jobs)
    settings = f"steps={steps}", f"checkpoint.every={steps}"
    with contextlib.closing(Job(folder / f"unbroken-{processes}", processes, *settings)) as unbroken:
        expected = unbroken.results()
    faults = [fault for job in jobs for fault in job["faults"]]
    summary: dict[str, Any] = {
        "jobs": len(jobs),
        "faults": len(faults),
        "in_start_up": sum(fault.in_start_up for fault in faults),
        "restarts": sum(job["restarts"] for job in jobs),
        "steps": sum(len(job["results"]) for job in jobs),
        "identical": all(job["results"] == expected[: len(job["results"])] for job in jobs),
    }
    for kind in "kill", "freeze":
        own = [fault for fault in faults if fault.kind == kind]
        summary[kind] = {"count": len(own)}
        if seconds := [fault.recovery for fault in own if fault.recovery]:
            summary[kind] |= {"median_seconds": statistics.median(seconds), "most_seconds": max(seconds)}
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--jobs", type=int, nargs="+", choices=(1, 2), default=[2, 1], help="each one's processes")
    parser.add_argument("--at-once", type=int, default=1, help="jobs at a time, which then slow each other")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(arguments.at_once) as pool:
        folder = Path(name)
        draw = random.Random(arguments.seed)
        records = [{"input_ids": draw.choices(range(32), k=draw.randint(2, 16))} for _ in range(50)]
        (folder / "data.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
        data = {"files": [str(folder / "data.jsonl")], "batch_documents": 4}
        (folder / "config.yaml").write_text(json.dumps(CONFIG | {"data": data}))
        running = []
        for number, processes in enumerate(arguments.jobs):
            count = len(range(number, arguments.faults, len(arguments.jobs)))
            running.append(pool.submit(torment, folder / f"job-{number}", processes, count, draw.getrandbits(32)))
        jobs = [future.result() for future in running]
        by_processes = {
            processes: summarize(folder, processes, [job for job in jobs if job["processes"] == processes])
            for processes in sorted(set(arguments.jobs))
        }
    print(json.dumps({"by_processes": by_processes}))
    if not all(summary["identical"] for summary in by_processes.values()):
        raise SystemExit("the losses differ from an unbroken run's")


if __name__ == "__main__":
    main()
