"""A library user's loop in which one process goes wrong.

python -m tests.distributed.hanging FOLDER FAULT PROCESS TIMEOUT
"""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import hotspa_jax.trainer
from hotspa_jax import Trainer
from hotspa_jax.distributed import peers, startup
from hotspa_jax.objectives import policy
from hotspa_jax.step.compiled import CompiledStep
from tests import tiny
from tests.launch.jobs import wait_for

folder, fault, faulty, timeout = sys.argv[1:]
startup.HEARTBEAT_SECONDS = 20
changes = {"steps": 4, "cpu_devices": 1, "watch.step_timeout": timeout, "buckets": [{"max_len": 16}]}
trainer = Trainer(tiny.config(Path(folder), changes))


def forever(*_):
    threading.Event().wait()


def has(name):
    return fault == name and peers.rank() == int(faulty)


if has("slow"):
    compile_ = CompiledStep.compile
    CompiledStep.compile = lambda *arguments, **options: (time.sleep(9), compile_(*arguments, **options))
trainer.step()
trainer.step()
print("unflushed")
if has("in a step"):
    hotspa_jax.trainer.hot_step = forever
if has("in an evaluation"):
    policy.total_loss = forever
if has("between steps"):
    forever()
Path(folder, f"two-steps-done-{peers.rank()}").touch()
if has("frozen"):
    # On a busy machine the others may still be in step 2. Files tell, since a barrier's answer could freeze too.
    wait_for(lambda: len(list(Path(folder).glob("two-steps-done-*"))) == peers.count(), 120)
    os.kill(os.getpid(), signal.SIGSTOP)
if has("slow"):
    ctypes.PyDLL(None).sleep(9)  # with the interpreter's lock held, so it falls silent
elif fault == "slow":
    time.sleep(8)
    print("written in the alarm", file=sys.stderr, flush=True)
if fault == "slow":
    time.sleep(9)
if fault == "in an evaluation":
    trainer.evaluate(tiny.HELD_OUT)
trainer.fit()
