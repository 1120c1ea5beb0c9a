"""One of two processes that go through every objective in one job."""

import json
import sys
from pathlib import Path

from hotspa_jax import InputError, Trainer
from hotspa_jax.distributed import peers
from hotspa_jax.step.hardware import start_backend
from tests.objectives import cases

root, seen = Path(sys.argv[1]), {}
start_backend(1)
_, seen["own"], seen["logprobs"] = cases.own_steps(root / "own", 1, [{"max_len": 256, "cp": 2}])
dpo = Trainer(cases.dpo_config(root / "dpo", 1, [{"max_len": 256}]))
seen["dpo"] = cases.dpo_results([dpo.step() for _ in range(4)])

grpo = Trainer(cases.grpo_config(root / "grpo", beta=0.5), documents=cases.PROMPTS)
seen["grpo"] = [grpo.step() for _ in range(2)]
try:
    grpo.step([{"prompt_ids": [1, 2]}])  # it lacks the key that the reward needs
except InputError as error:
    seen["bad reward"] = str(error)
grpo.close()
seen["rewarded"] = bool(cases.CALLS)
(root / f"seen-{peers.rank()}.json").write_text(json.dumps(seen))
