"""Picks the files of one split from a dataset's folder, as `datasets` saves it or as the hub lays it out."""

import re
from pathlib import Path
from typing import Any

from hotspa_jax import storage
from hotspa_jax.data.formats import READERS, suffix_of
from hotspa_jax.data.formats.text import read_text
from hotspa_jax.errors import InputError
from hotspa_jax.storage import Location

# The words by which `datasets` tells a file's split from its path.
_WORDS = {
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
    "train": ("train", "training"),
}
_DESCRIPTIONS = ("readme", "license", "licence", "notice", "citation", "changelog", "contributing")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json")
_MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")  # as `push_to_hub` names a split's files, in data/
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)

Splits = dict[str, list[Location]]


def saved_splits(folder: Location) -> Splits | None:
    """The files of a folder that `save_to_disk` wrote. Others, such as the caches of `map`, may lie beside them."""
    if (folder / "dataset_dict.json").is_file():
        names = storage.read_json(folder / "dataset_dict.json").get("splits")
        if isinstance(names, list) and names:
            return {str(name): _saved_files(folder / str(name)) for name in names}
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return {"": _saved_files(folder)}
    return None


def card_splits(folder: Location) -> Splits | None:
    """The files that the dataset card, README.md, lists for its default subset."""
    subsets = _card(folder).get("configs")
    if not isinstance(subsets, list) or not subsets or not all(isinstance(subset, dict) for subset in subsets):
        return None
    default = [subset for subset in subsets if subset.get("default") or subset.get("config_name") == "default"]
    if len(subsets) > 1 and not default:
        names = ", ".join(str(subset.get("config_name")) for subset in subsets[:10])
        raise InputError(f"{folder} holds several subsets ({names}) and no default; name a subset's folder or files")
    subset = (default or subsets)[0]
    base = folder / str(subset.get("data_dir") or "")
    listed = subset.get("data_files")
    if not listed:
        return None if base == folder else _by_name(base, _matches(base, "**"), has_card=True)
    splits: Splits = {}
    for item in listed if isinstance(listed, list) else [listed]:
        if isinstance(item, dict) and "path" in item:
            item = {item.get("split", "train"): item["path"]}
        for split, patterns in (item if isinstance(item, dict) else {"train": item}).items():
            for pattern in patterns if isinstance(patterns, list) else [patterns]:
                splits.setdefault(str(split), []).extend(_matches(base, str(pattern)))
    return splits


def named_splits(folder: Location, paths: list[Location]) -> Splits:
    """The files under a folder by the split that their names tell, without those that describe the dataset.

    A folder of prose is no dataset, unless most names tell a split: its testing.md is a document like the rest.
    Beside records under a dataset card, prose is about them.
    """
    records = [path for path in paths if not _is_prose(path) and not _describes(path)]
    if records and _front_matter(folder):
        paths = records
    return _by_name(folder, paths, has_card=(folder / "README.md").is_file())


def pick_split(folder: Location, splits: Splits, held_out: bool) -> str:
    """The training split, or else validation, or else test. A dataset's only split serves for either."""
    if len(splits) == 1:
        return next(iter(splits))
    for wanted in ("validation", "test") if held_out else ("train",):
        found = [wanted] if wanted in splits else [name for name in splits if split_of(name) == wanted]
        if len(found) == 1:
            return found[0]
    raise InputError(f"{folder} has the splits {', '.join(splits)}; name the folder or the files of the one to use")


def split_of(name: str) -> str | None:
    """The split that a name tells: "test" for test-00000.parquet.

    The file's own name counts before its folders', but whatever lies in test/ or validation/ is held out.
    """
    parts = Path(name).parts
    held_out = [part for part in parts[:-1] if part.lower() in _WORDS["validation"] + _WORDS["test"]]
    for part in reversed(held_out or parts):
        for word in re.split(r"[-._ 0-9]+", part.lower()):
            for split, words in _WORDS.items():
                if word in words:
                    return split
    return None


def _by_name(folder: Location, paths: list[Location], has_card: bool) -> Splits:
    names = {path: split_of(storage.path_in(folder, path)) for path in paths if not _describes(path)}
    records = [path for path in names if not _is_prose(path)]
    if not records and not _mostly_named(names):
        return {"": [path for path in paths if path.name != "README.md" or not _front_matter(path.parent)]}
    if not any(names[path] for path in records or names):
        return {"": list(names)}
    if sharded := _by_shard_name(records):
        return sharded
    splits: Splits = {}
    has_train = "train" in names.values()
    for path, split in names.items():
        # `datasets` ignores a file of no split. Outside a dataset's repository it is more likely meant as data.
        if split or not (has_card and has_train):
            splits.setdefault(split or "train", []).append(path)
    return splits


def _mostly_named(names: dict[Location, str | None]) -> bool:
    return sum(split is not None for split in names.values()) > len(names) / 2


def _by_shard_name(paths: list[Location]) -> Splits | None:
    """Shards spell out their split, which may have any name, such as `unsupervised` or `train_sft`."""
    splits: Splits = {}
    for path in paths:
        shard = _SHARD.fullmatch(path.name)
        if not shard or path.parent.name != "data":
            return None
        splits.setdefault(shard[1], []).append(path)
    return splits if len({path.parent for path in paths}) == 1 else None


def _is_prose(path: Location) -> bool:
    return READERS.get(suffix_of(path)) is read_text


def _describes(path: Location) -> bool:
    if _is_prose(path):
        return re.split(r"[-._]", path.name.lower())[0] in _DESCRIPTIONS
    return path.name in _METADATA or bool(_MAP_CACHE.fullmatch(path.name))


def _saved_files(folder: Location) -> list[Location]:
    files = storage.read_json(folder / "state.json").get("_data_files")
    if not isinstance(files, list) or not all(isinstance(file, dict) and "filename" in file for file in files):
        raise InputError(f"{folder / 'state.json'} lists no '_data_files', as `save_to_disk` would")
    return [folder / str(file["filename"]) for file in files]


def _matches(base: Location, pattern: str) -> list[Location]:
    return [path for path in storage.matches(base, pattern) if not path.is_dir() and not _describes(path)]


def _front_matter(folder: Location) -> str:
    """The YAML at the top of a folder's README.md, which makes that a dataset card."""
    path = folder / "README.md"
    found = path.is_file() and _FRONT_MATTER.match(path.read_text("utf-8-sig", "replace"))
    return found[1] if found else ""


def _card(folder: Location) -> dict[str, Any]:
    from ruamel.yaml import YAML, YAMLError

    text = _front_matter(folder)
    if not text:
        return {}
    try:
        card = YAML(typ="safe").load(text)
    except YAMLError as error:
        if "configs:" in text:
            path = folder / "README.md"
            raise InputError(f"{path}: its list of the dataset's files is not valid YAML: {error}") from None
        return {}
    return card if isinstance(card, dict) else {}
