"""How long a save holds training up, on a disk and in a bucket, and the host memory of a save and a restore.

    python benchmarks/checkpoint.py [--processes 4] [--hidden 512] [--layers 8] [--tokens 256] [--s3]

With --s3 the same job also runs against MinIO, which it starts on loopback, and the two take turns.

Each process has one CPU device, so "device" memory is host memory too: a restore must at least take the
process's own share of the state. Memory is the rise of the peak resident set, which needs Linux and glibc.
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from hotspa_jax import storage
from hotspa_jax.config import Config
from hotspa_jax.launch.sites import local_site
from hotspa_jax.launch.supervisor import supervise
from hotspa_jax.storage.clients import client

ROW, EVERY, STEPS = 256, 4, 13
BUCKET = "benchmark"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=4, choices=(2, 4, 8))
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256, help="a step")
    parser.add_argument("--s3", action="store_true", help="needs minio on the PATH")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments, arguments.worker)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if arguments.s3:
            sys.path.insert(0, str(Path(__file__).parents[1]))
            from tests.s3_server import S3Server

            server = S3Server(Path(folder, "s3"))
            server.start()
            stack.callback(server.kill)
            os.environ.update(server.variables)
            client("s3").mkdir(BUCKET)
        if status := supervise([local_site(arguments.processes)], [*sys.argv, "--worker", folder]):
            return status
        print((Path(folder) / "result.json").read_text())
    return 0


def work(arguments: argparse.Namespace, folder: Path) -> int:
    from hotspa_jax.distributed import peers

    places = {"disk": str(folder)} | ({"s3": f"s3://{BUCKET}"} if arguments.s3 else {})
    rounds = [
        {name: measure(arguments, storage.locate(f"{place}/run-{number}")) for name, place in places.items()}
        for number in range(2 if arguments.s3 else 1)
    ]
    if peers.rank() == 0:
        result = rounds[-1]["disk"] | ({"rounds": rounds} if arguments.s3 else {})
        (folder / "result.json").write_text(json.dumps(result))
    return 0


def measure(arguments: argparse.Namespace, run: storage.Location) -> dict:
    import numpy as np

    from hotspa_jax import Trainer
    from hotspa_jax.distributed import peers

    model = {"vocab_size": 256, "num_attention_heads": 8, "num_hidden_layers": arguments.layers}
    settings = {
        "output_dir": run,
        "data": {"batch_tokens": arguments.tokens},
        "steps": STEPS,
        "precision": "fp32",
        "cpu_devices": 1,
        "model": {**model, "hidden_size": arguments.hidden, "intermediate_size": arguments.hidden * 11 // 4},
        "buckets": [{"max_len": ROW, "tp": arguments.processes}],
        "checkpoint": {"every": EVERY, "keep": 1},
    }
    config = Config.parse(settings, "the benchmark")
    documents = np.random.default_rng(0).integers(256, size=(64, ROW)).tolist()
    steps: dict[int, float] = {}

    class Timed(Trainer):
        def step(self) -> dict:
            start = time.perf_counter()
            metrics = super().step()
            steps[self.steps_done] = metrics["seconds"]
            beside_steps[self.steps_done] = time.perf_counter() - start - metrics["seconds"]
            return metrics

    beside_steps: dict[int, float] = {}
    trainer = Timed(config, documents=documents)
    trainer.fit()
    trainer.step()
    save = peak_rise(trainer.save)
    trainer.close()
    del trainer
    restore = peak_rise(lambda: Trainer(config, documents=documents))

    held = statistics.median(beside_steps[n] for n in range(EVERY, STEPS, EVERY))
    others = statistics.mean(beside_steps[n] for n in range(2, STEPS) if n % EVERY)
    holds, overheads, saves, restores = zip(*peers.exchange([held, others, save, restore]).values(), strict=True)
    quiet = statistics.median(steps[n] for n in range(2, STEPS) if n % EVERY != 1)
    beside = statistics.median(steps[n] for n in range(EVERY + 1, STEPS + 1, EVERY))
    state = sum(file.stat().st_size for file in storage.files_under(run / f"checkpoints/step-{STEPS + 1:08}").values())
    return {
        "processes": arguments.processes,
        "tokens_a_step": arguments.tokens,
        "step_seconds": round(quiet, 3),
        "hold_seconds": round(max(holds), 3),
        "hold_over_step": round(max(holds) / quiet, 3),
        "other_steps_hold_seconds": round(max(overheads), 3),  # logging, and removing old checkpoints
        "next_step_over_step": round(beside / quiet, 3),  # on CPUs the writing competes with it
        "checkpoint_bytes": state,
        "weight_bytes": state // 3,  # the rest is Adam's two moments
        "save_bytes": saves,
        "restore_bytes": restores,
    }


def peak_rise(action: Callable[[], object]) -> int:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is still resident would hide the rise
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    action()
    return peak() - before


if __name__ == "__main__":
    sys.exit(main())
