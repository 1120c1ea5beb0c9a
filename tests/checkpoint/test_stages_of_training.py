"""A run that starts from another: `continue_from`, and `model.from_pretrained` of a run folder."""

import shutil

import jax
import numpy as np
import optax
import pytest

from hotspa_jax import InputError, Trainer, cli
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import TokenizerFiles
from tests import tiny
from tests.step.test_exact import weights_of

DOCUMENTS = [[(7 * n + i * i) % 32 for i in range(4 + 3 * n)] for n in range(9)]


def later(folder, **changes):
    settings = {
        "output_dir": folder,
        "steps": 3,
        "precision": "fp32",
        "cpu_devices": 2,
        "data": {"batch_documents": 3, "shuffle": False},
        "buckets": [{"max_len": 32, "tp": 2}],
    }
    return Config.parse(settings | changes, "the test")


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_a_stage_on_the_same_batches_is_the_unbroken_run(stored, unbroken, tmp_path, caplog):
    """Adam's moments and its count go on. The first run's own batches are those of its steps 3 and 4."""
    first = Trainer(tiny.config(stored))
    corpus = first._lessons.corpus
    stream = corpus.batches(first.config.data, 0, None).stream(8, lambda batch: batch.numbers)
    batches = [corpus.read(next(stream)) for _ in range(2)]
    stream.close()
    changes = {"continue_from": f"{stored}/checkpoints/step-00000002", "compile_cache": str(stored / "compiled")}
    second = Trainer(tiny.config(tmp_path / "second", changes))
    steps = [second.step(batch) for batch in batches]
    assert [(x["step"] + 2, x["loss"], x["grad_norm"]) for x in steps] == unbroken[2:4]
    assert_equal(second._state.weights, first._state.weights)
    assert "not finished" not in caplog.text  # it names its step


def test_a_stage_has_its_own_data_schedule_and_context_and_outlives_the_first(stored, tmp_path, caplog, capsys):
    first = Trainer(tiny.config(stored))
    first.close()
    before = tiny.contents(stored)
    config = later(
        tmp_path / "long",
        continue_from=stored,
        model={"max_position_embeddings": 4096, "rope_scaling": {"rope_type": "yarn", "factor": 2}},
        optimizer={"lr": 0.3, "warmup_steps": 3},
        checkpoint={"every": 2},
    )
    second = Trainer(config, documents=DOCUMENTS)
    [warning] = caplog.messages
    assert f"{stored} is not finished, so this run starts from its step 4 of 8" in warning
    caplog.clear()
    assert_equal(second._state.optimizer[0], first._state.optimizer[0])
    assert_equal(second._state.weights, first._state.weights)
    assert second._architecture.rope_scaling.original_max_position_embeddings == first._architecture.context
    second.fit()
    assert f"from     step 4 of {stored}" in capsys.readouterr().out.replace("\n", "")
    assert [step["lr"] for step in tiny.metrics(tmp_path / "long")] == pytest.approx([0.1, 0.2, 0.3])
    assert tiny.contents(stored) == before

    shutil.rmtree(stored)
    shutil.rmtree(tmp_path / "long/checkpoints/step-00000003")
    resumed = Trainer(config, documents=DOCUMENTS)
    resumed.fit()
    assert_equal(resumed._state, second._state)
    assert not caplog.text


def test_a_callers_optimizer_keeps_its_moments_and_takes_its_new_rate(tmp_path):
    def adam(rate):
        return optax.inject_hyperparams(optax.adam)(rate)

    first = Trainer(tiny.config(tmp_path / "first", {"steps": 1, "cpu_devices": 1}), adam(0.5))
    first.fit()
    second = Trainer(tiny.config(tmp_path / "second", {"continue_from": str(tmp_path / "first")}), adam(0.25))
    state = second._state.optimizer
    assert (state.count, state.hyperparams["learning_rate"]) == (0, 0.25)
    assert_equal(state.inner_state, first._state.optimizer.inner_state)


def test_a_run_as_a_pretrained_model_is_its_export(tuned, tmp_path):
    """It has adapters, which are merged. The new run has others, and more tokens."""
    assert cli.main(["export", str(tuned[0]), str(tmp_path / "exported")]) == 0
    first = shutil.copytree(tuned[0], tmp_path / "first")
    configs = [
        later(tmp_path / f"from-{source.name}", model={"from_pretrained": str(source), "lora": {"rank": 3}})
        for source in (first, tmp_path / "exported")
    ]
    from_run, from_export = (Trainer(config, documents=["some text"]) for config in configs)
    assert_equal(weights_of(from_run.model), weights_of(from_export.model))
    assert not any(map(np.any, jax.tree.leaves(from_run._state.optimizer)))


@pytest.mark.slow
def test_the_tokenizer_comes_along_and_stays(tmp_path):
    (original := tmp_path / "tokenizer").mkdir()
    TokenizerFiles("bytes").save(original)
    model = {"model.vocab_size": 256, "data.tokenizer": str(original), "steps": 1, "cpu_devices": 1}
    Trainer(tiny.config(first := tmp_path / "first", model)).fit()
    expected = TokenizerFiles(str(original)).fingerprint
    shutil.rmtree(original)

    (tmp_path / "texts.jsonl").write_text('{"text": "one text"}\n')
    changes = {"data.files": [str(tmp_path / "texts.jsonl")], "steps": 1, "cpu_devices": 1}
    changes |= {"model": {"from_pretrained": str(first), "vocab_size": 260}}
    assert cli.main(["data", *tiny.arguments(tmp_path / "second", changes)[2:]]) == 0
    second = Trainer(tiny.config(tmp_path / "second", changes))
    table = StoredRun(first).merged_weight(StoredRun(first).checkpoint, "embed_tokens.weight", np.dtype("f4"))
    grown = second.model.embed_tokens.weight[...]
    np.testing.assert_allclose(grown, np.vstack([table, *[table.mean(axis=0)] * 4]), atol=1e-7)
    second.fit()
    shutil.rmtree(first)
    assert Trainer(tiny.config(tmp_path / "second", changes)).steps_done == 1
    assert StoredRun(tmp_path / "second").tokenizer().fingerprint == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.hidden_size": 16}, r"model.hidden_size was 8 and is now 16, and \S+ was \[32, 8\]"),
        ({"model.lora": {"rank": 2}}, "another model: .*model.from_pretrained takes a run's weights alone"),
        ({"model.freeze": ["norm"]}, "other frozen weights: .*model.from_pretrained"),
        ({"optimizer.name": "adamw8bit"}, "the state of adamw, but optimizer.name is adamw8bit"),
        ({"continue_from": "absent"}, "absent is not a run's output_dir: it does not exist"),
        ({"continue_from": "run/checkpoints/step-3"}, "no checkpoint of step 3; the steps that it keeps are: 2, 4"),
        ({"continue_from": "run/checkpoints/best"}, "has no best checkpoint"),
        ({"output_dir": "run"}, "starts a new run, but run holds one"),
    ],
)
def test_what_cannot_be_continued_is_named(stored, monkeypatch, changes, message):
    monkeypatch.chdir(stored.parent)
    with pytest.raises(InputError, match=f"^continue_from: .*{message}"):
        Trainer(tiny.config("second", {"continue_from": "run"} | changes))


@pytest.mark.parametrize(
    ("changes", "key"),
    [({"data.batch_documents": 5}, "continue_from"), ({"model.lora": {"rank": 2}}, "model.from_pretrained")],
)
def test_a_refused_resume_names_the_key_that_serves(stored, tmp_path, changes, key):
    with pytest.raises(InputError, match=f"With {key}={stored}, a new run"):
        Trainer(tiny.config(stored, changes))
    assert Trainer(tiny.config(tmp_path / "next", changes | {key: str(stored)})).steps_done == 0
