"""`Trainer.generate`, and the way from texts and chats to token ids and back."""

import json

import numpy as np
import pytest

from hotspa_jax import InputError, Trainer
from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.decoding import sizes
from hotspa_jax.decoding.text import TextCodec
from tests import tiny
from tests.decoding import pair
from tests.decoding.engines import SMALL
from tests.distributed.test_processes import run_pair
from tests.oracle import CASE
from tests.runs import MODEL
from tests.step.test_home import THREE_LAYERS
from tests.tools.test_generate import generate, greedy

CHAT = [{"role": "user", "content": "hi"}]


def trainer_for(folder, **changes):
    settings = {
        "output_dir": folder,
        "steps": 1,
        "precision": "fp32",
        "cpu_devices": 2,
        "model": MODEL,
        "data": {"batch_documents": 2},
        "optimizer": {"lr": 0.05, "schedule": "constant"},
        "buckets": [{"max_len": 32, "tp": 2}],
    }
    return Trainer(Config.parse(settings | changes, "test"), documents=["one text", "and another"])


def test_a_trainer_generates_from_its_current_weights_in_the_form_of_each_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "CPU", SMALL)
    trainer = trainer_for(tmp_path, steps=2)
    prompts = ["one", CHAT, np.array([254, *b"one"])]
    before = trainer.generate(prompts, max_tokens=12, temperature=0)
    trainer.step()
    text, answer, ids = trainer.generate(prompts, max_tokens=12, temperature=0)
    model = trainer.model
    assert text == greedy(model, [254, *b"one"], 12) != before[0]
    assert answer == greedy(model, [254, *b"user: hi", 255, *b"assistant: "], 12)
    assert bytes(id_ for id_ in ids if id_ < 254).decode(errors="replace") == text

    sampled = trainer.generate(prompts * 2, seed=3)
    assert sampled[:3] != sampled[3:] and sampled != trainer.generate(prompts * 2, seed=4)
    trainer.set_buckets([{"max_len": 32, "pp": 2}])
    assert trainer.generate(prompts * 2, seed=3) == sampled

    refusals = [
        ("one", "prompts: should be a list, even of one prompt, but is a str"),
        ([254, 1], r"prompts\[0\]: a prompt should be a text, a list of messages or a list of token ids, got 254"),
        (["one", [{"content": "hi"}]], r"prompts\[1\]: messages\[0\] should be an object with 'role'"),
        (["one", []], r"prompts\[1\] is empty"),
    ]
    for bad, message in refusals:
        with pytest.raises(InputError, match=message):
            trainer.generate(bad)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"model": MODEL | {"quantize": "nf4"}},
        {"model": MODEL | {"lora": None}, "compress": {"bits": 4, "group": 8, "sparsity": "2:4"}},
    ],
    ids=["nf4", "compress"],
)
def test_the_trainer_and_the_command_generate_from_the_weights_that_are_trained_with(
    tmp_path, monkeypatch, capsys, changes
):
    monkeypatch.setattr(sizes, "CPU", SMALL)
    trainer = trainer_for(tmp_path, **changes)
    trainer.step()
    expected = greedy(trainer.model, [254, *b"one"], 20)
    assert trainer.generate(["one"], max_tokens=20, temperature=0) == [expected]
    [sampled] = trainer.generate(["one"], max_tokens=20, seed=7)
    capsys.readouterr()
    assert generate(capsys, tmp_path, "--prompt", "one", "--max-tokens", "20", "--seed", "7") == sampled + "\n"


@pytest.mark.slow
def test_two_processes_both_return_one_devices_samples(tmp_path):
    errors = run_pair("tests.decoding.pair", tmp_path)
    alone = Trainer(tiny.config(tmp_path / "alone", THREE_LAYERS | {"cpu_devices": 1}))
    expected = alone.generate(pair.PROMPTS, max_tokens=9, seed=5)
    for rank in range(2):
        assert (tmp_path / f"seen-{rank}.json").exists(), errors
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        assert seen["samples"] == expected
        assert seen["other seeds"].endswith("seed is 0 on process 0, but 1 on process 1")
        assert "the digest of the prompts" in seen["other prompts"]
        assert "the prompt is empty" in seen["one is empty"]


def test_without_a_template_a_chat_is_paragraphs_as_in_training(monkeypatch):
    monkeypatch.setattr(TokenizerFiles, "chat_templates", {})
    assert TextCodec(TokenizerFiles("bytes"), 256).encode(CHAT).tolist() == [254, *b"hi\n\n"]


def test_text_needs_a_tokenizer_that_fits_the_model():
    with pytest.raises(InputError, match="text needs a tokenizer"):
        TextCodec(TokenizerFiles(str(CASE / "model")), 256).encode("hi")
    with pytest.raises(InputError, match="gives the id 254, but vocab_size is 100"):
        TextCodec(TokenizerFiles("bytes"), 100).encode("hi")
