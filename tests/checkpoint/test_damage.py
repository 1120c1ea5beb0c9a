"""A flipped bit or a cut in any file of a run folder, and a run that diverges."""

import errno
import json
import random
import shutil

import pytest

from hotspa_jax import InputError, Trainer, cli
from hotspa_jax.checkpoint.checkpoints import Checkpoints
from hotspa_jax.checkpoint.health import Health
from hotspa_jax.checkpoint.metrics_log import MetricsLog
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.checkpoint.tokenizer_copy import write_tokenizer_copy
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.errors import RunError
from tests import tiny

# Nothing reads the dashboard's files back, and JAX checks its cache's entries itself. The test spoils one of each.
SAMPLED = "tensorboard", "compiled"


def files_of(folder):
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    sampled = {file.parts[0]: file for file in files if file.parts[0] in SAMPLED}
    return [file for file in files if file.parts[0] not in SAMPLED] + list(sampled.values())


def flip(data, draw):
    place = draw.randrange(len(data))
    return data[:place] + bytes([data[place] ^ 1 << draw.randrange(8)]) + data[place + 1 :]


def cut(data, draw):
    return data[: draw.randrange(len(data))]


def what_training_uses(trainer):
    weights = {name: weight.tobytes() for name, weight in trainer._state.weights.items()}
    return trainer.steps_done, trainer._lessons.position, trainer._lessons.corpus.digest, weights


@pytest.mark.parametrize("damage", [flip, cut])
def test_damage_to_any_file_is_harmless_or_is_named(trained, tmp_path, caplog, damage):
    def opened(name, spoil):
        folder = shutil.copytree(trained[0], tmp_path / name)
        spoil(folder)
        caplog.clear()
        trainer = Trainer(tiny.config(folder))
        trainer.close()
        return what_training_uses(trainer), (folder / "metrics.jsonl").read_bytes()

    whole, metrics = opened("whole", lambda _: None)
    earlier, _ = opened("earlier", lambda folder: shutil.rmtree(folder / "checkpoints/step-00000004"))
    draw = random.Random(0)
    files = files_of(trained[0])
    assert len(files) > 12
    for number, file in enumerate(files):
        damaged = damage((trained[0] / file).read_bytes(), draw)
        try:
            found, found_metrics = opened(str(number), lambda folder: (folder / file).write_bytes(damaged))  # noqa: B023
        except InputError as error:
            assert file.name in str(error) or str(file.parent) in str(error), file
            assert (tmp_path / str(number) / file).read_bytes() == damaged
            continue
        assert found in (whole, earlier), file
        if found != whole or found_metrics != metrics:
            assert file.name in caplog.text, file


def test_damage_to_metrics_after_the_checkpoint_goes_with_those_lines(tmp_path, caplog):
    log = MetricsLog(tmp_path)
    log.write({"step": 1})
    saved = log.path.read_bytes()
    checksum = log.checksum
    log.write({"step": 2})
    log.write({"step": 3 ^ 2})
    log.rewind(1, checksum)
    assert log.path.read_bytes() == saved and not caplog.text


@pytest.mark.parametrize("damage", [flip, cut])
def test_a_damaged_copy_of_the_tokenizer_is_refused(stored, tmp_path, damage):
    TokenizerFiles("bytes").save(tmp_path)
    config = tiny.config(stored, {"data.tokenizer": str(tmp_path)})
    run = StoredRun(stored)
    draw = random.Random(0)
    for name in "tokenizer.json", "tokenizer_config.json", "checksums.json":
        write_tokenizer_copy(config)
        run.tokenizer()
        path = stored / "tokenizer_copy" / name
        path.write_bytes(damage(path.read_bytes(), draw))
        with pytest.raises(InputError, match=rf"{name}.*--tokenizer"):
            run.tokenizer()


def test_an_old_checkpoint_that_cannot_be_removed_gets_one_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EACCES, "Permission denied")

    checkpoints = Checkpoints(tmp_path)
    for step in 1, 2:
        checkpoints.path(step).mkdir(parents=True)
    monkeypatch.setattr(type(tmp_path), "rename", refuse)
    for _ in range(2):
        checkpoints.remove_old(1, spared=())
    assert caplog.messages == [f"cannot remove the old checkpoint {checkpoints.path(1)}: Permission denied"]


def test_a_path_that_looks_like_a_pattern_gives_checkpoints_that_can_be_read(stored, unbroken):
    folder = stored.rename(stored.with_name("betas=[0.9,0.95] **"))
    for steps in 6, 8:
        Trainer(tiny.config(folder, {"steps": steps})).fit()
    assert tiny.results(folder) == unbroken


def test_a_path_with_a_backslash_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match=r"output_dir: .* backslash"):
        Trainer(tiny.config(tmp_path / "runs\\a"))
    assert not any(tmp_path.iterdir())


def test_the_report_warns_of_metrics_and_manifests_that_changed(stored, capsys):
    assert cli.main(["report", str(stored)]) == 0 and not capsys.readouterr().err
    for path in stored / "metrics.jsonl", stored / "checkpoints/step-00000004/checkpoint.json":
        path.write_text(path.read_text().replace('"loss": 3', '"loss": 2', 1).replace('"steps": 8', '"steps": 9'))
    assert cli.main(["report", str(stored)]) == 0
    said = capsys.readouterr().err
    assert "step-00000004/checkpoint.json fails its checksum" in said and "metrics.jsonl has changed" in said


@pytest.mark.parametrize("keep", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_diverging_run_keeps_its_last_healthy_checkpoint_and_says_how_to_go_back(stored, unbroken, caplog, keep):
    """Step 5 looks healthy, though its update is what ruins the weights."""
    every_step = {"steps": 20, "checkpoint": {"every": 1, "keep": keep}, "optimizer.max_skipped": 4}
    for _ in range(2):  # a resume remembers
        with pytest.raises(RunError, match=r"healthy checkpoint, \S*step-00000004, is kept; .* remove the later"):
            Trainer(tiny.config(stored, every_step | {"optimizer.lr": 1e30})).fit()
    healthy, *later = tiny.checkpoints(stored)
    assert (healthy, len(later)) == ("step-00000004", keep)
    caplog.clear()
    StoredRun(stored)
    assert "may have diverged: since step 6" in caplog.text

    for name in later:
        shutil.rmtree(stored / "checkpoints" / name)
    Trainer(tiny.config(stored, every_step | {"steps": 8})).fit()
    assert tiny.results(stored) == unbroken and len(tiny.checkpoints(stored)) == keep


def test_a_stop_keeps_the_healthy_checkpoint_and_a_loss_that_stays_high_is_told(stored, caplog):
    config = tiny.config(stored, {"steps": 9, "checkpoint": {"every": 1, "keep": 1}, "optimizer.lr": 30})
    trainer = Trainer(config)
    trainer.step()
    trainer.close()
    assert tiny.checkpoints(stored) == ["step-00000004", "step-00000005"]
    trainer.fit()
    assert tiny.checkpoints(stored) == ["step-00000004", "step-00000009"]
    told = [message.partition(":")[0] for message in caplog.messages if "since step 6" in message]
    assert told == [f"the checkpoint of step {step} may have diverged" for step in (7, 9)]


def health_after(losses, **more):
    """With a checkpoint at every step."""
    health = Health()
    for step, loss in enumerate(losses, 1):
        health.after({"step": step, "loss": loss, "targets": 1, "skipped": False} | more)
        health.untried_checkpoint = step
    json.dumps(vars(health), allow_nan=False)
    return health.healthy_checkpoint, health.unhealthy_since


def test_a_loss_that_stays_finite_can_diverge_too():
    assert health_after([11, 8, 5, 4, 3]) == (4, None)
    assert health_after([3, 3, 3, 900, 40, 7]) == (2, 4)
    assert health_after([3, 3, 3, 900, 3.5]) == (4, None)
    assert health_after([3] * 10 + [3 + n / 64 for n in range(1, 400)]) == (136, 138)
    assert health_after([float("nan")] * 3) == (None, 1)
    assert health_after([3, 3, 3], skipped=True, loss_scale=2.0**16) == (None, None)
