"""Reads YAML 1.2, where 1e-4 is a number and a repeated key is an error. Paths and names stay as they were typed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, ScalarNode, SequenceNode, YAMLError

from hotspa_jax.errors import InputError

# YAML would read their 007 as 7, and their 2027-01-01T10:00:00 as a time.
TEXT_KEYS = frozenset(
    {
        "output_dir",
        "continue_from",
        "cache_dir",
        "compile_cache",
        "files",
        "path",
        "from_pretrained",
        "tokenizer",
        "text_key",
    }
    | {"ds_parallel_config", "cluster", "profile", "wandb_project", "hosts", "name"}
)
NO_TEXT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:bool"  # `cache_dir: false` is refused, and names no folder
TEXT = "tag:yaml.org,2002:str"
RESERVED = "*", "@", "%"  # a path may start with one, as *.jsonl does, but no YAML value on a command line can


def read_yaml(path: str | Path, what: str) -> dict[str, Any]:
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    with _loader(str(path)) as yaml:
        values = yaml.load(source)
    if not isinstance(values, dict):
        raise InputError(f"{path}: a {what} holds keys and values, but this file holds {values!r:.60}")
    return values


def parse_value(key: str, source: str, where: str) -> Any:
    """The value of a dotted key, as it is typed on a command line."""
    names = [name for name in key.split(".") if not name.isdecimal()]
    is_text = bool(names) and names[-1] in TEXT_KEYS
    if is_text and source.lstrip().startswith(RESERVED):
        return source.strip()
    with _loader(where) as yaml:
        node = yaml.compose(source)
        if is_text and source.strip():
            if node is None or (_is_bare(node) and node.value != source.strip()):
                return source.strip()  # YAML took a # in it for a comment
            node = _as_text(node)
        return None if node is None else yaml.constructor.construct_document(node)


class _Constructor(SafeConstructor):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, MappingNode):
            node.value = [(key, _as_text(value) if _is_text_key(key) else value) for key, value in node.value]
        return super().construct_mapping(node, deep)


def _is_text_key(key: Node) -> bool:
    return isinstance(key, ScalarNode) and key.value in TEXT_KEYS


def _is_bare(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.style is None


def _as_text(node: Node, in_list: bool = False) -> Node:
    """A new node, since an anchor may share this one with a key that takes a number."""
    if isinstance(node, SequenceNode) and not in_list:
        return SequenceNode(node.tag, [_as_text(item, in_list=True) for item in node.value], node.start_mark)
    if _is_bare(node) and node.tag not in NO_TEXT:
        return ScalarNode(TEXT, node.value, node.start_mark, node.end_mark)
    return node


@contextlib.contextmanager
def _loader(where: str) -> Iterator[YAML]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        yield yaml
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{where}, line {mark.line + 1}" if mark else where
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = "; a pattern that starts with * needs quotes" if "undefined alias" in problem else ""
        raise InputError(f"{place}: not valid YAML: {problem}{hint}") from None
