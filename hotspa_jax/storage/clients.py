"""The fsspec client of each kind of store, and what its errors mean.

Clients find their servers and credentials as their makers' tools do, so no config holds either.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator
from typing import Any

from hotspa_jax.errors import InputError, RunError
from hotspa_jax.storage.credentials import without_credentials

ATTEMPTS = 10  # at a request, with growing pauses: about a minute in all
_MEANINGS = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, PermissionError: errno.EACCES}
Variables = tuple[tuple[str, str], ...]


def client(scheme: str) -> Any:
    """It remembers no listing, since other processes write too."""
    if scheme == "s3":
        return _s3(_aws_variables())
    if scheme == "hf":
        from huggingface_hub import HfFileSystem

        return HfFileSystem()
    from gcsfs.core import GCSFileSystem  # over HTTP, as TensorStore is; the package's default also uses gRPC

    return GCSFileSystem(use_listings_cache=False)


def source_of_s3_credentials() -> str | None:
    """Botocore's name for where it has found them, such as "env". None if there are none."""
    return _source_of_credentials(_aws_variables())


def _aws_variables() -> Variables:
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.cache
def _source_of_credentials(variables: Variables) -> str | None:
    import botocore.session

    credentials = botocore.session.get_session().get_credentials()
    return credentials.method if credentials else None


@functools.cache
def _s3(variables: Variables) -> Any:
    """One for each setting of AWS's variables. Without credentials it can still read a public bucket."""
    from s3fs import S3FileSystem

    return S3FileSystem(
        anon=_source_of_credentials(variables) is None,
        config_kwargs={"retries": {"mode": "standard", "total_max_attempts": attempts()}},
        use_listings_cache=False,
        skip_instance_cache=True,
    )


def attempts() -> int:
    return int(os.environ.get("AWS_MAX_ATTEMPTS", ATTEMPTS))


@contextlib.contextmanager
def requesting(address: str) -> Iterator[None]:
    """Raise a store's answer as the OSError that a disk would give, and its failure to answer as a RunError.

    So an outage is never taken for a missing file, a damaged one, or bad input.
    """
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
        is_refusal = status in (401, 403) or str(error).startswith("Forbidden: ")  # as gcsfs words a 403
        kind = PermissionError if is_refusal else type(error)
        if kind not in _MEANINGS:
            raise store_failure(address, f"{type(error).__name__}: {error}") from None
        cause = os.strerror(_MEANINGS[kind])
        if kind is PermissionError:
            cause += f" ({without_credentials(str(error)):.200}); check this host's credentials for the store"
        elif "bucket does not exist" in str(error):
            cause = "The bucket does not exist"
        raise OSError(_MEANINGS[kind], cause, address) from None


def store_failure(address: str, cause: str) -> RunError:
    return RunError(f"the store of {address} fails or cannot be reached: {without_credentials(cause):.400}")
