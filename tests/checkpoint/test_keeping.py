"""When a run saves, which checkpoints it keeps, and how much a save takes."""

import shutil
import threading
import weakref

import jax
import numpy as np
import pytest

from hotspa_jax import InputError, Trainer
from hotspa_jax.checkpoint import arrays, lifecycle, saving, tiles
from hotspa_jax.checkpoint.best import Best
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.evaluation import HeldOut
from tests import tiny


def steps_of(folder):
    return [int(name.removeprefix("step-")) for name in tiny.checkpoints(folder) if name.startswith("step-")]


def test_the_best_are_saved_and_kept_through_a_resume(fresh, monkeypatch):
    losses = {0: 9.0, 1: 5.0, 2: 6.0, 3: 3.0, 4: 4.0, 5: 3.5, 6: float("nan"), 7: 7.0, 8: 8.0}
    score = HeldOut.score
    monkeypatch.setattr(HeldOut, "score", lambda *a: score(*a) | {"loss": losses[trainer.steps_done]})
    changes = {"eval": {"files": [str(tiny.DOCUMENTS)], "every": 1}, "checkpoint": {"keep": 1, "keep_best": 2}}
    for steps, kept in (4, [3, 4]), (8, [3, 5, 8]):
        trainer = Trainer(tiny.config(fresh, changes | {"steps": steps}))
        trainer.fit()
        assert steps_of(fresh) == kept
    assert StoredRun(fresh / "checkpoints/best").step == 3
    assert StoredRun(f"{fresh}/checkpoints/step-00000005").step == 5


@pytest.mark.parametrize("size", ["eval_targets", "eval_pairs", "eval_prompts"])
def test_losses_on_other_documents_are_not_compared(caplog, size):
    best = Best().after({"step": 1, "eval_loss": 1.0, size: 10}, 1)
    assert best.after({"step": 2, "eval_loss": 1.0, size: 10}, 1).steps == (1,) and not caplog.text
    assert best.after({"step": 2, "eval_loss": 2.0, size: 11}, 1).steps == (2,) and "anew" in caplog.text


def test_saves_by_the_clock(stored, monkeypatch):
    class Clock:
        now = 0.0
        monotonic = time = classmethod(lambda cls: cls.now)

    monkeypatch.setattr(lifecycle, "time", Clock)
    trainer = Trainer(tiny.config(stored, {"steps": 12, "checkpoint": {"every": "1h30min", "keep": 9}}))
    for _ in range(8):
        Clock.now += 35 * 60
        trainer.step()
    assert steps_of(stored) == [2, 4, 7, 10, 12]


def test_a_save_holds_no_more_on_the_host_than_it_may(stored, monkeypatch):
    """The state is 8,744 bytes, in tiles of 512 at most. Nothing is written until the save has had to wait."""
    room, held, most = 3000, {}, []
    is_full = threading.Event()
    write, add = arrays.Writer.write, saving._Backlog.add

    def to_host(batch):
        on_host = [tile._replace(data=tile.data.copy()) for tile in tiles.to_host(batch)]  # a copy, as from a GPU
        for tile in on_host:
            held[id(tile.data)] = tile.data.nbytes
            weakref.finalize(tile.data, held.pop, id(tile.data))
        most.append(sum(held.copy().values()))
        return on_host

    def watched_add(backlog, draft, batch):
        if sum(held.copy().values()) + sum(tile.data.nbytes for tile in batch) > room:
            is_full.set()
        add(backlog, draft, batch)

    def slow_write(writer, batch):
        assert is_full.wait(60)
        write(writer, [tile._replace(data=tile.data.copy()) for tile in batch])

    monkeypatch.setattr(saving, "to_host", to_host)
    monkeypatch.setattr(saving._Backlog, "add", watched_add)
    monkeypatch.setattr(arrays.Writer, "write", slow_write)
    trainer = Trainer(tiny.config(stored, {"steps": 5, "checkpoint.host_memory": f"{room} B"}))
    trainer.step()
    assert room / 2 < max(most) <= room
    jax.tree.map(np.testing.assert_array_equal, Trainer(tiny.config(stored, {"steps": 5}))._state, trainer._state)


@pytest.mark.parametrize("grid", [(80, 3584, 8192), (1, 4001, 8192), (32003, 4096), (2, 7), ()])
def test_chunks_divide_a_tile_and_are_of_a_fair_size(grid):
    chunk = tiles._chunk(grid, 4)
    assert all(whole % part == 0 for whole, part in zip(grid, chunk, strict=True))
    assert min(4 * np.prod(grid), tiles.SMALL_CHUNK_BYTES) <= 4 * np.prod(chunk) <= tiles.CHUNK_BYTES


def test_frozen_weights_are_written_once_and_checked_with_each_checkpoint(tmp_path):
    def config(folder, **changes):
        return tiny.config(folder, {"model.lora": {"rank": 1}, "model.hidden_size": 64, "cpu_devices": 1} | changes)

    def size(folder):
        return sum(path.stat().st_size for path in (folder / "state").rglob("*") if path.is_file())

    run = tmp_path / "run"
    first = Trainer(config(run, steps=2))
    first.fit()
    frozen = tiny.contents(run / "checkpoints/frozen")
    assert size(run / "checkpoints/step-00000002") < size(run / "checkpoints/frozen") / 2

    moved = shutil.copytree(run, tmp_path / "moved")
    jax.tree.map(np.testing.assert_array_equal, Trainer(config(moved, steps=2))._state, first._state)
    Trainer(config(run, steps=8, precision="bf16")).fit()
    assert tiny.checkpoints(run) == ["frozen", "step-00000006", "step-00000008"]
    assert tiny.contents(run / "checkpoints/frozen") == frozen  # and so still in fp32

    shutil.rmtree(moved / "checkpoints/step-00000002")
    Trainer(config(moved, steps=1, seed=1)).fit()  # a new run, which writes its own
    shutil.rmtree(moved / "checkpoints/step-00000001")
    shutil.copytree(run / "checkpoints/step-00000008", moved / "checkpoints/step-00000008")
    with pytest.raises(InputError, match=r"its frozen weights, in .*: they are those of another run"):
        StoredRun(moved)
    tiny.flip_a_bit(tiny.array_file(run / "checkpoints/frozen"))
    with pytest.raises(InputError, match=r"its frozen weights, in .*frozen: .* has changed"):
        Trainer(config(run))
