import ast
import gzip
import os

import pytest

from hotspa_jax.config import Config
from hotspa_jax.data.corpus import corpus_for
from hotspa_jax.data.reading import Reading, Traps
from hotspa_jax.data.sources import find_sources, read_records
from hotspa_jax.errors import InputError


def test_entries_keep_their_order_and_matches_are_sorted(tmp_path, write, corpus_of, texts_of, monkeypatch):
    for name in ["z[1].txt", "glob/b.md", "glob/a/deep.txt", "folder/2.TXT", "folder/1/x.txt"]:
        write(name, name)
    write("folder/3.json", [{"text": "one"}, {"text": "two"}])
    (tmp_path / "folder/loop").symlink_to(tmp_path / "folder")
    monkeypatch.setenv("HOME", str(tmp_path))
    texts = texts_of(corpus_of("~/z[1].txt", "~/glob/**", tmp_path / "folder"))
    assert texts == [
        "z[1].txt",
        "glob/a/deep.txt",
        "glob/b.md",
        "folder/1/x.txt",
        "folder/2.TXT",
        "one",
        "two",
    ]


def test_what_a_folder_skips_is_reported(write, corpus_of, texts_of):
    write("data/logo.png", b"\x89PNG")
    hidden = write("data/.notes.txt", "hidden")
    corpus = corpus_of(write("data/a.txt", "kept").parent)
    assert texts_of(corpus) == ["kept"]
    assert corpus.summary.endswith(f"2 hidden or unknown files skipped, first {hidden}")


@pytest.mark.parametrize("entry", ["", "run", "**", "**/*.json*"])
def test_a_runs_own_files_are_not_data_but_data_beside_them_is(tmp_path, write, console, texts_of, entry):
    write("run/a.jsonl", [{"text": "beside"}])
    write("run/reference.jsonl", [{"text": "answers"}])
    write("run/more/metrics.jsonl", [{"text": "namesake"}])
    data = {"files": str(tmp_path / entry), "batch_documents": 1}
    settings = {"output_dir": str(tmp_path / "run"), "steps": 1, "model": {}, "buckets": [{"max_len": 16}]}
    config = Config.parse({**settings, "data": data, "compile_cache": str(tmp_path / "programs")}, "test")
    first = corpus_for(config, 256, console)
    for name in ["run.json", "metrics.jsonl", "metrics.jsonl.1", "checkpoints/step-00000002/checkpoint.json"]:
        write(f"run/{name}", {"step": 1})
    for name in [
        "run/profile/step-2/trace.json.gz",
        "run/compiled/jit_f-00-cache",
        "programs/checked",
        "run/reference.npz",
    ]:
        write(name, b"")
    second = corpus_for(config, 256, console)
    assert (sorted(texts_of(second)), second.summary) == (["answers", "beside", "namesake"], first.summary)


@pytest.mark.parametrize("entry", ["", "**", "**/*.json"])
def test_a_cache_inside_the_data_folder_is_not_data(tmp_path, write, corpus_of, texts_of, entry):
    write("a.json", [{"text": "kept"}])
    first, second = corpus_of(tmp_path / entry), corpus_of(tmp_path / entry)
    assert texts_of(second) == ["kept"]
    assert second.summary == first.summary


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("gone.jsonl", "gone.jsonl does not exist"),
        ("*.ndjson", r"\*.ndjson matches no file"),
        ("empty.jsonl", "empty.jsonl is empty"),
        ("blank.jsonl", "blank.jsonl: the file is empty"),
        ("blank.txt", "blank.txt: the file is empty"),
        ("pictures", "pictures holds no file that can be read"),
        ("pictures/a.png", "a.png: its name does not tell its format; .* .jsonl"),
        ("shards", "b.tar.gz: archives are not read"),
        ("table.xlsx", "table.xlsx: .* convert it to JSON Lines"),
        ("pipe.jsonl", "pipe.jsonl is not a regular file"),
        ("link.jsonl", "cannot read .*link.jsonl: No such file"),
    ],
)
def test_unusable_files_are_named(tmp_path, write, corpus_of, entry, message):
    for name in ["pictures/a.png", "shards/a.txt", "shards/b.tar.gz", "table.xlsx"]:
        write(name, "x")
    write("empty.jsonl", "")
    write("blank.jsonl", "\ufeff\r\n \n")
    write("blank.txt", "\ufeff\n")
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "link.jsonl").symlink_to("nowhere")
    with pytest.raises(InputError, match=message):
        corpus_of(tmp_path / entry)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON: Unterminated string starting at column 10"),
        (b'{"text": "a"}{"text": "b"}', "not valid JSON: Extra data"),
        pytest.param(b"[" * 200_000, "the JSON is nested too deeply", id="deep"),
        (b'[{"text": "a"}]', "should be a JSON object, got [{'text': 'a'}]"),
        (
            b'{"body": "a", "id": 1}',
            "(data.text_key), 'input_ids', 'messages', 'conversations', 'instruction' with 'output', "
            "and 'prompt' with 'completion'; its keys are 'body', 'id'",
        ),
        (b'{"text": null}', "'text' should be text, got null"),
        (b'{"text": 12}', "'text' should be text, got 12"),
        (b'{"text": "caf\xe9"}', "the byte 0xe9 is not UTF-8"),
        (b'{"text": "a\\ud83d"}', "lone surrogate '\\ud83d' at character 2"),
        (b'{"input_ids": "1 2"}', "input_ids should be a list of integers, got '1 2'"),
        (b'{"input_ids": [1, 2.0]}', "input_ids[1] should be an integer, got 2.0"),
        (b'{"input_ids": [1, true]}', "input_ids[1] should be an integer, got True"),
        (b'{"input_ids": [[1, 2]]}', "input_ids[0] should be an integer, got [1, 2]"),
        (b'{"input_ids": [1, -100]}', "input_ids[1] is -100"),
        (b'{"input_ids": [255, 256]}', "input_ids[1] is 256, but the model's vocabulary of 256"),
        (b'{"input_ids": [4294967297]}', "input_ids[0] is 4294967297"),
        (b'{"input_ids": [1, 100000000000000000000]}', "input_ids[1] is 100000000000000000000"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_stored(tmp_path, write, corpus_of, line, message):
    path = write("a.jsonl", b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(InputError) as error:
        corpus_of(path)
    assert str(error.value).startswith(f"{path}, line 3: ")
    assert message in str(error.value)
    assert not list(tmp_path.glob("cache/*/"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xef\xbb\xbfone\ntwo\n\xe9t\xe9", "line 3: the byte 0xe9 is not UTF-8"),
        ("text".encode("utf-16"), "line 1: the byte 0xff is not UTF-8"),
        ("text".encode("utf-16-le"), "line 1: a NUL byte"),
        pytest.param(gzip.compress(b"text"), "line 1: the byte 0x8b is not UTF-8", id="gzip"),
    ],
)
def test_a_text_file_must_be_utf8(write, corpus_of, content, message):
    with pytest.raises(InputError, match=f"a.txt, {message}"):
        corpus_of(write("a.txt", content))


def test_how_a_file_was_saved_changes_nothing(write, corpus_of, texts_of):
    text = "Grüße\u2028世界\x85🙂\n\nend\n"
    lines = write("plain.jsonl", [{"content": text}] * 2).read_bytes().replace(b"\n", b"\r\n \r\n")
    files = (
        write("a.jsonl", b"\xef\xbb\xbf" + lines.rstrip()),
        write("a.txt", "\ufeff" + text.replace("\n", "\r\n")),
    )
    assert texts_of(corpus_of(*files, text_key="content")) == [text] * 3


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, write):
    sources, _ = find_sources([str(write("a.jsonl", [{"text": "a"}]))], tmp_path / "cache")
    write("a.jsonl", [{"text": "a"}, {"text": "b"}])
    with pytest.raises(InputError, match="changed while it was being read"):
        list(read_records(sources, Reading("text", 256), Traps()))


def test_the_standard_library_gives_whole_definitions(tmp_path):
    sources, _ = find_sources(["python:stdlib"], tmp_path)
    assert 3e6 < sum(source.size for source in sources) < 15e6
    assert not any({"test", "site-packages"} & set(source.path.parts[-3:]) for source in sources)

    functools = [source for source in sources if source.path.name == "functools.py"]
    texts = [text for text, _, _ in read_records(functools, Reading("text", 256), Traps())]
    names = [node.name for text in texts for node in ast.parse(text).body]
    assert len(names) == len(texts)
    assert {"wraps", "partial", "lru_cache"} <= set(names)
