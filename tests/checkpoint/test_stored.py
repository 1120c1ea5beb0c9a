import shutil

import jax
import pytest

from hotspa_jax import InputError
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.errors import RunError
from tests import tiny


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny.FORMAT1 / "run", tmp_path / "run")


def test_a_run_is_read_and_left_as_it_was(folder):
    before = tiny.contents(folder)
    run = StoredRun(folder)
    weights = run.weights(run.like(["norm.weight"], jax.devices("cpu")[3]))
    assert (run.step, run.config.output_dir) == (2, folder)
    assert weights["norm.weight"].shape == (run.architecture.hidden_size,)
    assert 0 < abs(weights["norm.weight"] - 1).max() < 0.5
    assert tiny.contents(folder) == before


def test_a_checkpoint_that_goes_while_it_is_read_gives_way_to_the_newest(folder, monkeypatch):
    run, reads = StoredRun(folder), []
    newer = type(run.checkpoint)(shutil.copytree(run.checkpoint.path, folder / "newer"), run.checkpoint.record)
    monkeypatch.setattr(run, "_newest", lambda: newer)

    def read(checkpoint):
        reads.append(checkpoint.path.name)
        if len(reads) == 1:
            shutil.rmtree(checkpoint.path)
        return checkpoint.read({"weights": run.like(["norm.weight"], jax.devices("cpu")[0])})

    assert "norm.weight" in run.reading(read)["weights"]
    assert reads == ["step-00000002", "newer"]
    with pytest.raises(RunError, match=r"raise checkpoint\.keep"):
        run.reading(lambda checkpoint: shutil.rmtree(checkpoint.path))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "it does not exist"),
        ("run/run.json", "it is a file"),
        (".", "did you mean .*run"),
        ("run/checkpoints", "it has no run.json"),
    ],
)
def test_a_wrong_folder_is_explained(folder, path, message):
    with pytest.raises(InputError, match=f"is not a run's output_dir: {message}"):
        StoredRun(folder.parent / path)


def test_a_run_without_a_checkpoint_says_so(folder):
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(InputError, match="has no checkpoint yet"):
        StoredRun(folder)


def test_a_default_tokenizer_that_may_not_be_the_datas_gets_a_warning(tuned, caplog):
    run = StoredRun(tuned[0])
    assert run.tokenizer("bytes").name == "bytes" and not caplog.text
    assert run.tokenizer().name == "bytes" and "has 256 of the model's 257 ids" in caplog.text
