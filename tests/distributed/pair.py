"""One of two processes that go through every scenario in one job, because starting a job is the costly part."""

import json
import logging
import resource
import signal
import sys
from pathlib import Path

from hotspa_jax import InputError, Trainer
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.exits import abandon_job
from hotspa_jax.errors import RunError
from hotspa_jax.monitor.compiles import record_compiles
from hotspa_jax.step.hardware import start_backend
from hotspa_jax.tools.evaluate import evaluate_run
from tests import tiny

root, seen = Path(sys.argv[1]), {}
logging.basicConfig(filename=root / "warnings", format="%(name)s: %(message)s")
start_backend(1)
second = peers.rank() == 1


def trainer(changes=None, documents=None):
    return Trainer(tiny.config(root / "run", {"steps": 8, "cpu_devices": 1, **(changes or {})}), documents=documents)


def failure(action, *arguments):
    try:
        action(*arguments)
    except (InputError, RunError) as error:
        return f"{type(error).__name__}: {error}"


seen["config"] = failure(trainer, {"optimizer.lr": 0.5} if second else {})
seen["data"] = failure(trainer, {}, [[1, 2, 3 + second]])
seen["one fails"] = failure(trainer, {}, [[1, 2, 3 + 99 * second]])

first = trainer()
first.step()
step = first.step


def signalled_step():
    if second and (number := {2: signal.SIGTERM, 4: signal.SIGINT}.get(first.steps_done)):
        signal.raise_signal(number)
    return step()


first.step = signalled_step
with record_compiles() as seen["compiles"]:
    for name in ("SIGTERM", "SIGINT"):
        first.fit()
        seen[name] = first.steps_done

if second:
    tiny.flip_a_bit(tiny.array_file(root / "run/checkpoints/step-00000005", process=1))
resumed = trainer()
seen["after damage"] = resumed.steps_done
seen["held out"] = resumed.evaluate(tiny.HELD_OUT), resumed.evaluate(tiny.HELD_OUT[:1])
seen["stored"] = (
    evaluate_run(root / "run", [f"eval.files={tiny.DOCUMENTS}"]),
    resumed.evaluate(map(json.loads, tiny.DOCUMENTS.read_text().splitlines())),
)
resumed.step()

limits = resource.getrlimit(resource.RLIMIT_FSIZE)
if second:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
seen["one cannot write"] = failure(resumed.save)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

(root / f"seen-{peers.rank()}.json").write_text(json.dumps(seen))
peers.exchange()
abandon_job(0)  # as the command line does after an error: the save still waits for the process that failed
