"""`Trainer.generate`, and the way from texts and chats to token ids and back."""

import numpy as np
import pytest

from hotspa_jax import InputError, Trainer
from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import TokenizerFiles
from hotspa_jax.decoding import sizes
from hotspa_jax.decoding.text import TextCodec
from tests.decoding.engines import SMALL
from tests.oracle import CASE
from tests.runs import MODEL
from tests.tools.test_generate import greedy

CHAT = [{"role": "user", "content": "hi"}]


def test_a_trainer_generates_from_its_current_weights_in_the_form_of_each_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "CPU", SMALL)
    settings = {
        "output_dir": tmp_path,
        "steps": 2,
        "precision": "fp32",
        "cpu_devices": 2,
        "model": MODEL,
        "data": {"batch_documents": 2},
        "optimizer": {"lr": 0.05, "schedule": "constant"},
        "buckets": [{"max_len": 32, "tp": 2}],
    }
    trainer = Trainer(Config.parse(settings, "test"), documents=["one text", "and another"])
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


def test_without_a_template_a_chat_is_paragraphs_as_in_training(monkeypatch):
    monkeypatch.setattr(TokenizerFiles, "chat_templates", {})
    assert TextCodec(TokenizerFiles("bytes"), 256).encode(CHAT).tolist() == [254, *b"hi\n\n"]


def test_text_needs_a_tokenizer_that_fits_the_model():
    with pytest.raises(InputError, match="text needs a tokenizer"):
        TextCodec(TokenizerFiles(str(CASE / "model")), 256).encode("hi")
    with pytest.raises(InputError, match="gives the id 254, but vocab_size is 100"):
        TextCodec(TokenizerFiles("bytes"), 100).encode("hi")
