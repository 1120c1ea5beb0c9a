import json
import shutil

import numpy as np
import pytest

from hotspa_jax import InputError, Trainer
from hotspa_jax.config.objective import DpoConfig
from hotspa_jax.objectives.dpo import Dpo
from hotspa_jax.objectives.reference import Reference
from hotspa_jax.tools.evaluate import evaluate_run
from tests import oracle, tiny
from tests.objectives.cases import DPO, dpo_config, dpo_results, records
from tests.test_oracle import UNEQUAL_PAIR, chain

EXPECTED = [pytest.approx(step, rel=1e-4) for step in json.loads((DPO / "expected.json").read_text())]


def test_pairs_across_buckets_match_pytorch_and_a_resume_keeps_the_reference(tmp_path, monkeypatch):
    model = shutil.copytree(DPO / "model", tmp_path / "model")
    held_out = tmp_path / "held-out.jsonl"
    held_out.write_text("".join(json.dumps(record) + "\n" for record in records(DPO)[18:]))
    settings = tmp_path, 2, chain({}, {"tp": 2}), f"model.from_pretrained={model}", f"eval.files={held_out}"
    Trainer(dpo_config(*settings, "steps=2")).fit()
    (model / "model.safetensors").unlink()

    trainer = Trainer(dpo_config(*settings, "eval.every=1"))  # longer than it was, so some pairs are new
    trainer.step()
    with monkeypatch.context() as patched:
        patched.setattr(Reference, "weights", None)  # all that the run needs is stored by now
        trainer.fit()
    steps = oracle.read_metrics(tmp_path)
    assert dpo_results(steps) == EXPECTED
    assert len(steps[0]["buckets"]) == 2 and steps[3]["compiles"] == 0
    assert (steps[0]["rewards/margins"], steps[0]["rewards/accuracies"]) == (0, 0)
    # The held-out pairs are the fourth batch.
    for key in "loss", "rewards/margins", "rewards/accuracies", "rewards/chosen":
        assert steps[2][f"eval_{key}"] == pytest.approx(steps[3][key], rel=1e-4)
    assert steps[3]["eval_rewards/accuracies"] > steps[3]["rewards/accuracies"]

    swapped = [pair | {"chosen_ids": pair["rejected_ids"], "rejected_ids": pair["chosen_ids"]} for pair in records(DPO)]
    assert trainer.evaluate(swapped[18:])["rewards/margins"] == pytest.approx(
        -steps[3]["eval_rewards/margins"], rel=1e-4
    )
    unanswered = {"prompt_ids": [1] * 256, "chosen_ids": [2], "rejected_ids": [3]}  # `max_len` cuts both answers off
    assert trainer.evaluate([unanswered, *swapped[18:]]) == pytest.approx(trainer.evaluate(swapped[18:]), rel=1e-3)
    expected = trainer.evaluate(swapped[18:])["loss"]
    assert trainer.step([*swapped[18:], unanswered])["loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer.step([unanswered])["skipped"]
    trainer.close()
    with pytest.raises(InputError, match="another objective"):
        Trainer(dpo_config(*settings, "objective={name: next_token}"))


@pytest.mark.exhaustive
def test_the_callers_pairs_under_stages_and_then_other_buckets(tmp_path):
    trainer = Trainer(dpo_config(tmp_path, 3, chain({"stages": UNEQUAL_PAIR}), "data.files=[]"))
    batches = np.reshape(records(DPO), (4, -1)).tolist()
    steps = [trainer.step(batch) for batch in batches[:2]]
    trainer.set_buckets(chain({}))
    assert dpo_results(steps + [trainer.step(batch) for batch in batches[2:]]) == EXPECTED


@pytest.mark.slow
def test_under_lora_the_reference_is_the_base_and_a_damaged_table_is_computed_again(tmp_path, caplog):
    pairs = [{"prompt_ids": [1, n], "chosen_ids": [2, 3], "rejected_ids": [4, n, 5]} for n in range(8)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    changes = {"objective.name": "dpo", "model.lora.rank": 2, "data.files": [str(tmp_path / "pairs.jsonl")]}
    trainer = Trainer(tiny.config(tmp_path / "run", changes))

    def margin():
        chosen, rejected = (
            sum(own[1:].sum() for own in trainer.logprobs([pair["prompt_ids"] + pair[key] for pair in pairs]))
            for key in ("chosen_ids", "rejected_ids")
        )
        return 0.1 * (chosen - rejected) / len(pairs)

    before = margin()
    trainer.fit()
    stored = evaluate_run(tmp_path / "run", [f"eval.files={tmp_path / 'pairs.jsonl'}"])
    assert stored["rewards/margins"] == pytest.approx(margin() - before, rel=1e-2) and stored["rewards/margins"] > 0

    unbroken = tiny.results(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000004")
    (tmp_path / "run/reference.npz").write_bytes((tmp_path / "run/reference.npz").read_bytes()[:-40])
    Trainer(tiny.config(tmp_path / "run", changes)).fit()
    assert "reference.npz is damaged" in caplog.text
    assert tiny.results(tmp_path / "run") == [pytest.approx(step, rel=1e-5) for step in unbroken]


def test_the_slope_is_the_smoothed_losss_derivative_and_huge_margins_are_finite():
    dpo = Dpo(DpoConfig(name="dpo", beta=0.5, label_smoothing=0.2), None)
    rewards = np.array([[0.0, 0], [2, -1], [-1e4, 1e4]])
    losses, slopes = dpo._losses_and_slopes(rewards)
    nudged, _ = dpo._losses_and_slopes(rewards + np.array([0.5e-6, 0]))
    assert losses == pytest.approx([np.log(2), 0.8 * np.log1p(np.exp(-3)) + 0.2 * np.log1p(np.exp(3)), 0.8 * 2e4])
    assert slopes == pytest.approx((nudged - losses) / 1e-6, rel=1e-4)
