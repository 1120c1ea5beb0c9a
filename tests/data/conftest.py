import io
import json

import pytest
from rich.console import Console

from hotspa_jax.config import DataConfig
from hotspa_jax.data.corpus import open_corpus


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, a JSON object or a list of JSON Lines records to a file, and gives its path."""

    def write(name, content):
        if isinstance(content, dict):
            content = json.dumps(content)
        if isinstance(content, list):
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def console():
    return Console(file=io.StringIO())


@pytest.fixture
def corpus_of(tmp_path, console):
    def corpus_of(*files, tokenizer="bytes", vocab_size=256, max_len=4096, documents=None, **settings):
        config = DataConfig(files=[f if isinstance(f, dict) else str(f) for f in files], batch_documents=1, **settings)
        return open_corpus(
            config,
            tokenizer=str(tokenizer),
            vocab_size=vocab_size,
            max_len=max_len,
            cache_dir=config.cache_dir or tmp_path / "cache",
            console=console,
            documents=documents,
        )

    return corpus_of


@pytest.fixture
def tokens_of():
    return lambda corpus: [tokens.tolist() for tokens in corpus.read(range(len(corpus.lengths)))]


@pytest.fixture
def texts_of(tokens_of):
    """The documents of a corpus of byte tokens."""
    return lambda corpus: [bytes(tokens[1:-1]).decode() for tokens in tokens_of(corpus)]
