"""Finds a model's or tokenizer's files, in a folder, in a bucket or on the Hugging Face hub."""

import contextlib
from pathlib import Path

from hotspa_jax import storage
from hotspa_jax.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"


def find_file(source: str, name: str) -> Path | None:
    """The local path of the file `name` of a folder or hub repository, or None where it has no such file.

    Without the hub its cache answers, but a file counts as absent only if the hub once said so, or in offline mode.
    """
    folder = storage.locate(source)
    if isinstance(folder, storage.Address):
        return _download(folder, name)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None

    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(source, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)  # a mirror's bare answer
        cached = any(try_to_load_from_cache(source, known) for known in ("config.json", "tokenizer.json"))
        marked_absent = try_to_load_from_cache(source, name) is not None
        if status == 404 or marked_absent or (cached and constants.HF_HUB_OFFLINE):
            return None
        reason = "the hub cannot be reached and its cache has no such repository"
        if status:
            reason = f"the hub answers {status} for its {name}"
        elif cached:
            reason = (
                f"the hub cannot be reached for its {name}; try again, or set HF_HUB_OFFLINE=1 to use only the cache"
            )
    except errors.HFValidationError:
        reason = "it is not a hub name either"
    except errors.HfHubHTTPError as error:
        reason = f"the hub answers {error.response.status_code} (a gated model needs `hf auth login`)"
    except OSError as error:
        reason = f"its {name} cannot be downloaded: {error}"
    raise InputError(f"{source!r} is not a folder, and {reason}")


def base_model(source: str) -> str:
    """The model that a folder with only an adapter was made for. Any other source is its own."""
    if find_file(source, "config.json") or not (path := find_file(source, ADAPTER_CONFIG)):
        return source
    base = storage.read_json(path).get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise InputError(f"{path}: has no base_model_name_or_path; write the folder or hub name of its model there")
    try:
        find_file(base, "config.json")
    except InputError as error:
        raise InputError(f"{path}: base_model_name_or_path: {error}") from None
    return base


def list_files(source: str, subfolder: str = "") -> list[str]:
    """The names, for `find_file`, of the files in a subfolder of a source. Without the hub its cache answers."""
    folder = storage.locate(source)
    if isinstance(folder, storage.Address):
        return sorted(str(path.relative_to(folder)) for path in (folder / subfolder).iterdir() if path.is_file())
    if not folder.is_dir():
        from huggingface_hub import RepoFile, list_repo_tree, try_to_load_from_cache

        with contextlib.suppress(Exception):  # it has no such subfolder, or cannot be reached
            return sorted(file.path for file in list_repo_tree(source, subfolder) if isinstance(file, RepoFile))
        cached = (try_to_load_from_cache(source, known) for known in ("tokenizer.json", "vocab.json", "config.json"))
        if not (snapshot := [Path(path).parent for path in cached if isinstance(path, str)]):
            return []
        folder = snapshot[0]
    return sorted(str(path.relative_to(folder)) for path in (folder / subfolder).glob("*") if path.is_file())


def _download(folder: storage.Address, name: str) -> Path | None:
    try:
        if (folder / name).is_file():
            return storage.local_copy(folder / name)
        if folder.is_dir():
            return None
    except OSError as error:
        raise InputError(f"cannot download {folder / name}: {error.strerror}") from None
    raise InputError(f"{folder} is not a folder: the store has no file under it")
