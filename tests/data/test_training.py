"""From files, through the real loader, to the update."""

import gzip
import json
import shutil

import jax
import numpy as np
import pytest

from hotspa_jax import Trainer
from hotspa_jax.config import Config
from hotspa_jax.errors import InputError
from tests.data.test_formats import parquet, zstd

MODEL = {"vocab_size": 256, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture
def trainer_for(tmp_path, programs):
    def trainer_for(name, files=(), documents=None, buckets=({"max_len": 64},), shuffle=True):
        config = {
            "output_dir": tmp_path / "runs" / name,
            "compile_cache": programs,
            "steps": 9,
            "precision": "fp32",
            "cpu_devices": 2,
            "dispatch": "by_length",
            "model": MODEL | {"initializer_range": 0.5},
            "data": {"files": files, "batch_documents": 4, "shuffle": shuffle},
            "optimizer": {"lr": 0.01},
            "buckets": buckets,
        }
        return Trainer(Config.parse(config, "test"), documents=documents)

    return trainer_for


def steps(trainer, count, *keys):
    return [tuple(metrics[key] for key in keys) for metrics in (trainer.step() for _ in range(count))]


def test_every_format_gives_the_same_losses(write, trainer_for):
    texts = [f"{n} é🙂\n" * (n + 1) for n in range(6)]
    records = [{"text": text} for text in texts]
    lines = write("a.jsonl", records).read_bytes()
    files = [
        write("a.jsonl.gz", gzip.compress(lines)),
        write("a.jsonl.zst", zstd(lines)),
        write("a.json", json.dumps(records, indent=1)),
        write("a.parquet", parquet(records)),
        next(iter({write(f"folder/{n}.txt", text).parent for n, text in enumerate(texts)})),
    ]
    expected = steps(trainer_for("lines", str(files[0].with_suffix(""))), 3, "loss", "grad_norm", "targets")
    assert len(set(expected)) == 3
    for path in files:
        assert steps(trainer_for(path.name, str(path)), 3, "loss", "grad_norm", "targets") == expected


def test_the_loss_is_the_mean_over_answers_alone(trainer_for):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(["Q", "yes", "R", "no"])]
    unanswered = {"prompt": "q" * 70, "completion": "a"}
    documents = [{"messages": turns}, {"prompt": "2+2=", "completion": "4"}, "text", *[unanswered] * 5]
    # Each document as pieces that are in turn not trained and trained.
    pieces = [
        [b"\xfeuser: Q\xffassistant: ", b"yes\xff", b"user: R\xffassistant: ", b"no\xff"],
        [b"\xfe2+2=", b"4\xff"],
        [b"\xfe", b"text\xff"],
    ]
    buckets = [{"max_len": 16}, {"max_len": 64, "cp": 2}]
    trainer = trainer_for("chats", documents=documents, buckets=buckets, shuffle=False)
    ids = np.array([list(b"".join(parts).ljust(64)) for parts in pieces])
    logits, losses = jax.jit(jax.vmap(trainer.model))(ids), []
    for row, scores, parts in zip(ids, np.asarray(jax.nn.log_softmax(logits)), pieces, strict=True):
        trained = np.flatnonzero(np.repeat(np.arange(len(parts)) % 2, list(map(len, parts))))
        losses += list(-scores[trained - 1, row[trained]])

    first, second = steps(trainer, 2, "targets", "skipped", "loss")
    assert first == (14, False, pytest.approx(np.mean(losses), rel=1e-5))
    assert second[:2] == (0, True)


def test_a_mixture_is_drawn_by_weight_resumes_and_notices_other_weights(tmp_path, write, trainer_for):
    short = write("short.jsonl", [{"input_ids": [n, n]} for n in range(5)])
    long = write("long.jsonl", [{"input_ids": [n] * 11} for n in range(20)])

    def mixed(name, weight):
        return trainer_for(name, [{"path": str(short), "weight": weight}, str(long)])

    trainer = mixed("whole", 3)
    assert steps(trainer, 2, "targets") == [(13,), (13,)]
    trainer.save()
    shutil.copytree(tmp_path / "runs/whole", tmp_path / "runs/stopped")
    with pytest.raises(InputError, match=r"other data: .*data.files.* was .*3.0.* and is now .*2.0"):
        mixed("stopped", 2)
    assert steps(mixed("stopped", 3), 3, "step", "loss") == steps(trainer, 3, "step", "loss")
