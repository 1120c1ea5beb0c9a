"""Points TensorStore, which has clients of its own, at a folder."""

import re
from pathlib import Path
from typing import Any

from hotspa_jax.errors import RunError
from hotspa_jax.storage.address import Address, Location
from hotspa_jax.storage.clients import attempts, client, requesting, source_of_s3_credentials, store_failure
from hotspa_jax.storage.credentials import without_credentials

# How TensorStore words what says nothing about the files: the network, the server, or its refusal.
_STORE_FAILED = re.compile(r"UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|retry attempts failed")
_CREDENTIALS = {  # botocore's names for their sources, and TensorStore's
    None: "anonymous",
    "env": "environment",
    "shared-credentials-file": "profile",
    "config-file": "profile",
    "container-role": "ecs",
    "iam-role": "imds",
}


def kvstore(folder: Location) -> dict[str, Any]:
    """The spec of a key-value store whose keys are the files under `folder`."""
    if isinstance(folder, Path):
        return {"driver": "file", "path": f"{folder.resolve()}/"}
    bucket, _, path = f"{folder.key}/".partition("/")
    spec: dict[str, Any] = {"bucket": bucket, "path": path}
    if folder.scheme == "gs":
        return spec | {"driver": "gcs"}
    with requesting(str(folder)):
        server = client("s3").connect().meta
    if not server.endpoint_url.endswith(".amazonaws.com"):  # at AWS it finds the bucket's region by itself
        region = server.region_name if server.region_name not in (None, "aws-global") else "us-east-1"
        spec |= {"endpoint": server.endpoint_url.rstrip("/"), "aws_region": region}
    return spec | {"driver": "s3"}


def tensor_context(folder: Location, resources: dict[str, Any] | None = None) -> Any:
    """A `tensorstore.Context` that gives up on a store about when fsspec does. By default it tries for 15 minutes."""
    import tensorstore as ts

    retries = {"max_retries": attempts(), "initial_delay": "0.5s", "max_delay": "16s"}
    resources = {"s3_request_retries": retries, "gcs_request_retries": retries} | (resources or {})
    if isinstance(folder, Address) and folder.scheme == "s3":
        # The same credentials as fsspec's. Left to search, it would also log an error for each place that has none.
        resources["aws_credentials"] = {"type": _CREDENTIALS.get(source_of_s3_credentials(), "default")}
    return ts.Context(resources)


def require_tensor_access(file: Location) -> None:
    """Raise unless TensorStore finds a file that fsspec has found. Otherwise only the first save would tell."""
    if isinstance(file, Path):
        return
    import tensorstore as ts

    try:
        store = ts.KvStore.open(kvstore(file.parent), context=tensor_context(file)).result()
        if store.read(file.name).result().state == "value":
            return
        cause = "it finds no such file, as on another server"
    except ValueError as error:
        cause = tensor_error(error)
    raise RunError(
        f"TensorStore, which writes the checkpoints, cannot read {file}: {cause:.400}. If the store is up, see "
        "docs/storage.md for the credentials, servers and certificates that it takes"
    )


def tensor_error(error: BaseException) -> str:
    """A TensorStore message without the specs and source locations that trail it."""
    return without_credentials(re.sub(r" \[[\w .]+='.*", "", str(error), flags=re.DOTALL))


def raise_if_store_failed(folder: Location | None, error: Exception) -> None:
    """Raise a RunError if TensorStore's `error` is an outage, and not damage."""
    if isinstance(folder, Address) and _STORE_FAILED.search(str(error)):
        raise store_failure(str(folder), tensor_error(error)) from None
