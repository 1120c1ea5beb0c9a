"""Fixtures for a real S3 server, which the tests start on loopback."""

import itertools
import os

import pytest

from hotspa_jax import storage
from hotspa_jax.storage.clients import client
from tests import s3_server

_numbers = itertools.count()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not s3_server.is_installed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs minio; see docs/development.md")
    server = s3_server.S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    # For the rest of the session, so that a thread that outlives its test finds no other server.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(server.variables)
    yield server
    server.kill()


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    """The address of a new, empty bucket."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    name = f"bucket-{next(_numbers)}"
    client("s3").mkdir(name)
    return storage.locate(f"s3://{name}")


def copy(folder, target):
    """As `aws s3 sync` does, in either direction."""
    for name, file in storage.files_under(folder).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(file.read_bytes())
    return target
