"""Groups of unequal context degree side by side, against each document alone."""

import numpy as np
import optax
import pytest

from hotspa_jax.costs.stages import RowSeconds
from hotspa_jax.meshes import lanes, strategy
from hotspa_jax.model import context
from tests.step.test_exact import AWKWARD, as_on_a_gpu, assert_step_is_exact, each_document_alone, trainer_for

LENGTHS = [61, 3, 5, 1, 2, 20, 9, 4, 6, 14, 7, 3, 2, 8, 17, 2, 4, 3, 5, 11, 4, 3]
DOCUMENTS = [np.random.default_rng(n).integers(0, 101, length) for n, length in enumerate(LENGTHS)]
SHALLOW = AWKWARD | {"num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def as_at_full_size(monkeypatch):
    """Rows this small would all cost the same, and have no shorter kind."""
    monkeypatch.setattr(lanes, "SHORT_ROWS", (2,))
    monkeypatch.setattr(lanes, "FEWEST_TOKENS", 2)
    monkeypatch.setattr(RowSeconds, "of", lambda row, _: RowSeconds(row.tokens / row.layers.cp**0.9, 1e-3))


def shapes_run(trainer):
    [program] = trainer._step.spec.programs.values()
    [calls] = trainer._lessons.next(trainer._policy()).work.calls.values()
    trainer._lessons._rewind()
    run = {number for call in calls for n, own in call.lanes.items() for number in own.shapes[: call.counts[n]]}
    return {program.shapes[number][:2] for number in run}, len(calls)


def test_groups_of_any_degree_and_short_rows_are_exact_and_compile_once(tmp_path, monkeypatch):
    # Degree 6 is no power of two, and is above the 2 key-value heads. The window is shorter than a document.
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(context, "STRIPE", 2)
    monkeypatch.setattr(strategy, "TOKENS_PER_CALL", 32)
    trainer = trainer_for(tmp_path, 6, [{"max_len": 64, "cp": 6, "min_cp": 1}], DOCUMENTS, model=SHALLOW)
    assert shapes_run(trainer) == ({(6, 72), (2, 24), (1, 12), (1, 6)}, 2)
    [bucket] = assert_step_is_exact(trainer, DOCUMENTS)["buckets"]
    assert list(bucket["groups"]) == ["1", "2", "6"] and sum(bucket["groups"].values()) == bucket["rows"]
    assert assert_step_is_exact(trainer, DOCUMENTS)["compiles"] == 0


@pytest.mark.parametrize(
    ("bucket", "overlap"),
    [
        pytest.param({"cp": 2, "fsdp": 2, "pp": 2, "remat": "selective"}, False, marks=pytest.mark.slow),
        pytest.param({"cp": 2, "tp": 2, "pp": 2, "interleave": 2, "remat": "full"}, True, marks=pytest.mark.exhaustive),
        pytest.param({"cp": 4, "fsdp": 2}, True, marks=pytest.mark.exhaustive),
        pytest.param({"cp": 4, "min_cp": 2, "replica_shares": [2, 1]}, False, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_groups_work_with_other_degrees_lora_and_evaluation(bucket, overlap, tmp_path, monkeypatch):
    if overlap:
        as_on_a_gpu(monkeypatch)
    buckets = [{"max_len": 64, "min_cp": 1} | bucket]
    documents = DOCUMENTS * 3
    model = AWKWARD | {"lora": {"rank": 3}}
    trainer = trainer_for(tmp_path, 8, buckets, documents, optimizer=optax.sgd(1.0), model=model)
    trainer.step()  # until B has moved from zero, A has no gradient
    assert trainer.evaluate(documents)["loss"] == pytest.approx(each_document_alone(trainer.model, documents)[0], 1e-5)
    [counts] = assert_step_is_exact(trainer, documents, trained="lora")["buckets"]
    assert len(counts["groups"]) > 1
