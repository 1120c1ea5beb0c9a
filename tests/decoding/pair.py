"""One of two processes with two devices each. The first stage of the home layout is on process 0 alone."""

import json
import sys
from pathlib import Path

from hotspa_jax import InputError, Trainer
from hotspa_jax.distributed import peers
from tests import tiny
from tests.step.test_home import STAGES, THREE_LAYERS

PROMPTS = [[1, 2, 3], [4], list(range(12)), [4], [9, 9], [30, 2, 7, 7], [5]]


def refusal(trainer, prompts, **settings):
    try:
        trainer.generate(prompts, **settings)
    except InputError as error:
        return str(error)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    trainer = Trainer(tiny.config(root / "run", THREE_LAYERS | {"cpu_devices": 2, "buckets": STAGES}))
    seen = {
        "other seeds": refusal(trainer, PROMPTS, seed=peers.rank()),
        "other prompts": refusal(trainer, [[1 + peers.rank()]]),
        "one is empty": refusal(trainer, [[1] * peers.rank()]),
        "samples": trainer.generate(PROMPTS, max_tokens=9, seed=5),
    }
    (root / f"seen-{peers.rank()}.json").write_text(json.dumps(seen))
    peers.exchange()
