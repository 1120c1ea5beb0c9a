"""Preference pairs, prompts and extras, from records to documents."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hotspa_jax.config import DataConfig
from hotspa_jax.data.corpus import open_corpus
from hotspa_jax.data.show import shown_documents
from hotspa_jax.data.tokenizer import BYTES
from hotspa_jax.errors import InputError

ASKS = [{"role": "user", "content": "Sky?"}]
BLUE, GREEN = ([{"role": "assistant", "content": text}] for text in ("It is blue.", "It is green."))
PAIR = {"prompt": "The sky", "chosen": " is blue.", "rejected": " is green."}


@pytest.fixture
def opened(tmp_path, console):
    def opened(kind, *files, documents=None, max_len=99, **settings):
        config = DataConfig(files=[f if isinstance(f, dict) else str(f) for f in files], batch_documents=2)
        places = {"cache_dir": tmp_path / "cache", "console": console, "documents": documents}
        return open_corpus(config, tokenizer="bytes", vocab_size=256, max_len=max_len, kind=kind, **places, **settings)

    return opened


def shown(corpus):
    return [text.plain for text in shown_documents(corpus, BYTES, 99)][1::2]


def answers(corpus):
    numbers = np.arange(len(corpus.lengths))
    pairs = zip(corpus.read(numbers), corpus.trained(numbers), strict=True)
    return [BYTES.decode(ids[1:] if mask is None else ids[1:][mask[1:]]).strip() for ids, mask in pairs]


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": ASKS + BLUE, "rejected": ASKS + GREEN},
        {"prompt": "Sky?", "chosen": ASKS + BLUE, "rejected": ASKS + GREEN},
        {"prompt": ASKS, "chosen": ASKS + BLUE, "rejected": ASKS + GREEN},
        {"prompt": "Sky?", "chosen": BLUE, "rejected": GREEN},
        {"prompt": ASKS, "chosen": "It is blue.", "rejected": GREEN[0]},
    ],
)
def test_every_spelling_of_a_chats_pair_gives_the_same_documents(opened, record, caplog):
    plain = opened("pairs", documents=[{"prompt": ASKS, "chosen": BLUE, "rejected": GREEN}])
    assert answers(plain) == ["It is blue.", "It is green."] and "Sky?" in shown(plain)[1]
    assert opened("pairs", documents=[record]).digest == plain.digest and not caplog.text


def test_texts_are_trained_from_the_prompts_end_and_an_answer_may_be_empty(opened):
    implicit = {"chosen": "The sky is blue.", "rejected": "The sky is green."}
    corpus = opened("pairs", documents=[PAIR, implicit, PAIR | {"rejected": ""}])
    assert answers(corpus) == ["is blue.", "is green.", "blue.", "green.", "is blue.", ""]
    assert corpus.targets[-1] == 1 and corpus.summary.startswith("3 pairs of 6 documents")


def test_tables_hold_pairs_and_all_columns_of_prompts(opened, write):
    records = [PAIR | {"Level": "3"}, {"prompt": "a, b", "chosen": '"c"', "rejected": "", "Level": "=1"}]
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows([["Prompt", "Chosen", "Rejected", "Level"], *map(dict.values, records)])
    paths = [
        write("a.jsonl", records),
        write("a.csv", "\ufeff" + text.getvalue().replace("\r\n", ";;\r\n")),
        write("a.parquet", b""),
    ]
    pq.write_table(pa.Table.from_pylist(records), paths[2])
    assert len({opened("pairs", path).digest for path in paths}) == 1
    for path in paths:
        prompts = opened("prompts", path)
        assert [(own["prompt"], own["Level"]) for own in prompts.columns] == [("The sky", "3"), ("a, b", "=1")]
        assert prompts.read([1])[0].tolist() == BYTES.prompt("a, b").tolist()


def test_batches_of_a_mixture_keep_pairs_whole_and_a_long_answer_is_cut(opened, write):
    long = {"prompt_ids": [1], "chosen_ids": [2] * 30, "rejected_ids": [3]}
    files = (
        {"path": str(write("a.jsonl", [long] * 3)), "weight": 1},
        {"path": str(write("b.jsonl", [PAIR])), "weight": 1},
    )
    corpus = opened("pairs", *files, max_len=20)
    assert corpus.lengths.tolist() == [20, 2] * 3 + [18, 19]
    batches = corpus.batches(DataConfig(batch_documents=2, shuffle=False), 0, 1).at(0)
    assert [corpus.documents_of(batch.numbers).tolist() for batch in batches] == [[0, 1, 6, 7], [2, 3, 6, 7]]


@pytest.mark.parametrize(
    ("kind", "record", "message"),
    [
        ("pairs", {"text": "a"}, "has the keys 'text', but dpo needs 'chosen' and 'rejected'"),
        ("pairs", PAIR | {"rejected": None}, "'rejected' should be text, got null"),
        ("pairs", {"question": "Sky?", "chosen": "Blue", "rejected": "Red"}, "if 'question' is the prompt, name it"),
        ("pairs", {"chosen": BLUE, "rejected": GREEN}, "has no 'prompt'"),
        ("pairs", {"chosen": ASKS + BLUE, "rejected": ASKS + ASKS}, "'rejected' has no 'assistant' message"),
        ("pairs", {"prompt_ids": [1], "chosen_ids": [256], "rejected_ids": [2]}, r"chosen_ids\[0\] is 256"),
        ("pairs", {"prompt_ids": [], "chosen_ids": [1], "rejected_ids": [2]}, "prompt_ids is empty"),
        ("prompts", {"question": "Sky?"}, "grpo needs 'prompt'"),
        ("prompts", {"prompt": ""}, "'prompt' should be a text or a list of messages"),
        ("prompts", {"prompt": ASKS + BLUE}, "ends with the assistant's message"),
        ("prompts", {"prompt": "a" * 99}, "the document has 100 tokens, past max_len, 99"),
        ("documents", PAIR, "the record has .* preference pairs need objective.name: dpo"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(opened, write, kind, record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        opened(kind, write("a.jsonl", f"\n{json.dumps(record)}\n"))


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"rejected": " is blue."}, "teaches nothing"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is red."}, "stands twice"),
        ({"system": "Be brief."}, "they are left out"),
        ({"chosen": json.dumps(BLUE)}, "a list of messages written as JSON"),
    ],
)
def test_a_pair_that_is_likely_a_mistake_is_warned_of(opened, caplog, changes, warning):
    opened("pairs", documents=[PAIR | changes])
    assert warning in caplog.text


def test_extras_follow_their_tokens_through_padding_and_splitting(opened, write, caplog):
    padded = {"input_ids": [0, 1, 2, 3, 0], "attention_mask": [0, 1, 1, 1, 0], "extras": {"x": [10, 20, 30, 40]}}
    long = {"input_ids": list(range(7)), "extras": {"x": [1, 2, 3, 4, 5, 6]}}
    records = [padded, {"text": ""}, long, {"text": "a", "extras": {"x": True}}]
    path = write("a.jsonl", records)
    for source in {"documents": iter(records)}, {}:
        corpus = opened("documents", path, max_len=4, wants_extras=True, **source)
        assert [own["x"].tolist() for own in corpus.extras] == [[20, 30], [1, 2, 3], [5, 6], 1]
    assert not caplog.text
    assert opened("documents", path, max_len=4).digest != corpus.digest and "'extras' have no effect" in caplog.text
