"""Data and the token cache in a bucket, and data on a stand-in for the hub. The right corpus is that of a disk."""

import gzip
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, unquote, urlparse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rich.console import Console

from hotspa_jax import InputError, storage
from hotspa_jax.config import DataConfig
from hotspa_jax.data import cache
from hotspa_jax.data.corpus import open_corpus
from tests import buckets
from tests.data.test_megatron import indexed


def corpus_of(files, cache_dir):
    config = DataConfig(files=[str(entry) for entry in files], batch_documents=1)
    settings = {"tokenizer": "bytes", "vocab_size": 256, "max_len": 64, "console": Console(quiet=True)}
    return open_corpus(config, cache_dir=cache_dir, **settings)


def documents_of(corpus):
    return [tokens.tolist() for tokens in corpus.read(np.arange(len(corpus.lengths)))]


@pytest.fixture
def dataset(tmp_path):
    folder = tmp_path / "dataset"
    (folder / "train/more").mkdir(parents=True)
    (folder / "train/a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "zipped"}\n{"text": "twice"}\n'))
    (folder / "train/more/b [1].csv").write_text("text\na cell\n")
    pq.write_table(pa.table({"text": ["from", "parquet"]}), folder / "train/more-c.parquet")
    (folder / "test.jsonl").write_text('{"text": "held out"}\n')
    return folder


def test_a_bucket_gives_the_corpus_of_a_disk(dataset, bucket, tmp_path):
    for suffix, content in zip(("bin", "idx"), indexed([[[1, 2, 3]], [[4, 5], [6]]]), strict=True):
        (dataset / f"train/tokens.{suffix}").write_bytes(content)
    buckets.copy(dataset, bucket / "dataset")
    for entry in "", "train/**/*.*[vtz]", "train/tokens":
        expected = corpus_of([dataset / entry], tmp_path / "tokens")
        for cache_dir in bucket / "tokens", tmp_path / "tokens":
            found = corpus_of([bucket / "dataset" / entry], cache_dir)
            assert (found.digest, documents_of(found)) == (expected.digest, documents_of(expected))
    (bucket / "dataset/train/tokens.bin").write_bytes(bytes(12))
    with pytest.raises(InputError, match=r"tokens\.bin has changed since this job started"):
        found.read([0])
    for entry, problem in ("absent.jsonl", "does not exist"), ("*.arrow", "matches no file"):
        with pytest.raises(InputError, match=re.escape(f"data.files: {bucket}/{entry} {problem}")):
            corpus_of([bucket / entry], bucket / "tokens")


def test_one_process_builds_a_cache_which_counts_only_when_whole(bucket, monkeypatch):
    (bucket / "a.txt").write_text("first")
    builds = []
    write_store = cache.write_store
    monkeypatch.setattr(cache, "write_store", lambda folder, *rest: (builds.append(folder), write_store(folder, *rest)))
    with ThreadPoolExecutor() as pool:
        corpora = list(pool.map(lambda _: corpus_of([bucket / "a.txt"], bucket / "tokens"), range(3)))
    assert len(builds) == 1 and len({corpus.digest for corpus in corpora}) == 1

    (builds[0] / "metadata.json").unlink()  # as a killed build leaves it
    assert documents_of(corpus_of([bucket / "a.txt"], bucket / "tokens")) == documents_of(corpora[0])
    (bucket / "a.txt").write_text("other")
    assert corpus_of([bucket / "a.txt"], bucket / "tokens").digest != corpora[0].digest
    assert builds[0] == builds[1] != builds[2]


class Hub(http.server.BaseHTTPRequestHandler):
    """The hub's routes for the files of one dataset, org/name. A listing has one entry to a page."""

    def do_GET(self):
        url = urlparse(self.path)
        route = re.fullmatch(r"(?:/api)?/datasets/org/name(?:/(\w+)/main/?(.*))?", unquote(url.path))
        path = self.server.folder / (route[2] or "") if route else None
        if not (path and path.exists()):
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound" if route else "RepoNotFound"})
        if route[1] == "resolve":
            first, last = re.findall(r"\d+", self.headers.get("Range", "0-999999999"))
            return self.answer(206 if "Range" in self.headers else 200, path.read_bytes()[int(first) : int(last) + 1])
        if route[1] != "tree":
            return self.answer(200, b'{"id": "org/name", "sha": "main"}')
        entries = sorted(path.iterdir()) if path.is_dir() else []
        if not entries:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        page = int(parse_qs(url.query).get("cursor", [0])[0])
        link = {"Link": f'<http://{self.headers["Host"]}{url.path}?cursor={page + 1}>; rel="next"'}
        self.answer(200, json.dumps([self.entry(entries[page])]).encode(), link if page + 1 < len(entries) else {})

    def do_POST(self):
        names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        paths = (self.server.folder / name for name in names)
        self.answer(200, json.dumps([self.entry(path) for path in paths if path.exists()]).encode())

    def entry(self, path):
        kind = "directory" if path.is_dir() else "file"
        name = storage.path_in(self.server.folder, path)
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": f"{path.stat().st_mtime_ns:040x}"}

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_dataset_on_a_stand_in_for_the_hub(dataset, tmp_path):
    """In a process of its own, because the client reads its server's address as it is imported."""
    script = f"""if True:
        from pathlib import Path
        from tests.storage.test_data import corpus_of
        print(corpus_of(["hf://datasets/org/name"], Path({str(tmp_path)!r})).digest)
        corpus_of(["hf://datasets/org/other"], Path({str(tmp_path)!r}))
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder = dataset
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=99)
        hub.shutdown()
    assert done.stdout.strip() == corpus_of([dataset], tmp_path).digest, done.stderr
    assert done.stderr.endswith("InputError: data.files: hf://datasets/org/other does not exist\n")
