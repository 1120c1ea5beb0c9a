"""Checksums for a run's copy of its tokenizer, in which a flipped bit could give other tokens and no error."""

import json
import zlib

from hotspa_jax import storage
from hotspa_jax.config import Config
from hotspa_jax.data.tokenizer import KEPT, keep_tokenizer
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Location

CHECKSUMS = "checksums.json"


def write_tokenizer_copy(config: Config) -> None:
    if contents := keep_tokenizer(config):
        checksums = {name: [len(content), zlib.crc32(content)] for name, content in sorted(contents.items())}
        storage.replace_file(config.output_dir / KEPT / CHECKSUMS, json.dumps(checksums))


def check_tokenizer_copy(run_dir: Location) -> None:
    """Refuse a copy that has changed since it was written. An older version's has no checksums."""
    folder = run_dir / KEPT
    if not (folder / CHECKSUMS).exists():
        return
    for name, checksum in storage.read_json(folder / CHECKSUMS).items():
        path = folder / name
        if not path.is_file() or storage.size_and_checksum(path) != checksum:
            raise InputError(f"{path} is not as {CHECKSUMS} records it, and the run's next start copies it anew")
