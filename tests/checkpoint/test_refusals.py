import re
import shutil

import optax
import pytest

from hotspa_jax import InputError, Trainer
from tests import tiny

NEWEST = "checkpoints/step-00000004"


def assert_refused(folder, message, changes=None, **arguments):
    before = tiny.contents(folder)
    with pytest.raises(InputError, match=message):
        Trainer(tiny.config(folder, changes), **arguments)
    assert tiny.contents(folder) == before


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.hidden_size", 16, "another model: model.hidden_size was 8 and is now 16"),
        ("model.rope_theta", 500, "another model: model.rope_theta was 10000.0 and is now 500.0"),
        ("seed", 1, "seed was 0 and is now 1"),
        ("data.shuffle", False, "data.shuffle was true and is now false"),
        ("data.batch_documents", 5, "data.batch_documents was 4 and is now 5"),
        ("data.max_len", 8, "other data: .* data.max_len was 16 and is now 8"),
        ("buckets.0.max_len", 8, "longest bucket, was 16 and is now 8 .data.max_len=16 with a bucket that long keeps"),
    ],
)
def test_a_changed_key(stored, key, value, message):
    assert_refused(stored, message, {key: value})


def test_changed_documents_are_refused_and_moved_ones_are_not(stored, tmp_path):
    moved = shutil.copy(tiny.DOCUMENTS, tmp_path / "moved.jsonl")
    assert Trainer(tiny.config(stored, {"data.files": [str(moved)]})).steps_done == 4
    moved.write_text(moved.read_text() + '{"input_ids": [1, 2]}\n')
    assert_refused(stored, "other data: .* digest", {"data.files": [str(moved)]})
    assert_refused(stored, "other data", documents=[[1, 2, 3]])


def test_a_longer_bucket_is_refused_with_the_max_len_that_resumes(tmp_path):
    trainer = Trainer(tiny.config(tmp_path, {"buckets.0.max_len": 8, "steps": 1}))
    trainer.fit()
    assert_refused(tmp_path, r"was 8 and is now 16 \(data.max_len=8 keeps the old data\)")
    assert Trainer(tiny.config(tmp_path, {"data.max_len": 8})).steps_done == 1


def test_another_optimizer(stored):
    assert_refused(stored, r"another optimizer: the array optimizer\.0\.count", optimizer=optax.sgd(0.1))


def test_a_new_learning_rate_is_noted(stored, caplog):
    assert Trainer(tiny.config(stored, {"optimizer.lr": 0.5})).steps_done == 4
    assert "optimizer.lr was 0.01 and is now 0.5" in caplog.text


@pytest.mark.parametrize("file", ["run.json", f"{NEWEST}/checkpoint.json"])
def test_a_newer_format(stored, file):
    replace(stored / file, '"format": 1', '"format": 3')
    assert_refused(stored, "has format 3, but .* up to [12]")


def test_a_second_job(stored):
    first = Trainer(tiny.config(stored))
    assert_refused(stored, "in use by another job")
    first.close()
    assert Trainer(tiny.config(stored)).steps_done == 4


def test_an_output_dir_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="output_dir: cannot write"):
        Trainer(tiny.config(tmp_path / "file"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: tiny.flip_a_bit(tiny.array_file(path)), "has changed"),
        (lambda path: tiny.array_file(path).write_bytes(b"cut"), "has 3 bytes"),
        (lambda path: (path / "state/manifest.ocdbt").unlink(), "manifest.ocdbt: No such file"),
        (lambda path: (path / "checkpoint.json").unlink(), "checkpoint.json: No such file"),
        (lambda path: (path / "checkpoint.json").write_text("[]"), "cannot be parsed"),
        (lambda path: replace(path / "checkpoint.json", '"position": 16', '"position": 17'), "json has changed"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(stored, caplog, damage, message):
    damage(stored / NEWEST)
    assert Trainer(tiny.config(stored)).steps_done == 2
    assert re.search(f"step-00000004 is damaged .*{message}.*resuming from step 2", caplog.text)
    assert len(tiny.metrics(stored)) == 2


def test_a_damaged_step_is_saved_again(stored, unbroken):
    tiny.flip_a_bit(tiny.array_file(stored / NEWEST))
    Trainer(tiny.config(stored)).fit()
    assert tiny.results(stored) == unbroken[:4]
    assert tiny.checkpoints(stored) == ["step-00000002", "step-00000004", "step-00000004.damaged"]
    assert Trainer(tiny.config(stored)).steps_done == 4


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(stored):
    for path in (stored / "checkpoints").iterdir():
        tiny.flip_a_bit(tiny.array_file(path))
    assert_refused(stored, "every checkpoint .* is damaged.*step-00000004.*step-00000002")
