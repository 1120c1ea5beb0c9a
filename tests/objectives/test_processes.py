import json

import pytest

from hotspa_jax import Trainer
from tests import oracle
from tests.distributed.test_processes import run_pair
from tests.objectives import cases
from tests.objectives.test_dpo import EXPECTED
from tests.objectives.test_grpo import results


@pytest.mark.slow
def test_two_processes_get_one_devices_results_under_every_objective(tmp_path):
    errors = run_pair("tests.objectives.pair", tmp_path)
    alone = Trainer(cases.grpo_config(tmp_path / "alone", beta=0.5), documents=cases.PROMPTS)
    expected = [pytest.approx(step, rel=1e-3, abs=1e-6) for step in results(alone.step() for _ in range(2))]
    for rank in range(2):
        assert (tmp_path / f"seen-{rank}.json").exists(), errors
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        oracle.assert_matches(seen["own"], case=cases.CLIPPED)
        assert seen["logprobs"] == pytest.approx(seen["own"][0]["loss"], rel=1e-5)
        assert seen["dpo"] == EXPECTED
        assert results(seen["grpo"]) == expected and seen["rewarded"] == (rank == 0)
        assert "documents[0]: the reward" in seen["bad reward"]
    assert (tmp_path / "grpo/checkpoints/step-00000002/checkpoint.json").exists()
