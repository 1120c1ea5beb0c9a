"""Files on a disk or in a bucket. A `Location` is either: a `pathlib.Path`, or an `Address` that acts as one.

A disk has renames, appends and locks, and a bucket has none. This package gives each guarantee on both:

| guarantee | on a disk | in a bucket |
|---|---|---|
| `replace_file`: the old content or the new | a rename | one request |
| `staging`, `publish_folder`: whole or absent | a rename | a folder counts once its manifest is written |
| `AppendedFile` | an append | parts, sent in the background |
| one writer | `try_lock` | a `Lease` |
"""

from hotspa_jax.storage.address import Address, Location, check_address, is_address, locate
from hotspa_jax.storage.appended import AppendedFile, appended_file
from hotspa_jax.storage.credentials import without_credentials
from hotspa_jax.storage.files import (
    WRITE_ERRORS,
    check_format,
    checksum_of,
    files_under,
    filling,
    flush,
    is_intact,
    local_copy,
    matches,
    path_in,
    publish_folder,
    read_json,
    read_range,
    remove_folder,
    rename,
    replace_file,
    sealed,
    size_and_checksum,
    staging,
    try_lock,
    version_of,
)
from hotspa_jax.storage.lease import Lease
from hotspa_jax.storage.tensors import (
    kvstore,
    raise_if_store_failed,
    require_tensor_access,
    tensor_context,
    tensor_error,
)

__all__ = [
    "WRITE_ERRORS",
    "Address",
    "AppendedFile",
    "Lease",
    "Location",
    "appended_file",
    "check_address",
    "check_format",
    "checksum_of",
    "files_under",
    "filling",
    "flush",
    "is_address",
    "is_intact",
    "kvstore",
    "local_copy",
    "locate",
    "matches",
    "path_in",
    "publish_folder",
    "raise_if_store_failed",
    "read_json",
    "read_range",
    "remove_folder",
    "rename",
    "replace_file",
    "require_tensor_access",
    "sealed",
    "size_and_checksum",
    "staging",
    "tensor_context",
    "tensor_error",
    "try_lock",
    "version_of",
    "without_credentials",
]
