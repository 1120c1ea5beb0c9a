import csv
import gzip
import io
import json
import os
import tracemalloc
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotspa_jax.data.fields import MAX_RECORD_BYTES, BadPart
from hotspa_jax.data.formats.json_files import read_json
from hotspa_jax.data.formats.parquet import read_parquet
from hotspa_jax.data.reading import Reading
from hotspa_jax.errors import InputError

TEXTS = [f'{n} Grüße\u2028世界🙂 "],[\\\n' * (n % 7 + 1) for n in range(150)]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
ARRAY = json.dumps(RECORDS, indent=2, ensure_ascii=False).encode()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table), file, **options)
    return file.getvalue()


def arrow(new_writer, **options):
    file = io.BytesIO()
    table = pa.Table.from_pylist(RECORDS)
    with new_writer(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=100)
    return file.getvalue()


def delimited(rows, separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows(rows)
    return file.getvalue()


FILES = {
    "a.arrow": arrow(pa.ipc.new_stream),
    "a.feather": arrow(pa.ipc.new_file, compression="lz4"),
    "a.jsonl.gz": gzip.compress(LINES),
    "members.JSON.GZ": gzip.compress(LINES[:999]) + gzip.compress(LINES[999:]),
    "frames.jsonl.zst": zstd(LINES[:999]) + zstd(LINES[999:]),
    "a.json": b"\xef\xbb\xbf\r\n" + ARRAY.replace(b"\n", b"\r\n"),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "array.json.zst": zstd(ARRAY),
    "array.json.gz": gzip.compress(ARRAY),
    "a.parquet": parquet(RECORDS, row_group_size=100),
    "large.parquet.gzip": parquet({"text": pa.array(TEXTS, pa.large_string())}, compression="gzip"),
    "categories.parquet": parquet({"text": pa.array(TEXTS).dictionary_encode()}),
}


def test_every_format_gives_the_same_documents(write, corpus_of, texts_of):
    for name, content in FILES.items():
        folder = write(f"data/{name}", content).parent
    write("data/z.txt.gz", gzip.compress(b"last"))
    assert texts_of(corpus_of(folder)) == TEXTS * len(FILES) + ["last"]


def test_a_table_may_mix_kinds_of_record(write, corpus_of):
    messages = [{"role": "user", "content": "Q", "name": "N"}, {"role": "assistant", "content": "A"}]
    records = [{"text": "a"}, {"input_ids": [1, 2]}, {"messages": messages}, {"prompt": "Q", "completion": "A"}]
    columns = {key: [record.get(key) for record in records] for one in records for key in one}
    assert corpus_of(write("a.parquet", parquet(columns))).digest == corpus_of(documents=records).digest


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_off_is_refused(write, corpus_of, name):
    for size in (9, len(FILES[name]) // 2, len(FILES[name]) - 1):
        with pytest.raises(InputError, match=f"{name}.*cut off"):
            corpus_of(write(name, FILES[name][:size]))


def not_utf8():
    return pa.array([b"a"] * 69 + [b"caf\xe9"]).view(pa.string())


def flipped(content):
    return content.replace(b"needle", b"noodle", 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"}, {"text": null}]', ", record 2: 'text' should be text, got null"),
        ("a.json", b'[{"text": "a"}, "b"]', ", record 2: should be a JSON object, got 'b'"),
        ("a.json", b'[{"text": "a"}, {"text": "caf\xe9"}]', ", record 2: the byte 0xe9 is not UTF-8"),
        ("a.json", b'[{"text": "a"}, {"text": "\\ud83d"}]', ", record 2: 'text' has the lone surrogate"),
        ("a.json", b'[{"text": "a"} {"text": "b"}]', ", record 1: not valid JSON: a comma or ] should follow"),
        ("a.json", b'[{"text": "a"},]', ", record 2: not valid JSON: Expecting value, near '[^']*'$"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', ", record 1: not valid JSON: more follows the array"),
        ("a.json", b"[" * 200_000, ", record 1: the JSON is nested too deeply"),
        ("a.json", b" [ ] ", ": the array is empty"),
        ("a.json", ARRAY.decode().encode("utf-16"), ", line 1: the byte 0xff is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"text": 1}'), ", line 2: 'text' should be text, got 1"),
        ("a.jsonl.gz", flipped(gzip.compress(b'{"text": "needle"}\n', 0)), ".* damaged or not gzip: CRC"),
        ("a.jsonl.zst", LINES, ": the file is cut off, damaged or not zstd"),
        ("a.jsonl.zst", zstd(b""), ": the file is empty"),
        ("a.gz", gzip.compress(LINES), ": its name does not tell its format"),
        ("a.parquet", parquet([{"body": "a", "prompt": "b"}]), ": the table has none .* columns are 'body', 'prompt'"),
        ("a.parquet", parquet({"text": ["a"] * 99 + [None]}, row_group_size=70), ", record 100: .* got null"),
        ("a.parquet", parquet({"text": [1.5]}), ", record 1: 'text' should be text, got 1.5"),
        ("a.parquet", parquet({"text": not_utf8()}), ", record 70: the byte 0xe9 is not UTF-8"),
        ("a.parquet", parquet({"text": pa.array([], pa.string())}), ": the table has no rows"),
        (
            "a.parquet",
            flipped(parquet({"text": ["needle"]}, compression=None, write_page_checksum=True)),
            ": cut off, damaged or not Parquet",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(tmp_path, write, corpus_of, name, content, message):
    with pytest.raises(InputError, match=name + message):
        corpus_of(write(name, content))
    assert not list(tmp_path.glob("cache/*/"))


LETTERS = 'a é🙂\\"\n[]{},'
VALUES = st.recursive(st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(LETTERS), st.lists, max_leaves=4)


@settings(max_examples=30)
@given(
    records=st.lists(st.dictionaries(st.text(LETTERS), VALUES, max_size=2), min_size=1, max_size=4),
    window=st.integers(1, 30),
    indent=st.none() | st.just(1),
)
def test_an_array_reads_the_same_wherever_its_reads_end(records, window, indent):
    def read(content):
        return [fields for _, fields in read_json(io.BufferedReader(io.BytesIO(content)), Reading("text", 256))]

    content = json.dumps(records, indent=indent, ensure_ascii=window % 2).encode()
    with mock.patch("hotspa_jax.data.formats.json_files._READ", window):
        assert read(content) == records
        with pytest.raises(BadPart):
            read(content[: max(len(content) - window, 1)])


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.jsonl.gz", "a.jsonl.zst", "a.json.zst", "a.txt.zst"])
def test_a_huge_record_is_refused_without_reading_it_all(write, corpus_of, name):
    pack = gzip.compress if name.endswith("gz") else zstd
    start = b'[{"text": "' if ".json." in name else b'{"text": "'
    if name.endswith(("gz", "zst")):
        path = write(name, pack(start) + pack(b"a" * 2**20) * 4096)
    else:
        os.truncate(path := write(name, start), 16 * MAX_RECORD_BYTES)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}.* is past the limit of 64 MiB"):
            corpus_of(path)
        assert tracemalloc.get_traced_memory()[1] < 4 * MAX_RECORD_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [1, 9])
def test_a_huge_record_in_a_table_is_refused(write, corpus_of, monkeypatch, rows):
    monkeypatch.setattr("hotspa_jax.data.formats.parquet.MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr("hotspa_jax.data.formats.columns.MAX_RECORD_BYTES", 1000)
    if rows == 1:  # the page's header is enough
        monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)
    path = write("a.parquet", parquet({"text": ["a"] * (rows - 1) + ["a" * 2000]}))
    with pytest.raises(InputError, match=f"a.parquet, record {rows}: the record is past the limit"):
        corpus_of(path)


def test_a_tool_call_in_a_table_gains_no_other_calls_arguments():
    records = [
        {"messages": [{"role": "assistant", "tool_calls": [{"arguments": call}]}], "tools": [{"parameters": call}]}
        for call in ({"city": "Oslo"}, {"days": [1, None]})
    ]
    assert [fields for _, fields in read_parquet(io.BytesIO(parquet(records)), Reading("text", 256))] == records


def test_a_table_with_two_columns_of_text_is_refused():
    with pytest.raises(BadPart, match="more than one column 'text'"):
        list(read_parquet(io.BytesIO(parquet(pa.table([["a"], ["b"]], ["text", "text"]))), Reading("text", 256)))


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "data_page_version": "2.0"}])
def test_an_oversized_page_is_refused_before_it_is_unpacked(write, corpus_of, texts_of, monkeypatch, options):
    monkeypatch.setattr("hotspa_jax.data.formats.parquet.MAX_PAGE_BYTES", 50_000)
    options |= {"compression": "zstd", "data_page_size": 1, "write_batch_size": 100}
    dense = [os.urandom(400).hex() for _ in range(300)]  # pages past the limit, but the file is as large
    assert texts_of(corpus_of(write("a.parquet", parquet({"text": dense}, **options)))) == dense
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)
    path = write("b.parquet", parquet({"text": ["a"] * 250 + ["a" * 60_000]}, **options))
    with pytest.raises(InputError, match=r"b.parquet, record 1: a page of the 251 records .* is past the limit"):
        corpus_of(path)


def test_maps_and_json_in_a_table_are_objects():
    call = pa.struct([("arguments", pa.map_(pa.string(), pa.json_()))])
    schema = pa.schema(
        [("messages", pa.list_(pa.struct([("tool_calls", pa.large_list(call))]))), ("tools", pa.json_())]
    )
    stored = {"messages": [{"tool_calls": [{"arguments": {"a": '{"b": null}', "c": '"d"'}}]}], "tools": '[{"e": 1}]'}
    plain = pa.struct([("arguments", pa.map_(pa.string(), pa.string()))])
    as_texts = pa.schema(
        [("messages", pa.list_(pa.struct([("tool_calls", pa.large_list(plain))]))), ("tools", pa.string())]
    )
    table = pa.Table.from_pylist([stored], as_texts).cast(schema)
    ((_, fields),) = read_parquet(io.BytesIO(parquet(table)), Reading("text", 256))
    assert fields == {"messages": [{"tool_calls": [{"arguments": {"a": {"b": None}, "c": "d"}}]}], "tools": [{"e": 1}]}


def test_an_arrow_stream_that_is_cut_between_batches_is_refused(write, corpus_of):
    with pytest.raises(InputError, match=r"a\.arrow: cut off"):
        corpus_of(write("a.arrow", arrow(pa.ipc.new_stream)[:-8]))


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("start", ["", "\ufeff", "\r\n", "sep={}\r\n"])
def test_csv_as_spreadsheets_save_it(write, corpus_of, texts_of, separator, start):
    content = start.format(separator) + delimited([["id, or key", " text"], [], *enumerate(TEXTS), ["", ""]], separator)
    assert texts_of(corpus_of(write("a.csv", content), write("b.tsv.gz", gzip.compress(content.encode())))) == TEXTS * 2


def test_the_cells_of_a_csv_may_hold_any_kind_of_record(write, corpus_of):
    records = [
        {"text": "NA"},
        {"text": ""},
        {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]},
        {"prompt": "007", "completion": "1.0"},
        {"prompt": "", "completion": "A"},
    ]
    names = ["text", "input_ids", "labels", "prompt", "completion"]
    rows = [[n, *(record.get(name) for name in names)] for n, record in enumerate(records)]
    corpus = corpus_of(write("a.csv", delimited([["id", *names], *rows])))
    assert (corpus.digest, corpus.summary) == (
        corpus_of(documents=records).digest,
        corpus_of(documents=records).summary,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,body\n1,a\n", ": the table has none .* its columns are 'id', 'body'"),
        (b'id,text\n1,"a\nb"\n2,c,d\n', ", line 4: the row has 3 cells and the header has 2"),
        (b"text\none, two\n", ", line 2: the row has 2 cells"),
        (b'id,text\n1,a\n2,"cut\noff', ", line 3: the row is cut off or badly quoted"),
        (b"id,text\n1,a\nid,text\n", ", line 3: the header is repeated"),
        (b"id,text\n1,caf\xe9\n", ", line 2: the byte 0xe9 is not UTF-8"),
        (b"id,text\n", ": the table has no rows"),
    ],
)
def test_a_bad_csv_is_named(write, corpus_of, content, message):
    with pytest.raises(InputError, match=f"a.csv{message}"):
        corpus_of(write("a.csv", content))
