import numpy as np
import pytest

from hotspa_jax.config import Config
from hotspa_jax.data.corpus import corpus_for
from hotspa_jax.errors import InputError

DOCUMENTS = [[1, 2, 3, 4], list(range(10, 19)), [5], list(range(20, 28))]


@pytest.fixture
def path(write):
    return write("ids.jsonl", [{"input_ids": ids} for ids in DOCUMENTS])


def test_split_keeps_every_token(path, corpus_of, tokens_of):
    corpus = corpus_of(path, max_len=4)
    pieces = [[1, 2, 3, 4], [10, 11, 12, 13], [14, 15, 16, 17], [18], [5], [20, 21, 22, 23], [24, 25, 26, 27]]
    assert tokens_of(corpus) == pieces
    assert corpus.lengths.tolist() == [4, 4, 4, 1, 1, 4, 4]
    assert corpus.summary == "7 documents, 22 tokens; 2 longer than 4 split into 5; 2 of one token, with no target"


def test_truncate_reports_the_loss(path, corpus_of, tokens_of):
    corpus = corpus_of(path, max_len=4, overlong="truncate")
    assert tokens_of(corpus) == [ids[:4] for ids in DOCUMENTS]
    assert corpus.summary.startswith("4 documents, 13 tokens; 2 longer than 4 truncated, losing 9 tokens")


def test_error_names_the_first_overlong_document(path, write, corpus_of, tokens_of):
    assert tokens_of(corpus_of(path, max_len=9, overlong="error")) == DOCUMENTS
    with pytest.raises(InputError, match=r"ids.jsonl, line 2: the document has 9 tokens, past max_len, 8"):
        corpus_of(write("first.txt", "a"), path, max_len=8, overlong="error")
    with pytest.raises(InputError, match=r"documents\[2\]: the document has 9 tokens"):
        corpus_of(documents=["", *DOCUMENTS], max_len=8, overlong="error")


def test_read_gives_int32_in_the_order_asked(path, corpus_of):
    for corpus in corpus_of(path), corpus_of(documents=DOCUMENTS):
        corpus.read([2])[0][:] = 0  # the caller owns what it reads
        documents = corpus.read(np.array([2, 0, 2]))
        assert [tokens.tolist() for tokens in documents] == [[5], [1, 2, 3, 4], [5]]
        assert {tokens.dtype for tokens in documents} == {np.dtype(np.int32)}
        assert corpus.read([]) == []


def test_empty_records_are_counted_also_from_the_cache(write, corpus_of):
    path = write("a.jsonl", [{"text": ""}, {"text": "a"}, {"input_ids": []}])
    assert {corpus_of(path).summary for _ in range(2)} == {"1 document, 3 tokens; 2 empty records left out"}
    with pytest.raises(InputError, match="no documents: all 2 records are empty"):
        corpus_of(write("b.jsonl", [{"text": ""}] * 2))


def test_digest_follows_tokens_and_boundaries_alone(path, write, corpus_of):
    digest = corpus_of(path).digest
    parts = [write(f"{i}.ndjson", [{"input_ids": ids}]) for i, ids in enumerate(DOCUMENTS)]
    assert corpus_of(*parts, vocab_size=100_000, max_len=9).digest == digest
    assert corpus_of(documents=DOCUMENTS).digest == digest

    others = [
        corpus_of(documents=[[1, 2, 3, 0], *DOCUMENTS[1:]]),
        corpus_of(documents=[[1, 2, 3], [4, *DOCUMENTS[1]], *DOCUMENTS[2:]]),
        corpus_of(path, max_len=4),
        corpus_of(path, max_len=5),
        corpus_of(path, max_len=4, overlong="truncate"),
    ]
    assert len({digest, *(corpus.digest for corpus in others)}) == 6


def test_own_documents_take_the_place_of_files(tmp_path, corpus_of, tokens_of):
    documents = ["é", (1, np.int16(2)), np.array([3], np.uint8), range(2), {"text": "a"}, {"input_ids": [7]}]
    corpus = corpus_of("unused.jsonl", documents=iter(documents))
    assert tokens_of(corpus) == [[254, 0xC3, 0xA9, 255], [1, 2], [3], [0, 1], [254, 97, 255], [7]]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (None, "data.files: is required"),
        ([], "no documents"),
        ("one text", "documents should be an iterable of documents"),
        (["a", None], r"documents\[1\]: .* got null"),
        (["a", b"bytes"], r"documents\[1\]: .* got b'bytes'"),
        (["a", np.ones(2)], r"documents\[1\]: input_ids\[0\] should be an integer, got 1.0"),
        (["a", np.array([1, 256])], r"documents\[1\]: input_ids\[1\] is 256"),
    ],
)
def test_bad_own_documents_are_named(corpus_of, documents, message):
    with pytest.raises(InputError, match=message):
        corpus_of(documents=documents)


def test_messages_name_the_key_that_lists_the_files(tmp_path, console):
    data = {"data": {"batch_documents": 1}, "eval": {"files": "gone.jsonl"}}
    config = Config.parse({"output_dir": tmp_path, "steps": 1, "model": {}, **data, "buckets": [{"max_len": 8}]}, "")
    with pytest.raises(InputError, match=r"^eval.files: gone.jsonl does not exist"):
        corpus_for(config, 256, console, held_out=True)
