"""A bucket beside a disk: the same calls give the same answers."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hotspa_jax import InputError, cli, storage
from hotspa_jax.errors import RunError
from hotspa_jax.storage import appended
from tests import s3_server, tiny

NAMES = ["a.txt", "a/b.txt", "a/.hidden/c.txt", "a/d/e [1].txt", "a-b/f.txt", "a/ü +%20#&.txt", "z.md"]


def test_listings_and_patterns_are_those_of_a_disk(bucket, tmp_path):
    for root in bucket, tmp_path:
        for name in NAMES:
            (root / "x" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "x" / name).write_text(name)
    for pattern in "*", "**/*.txt", "a/**/*", "a*/?.txt", "a/.*/*", "[az].*", "a/d", "nothing/*":
        on_disk, in_bucket = (storage.matches(root / "x", pattern) for root in (tmp_path, bucket))
        assert [storage.path_in(bucket, x) for x in in_bucket] == [
            storage.path_in(tmp_path, x) for x in sorted(on_disk)
        ]
    assert {name: file.read_text() for name, file in storage.files_under(bucket / "x").items()} == {x: x for x in NAMES}
    with pytest.raises(FileNotFoundError) as caught:
        (bucket / "x/absent").read_bytes()
    assert (caught.value.strerror, caught.value.filename) == ("No such file or directory", f"{bucket}/x/absent")
    storage.remove_folder(bucket / "x/a")
    assert sorted(storage.files_under(bucket / "x")) == ["a-b/f.txt", "a.txt", "z.md"]


@pytest.mark.slow
def test_a_listing_longer_than_a_page(bucket):
    names = [f"{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: (bucket / "many" / name).write_bytes(b""), names))
    assert sorted(path.name for path in (bucket / "many").iterdir()) == names
    storage.remove_folder(bucket / "many")
    assert not (bucket / "many").exists()


def test_an_appended_file_is_what_a_disk_would_hold(bucket, monkeypatch):
    monkeypatch.setattr(appended, "PART_BYTES", 40)
    draw = random.Random(0)
    path = bucket / "log"
    file = storage.appended_file(path)
    expected = b""
    most_parts = 0
    for _ in range(60):
        action = draw.choice(["append"] * 7 + ["truncate", "close", "crash"])
        if action == "append":
            expected += (data := draw.randbytes(draw.randrange(1, 50)))
            file.append(data)
            file.sync()
        elif action == "truncate":
            expected = expected[: draw.randint(0, len(expected))]
            file.truncate(len(expected))
        elif action == "close":
            parts = {part: part.read_bytes() for part in (bucket / "log.parts").iterdir()}
            file.close()
            assert path.read_bytes() == expected and not (bucket / "log.parts").exists()
            for part, data in parts.items():  # as if it had crashed before it removed them
                part.write_bytes(data)
        else:
            file = storage.appended_file(path)
        most_parts = max(most_parts, len(list((bucket / "log.parts").iterdir())))
        with storage.appended_file(path).open() as reader:
            assert reader.read() == expected
    assert most_parts > 2


def test_a_download_is_kept_until_the_file_changes(bucket):
    (bucket / "f").write_bytes(b"one")
    first = storage.local_copy(bucket / "f")
    assert storage.local_copy(bucket / "f").stat() == first.stat()
    (bucket / "f").write_bytes(b"two")
    assert storage.local_copy(bucket / "f").read_bytes() == b"two"


def test_a_refusal_is_an_os_error_and_an_outage_is_not(bucket, server, monkeypatch):
    with pytest.raises(FileNotFoundError, match="The bucket does not exist"):
        storage.locate("s3://no-such-bucket/f").write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
        with pytest.raises(PermissionError, match="check this host's credentials"):
            (bucket / "f").exists()
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    server.kill()
    try:
        with pytest.raises(RunError, match=f"the store of {bucket}/f fails or cannot be reached"):
            (bucket / "f").exists()
    finally:
        server.start()


@pytest.mark.parametrize("key", ["output_dir", "data.files", "data.tokenizer", "model.from_pretrained", "eval.files"])
@pytest.mark.parametrize("address", ["s3://id:{}@b/x", "s3://id:a/{}@b/x", "s3://b/x?Signature={}", "https://b/x?s={}"])
def test_an_address_with_a_credential_is_refused_and_not_repeated(tmp_path, key, address):
    with pytest.raises(InputError, match=key) as caught:
        tiny.config(tmp_path, {key: address.format(s3_server.SECRET)})
    assert s3_server.SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "argument", ["data=s3://id:a/{}@b/x", "data.files=[s3://b/x?Signature={}", "s3://id:{}@b/x", "--config=gs://{}@b/x"]
)
def test_a_misplaced_address_is_shown_without_its_credential(argument, capsys):
    assert cli.main(["train", f"--config={tiny.FORMAT1}/config.yaml", argument.format(s3_server.SECRET)]) == 2
    assert s3_server.SECRET not in (message := capsys.readouterr().err) and "***" in message


@pytest.mark.parametrize(
    ("name", "value"), [("AWS_ENDPOINT_URL_S3", "http://me:{}@127.0.0.1:{}"), ("AWS_ACCESS_KEY_ID", "{}\r")]
)
def test_a_clients_error_is_shown_without_a_credential(bucket, monkeypatch, name, value):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv(name, value.format("a-made-up-word", deaf.getsockname()[1]))
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with pytest.raises(RunError) as caught:
            (bucket / "f").exists()
    assert "a-made-up-word" not in str(caught.value)


@pytest.mark.parametrize("text", ["hf://datasets/a/b@main/part-?.jsonl", "http://host:9000/b/me@home", "a?b=c d:e@f"])
def test_what_is_no_credential_stays(text):
    assert storage.without_credentials(text) == text


@pytest.mark.parametrize("key", ["output_dir", "continue_from", "data.cache_dir", "data.files"])
@pytest.mark.parametrize("address", [Path("s3://bucket/run"), " gs://bucket/run"])
def test_a_misspelt_address_is_not_taken_for_a_folder(key, address):
    with pytest.raises(InputError, match=f"{key}.*: an address starts with (s3|gs)://"):
        tiny.config("run", {key: address})
