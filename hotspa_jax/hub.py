"""Finds a model's or tokenizer's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from hotspa_jax.errors import InputError


def find_file(source: str, name: str) -> Path | None:
    """The local path of the file `name` of a folder or hub repository, or None where it has no such file.

    Offline, the hub's cache answers.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(source, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError:
        if try_to_load_from_cache(source, "config.json") or try_to_load_from_cache(source, "tokenizer.json"):
            return None
        reason = "the hub cannot be reached and its cache has no such repository"
    except errors.HFValidationError:
        reason = "it is not a hub name either"
    except errors.HfHubHTTPError as error:
        reason = f"the hub answers {error.response.status_code} (a gated model needs `hf auth login`)"
    except OSError as error:
        reason = f"its {name} cannot be downloaded: {error}"
    raise InputError(f"{source!r} is not a folder, and {reason}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path}: should hold a JSON object")
    return values
