"""Chooses weights by patterns of their names, such as `embed_tokens`, `self_attn` or `*norm`."""

import fnmatch
import re
from collections.abc import Collection, Mapping

from hotspa_jax.errors import InputError


def matching(pattern: str, names: Mapping[str, str], key: str) -> set[str]:
    """The weights with a name that has `pattern` between two dots or ends. `names` maps each name to its weight.

    A pattern that matches nothing is an error of the config's `key`.
    """
    found = {weight for name, weight in names.items() if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}
    if found:
        return found
    if re.search(r"(^|\.)(layers|h)\.[\d\[]", pattern):
        raise InputError(f"{key}: {pattern!r} picks layers by number, but a name stands for that weight of every layer")
    raise InputError(f"{key}: {pattern!r} matches no weight; the model has {_modules(names)}")


def _modules(names: Collection[str]) -> str:
    return ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in names))
