"""Reads a Hugging Face checkpoint's safetensors straight into device shards."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.errors import InputError
from hotspa_jax.hub import ADAPTER_CONFIG, base_model, find_file
from hotspa_jax.meshes.home import HomeTensor, Value
from hotspa_jax.model.config_json import read_config_json
from hotspa_jax.model.decoder import EMBEDDING, HEAD, Architecture, weight_specs
from hotspa_jax.model.loading import load_weights
from hotspa_jax.model.peft import Adapter
from hotspa_jax.model.stored import Stored, numbered_paths, open_tensors
from hotspa_jax.storage import read_json

log = logging.getLogger("hotspa_jax")
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
COMPARED_ROWS = 1024  # at a time, so that no table is whole in memory


class Found(NamedTuple):
    stored: Stored
    tensor: Any  # it reads the slices that it is asked for


class Tensors:
    """A checkpoint's tensors, by the names that `config` stores them under. Only headers are read so far."""

    def __init__(self, source: str, config: Architecture) -> None:
        self._config = config
        base = base_model(source)
        self._all = {name: tensor for path in _find_files(base) for name, tensor in open_tensors(path).items()}
        self._used: set[str] = set()
        self._prefix = config.stored_name(EMBEDDING).partition(".")[0] + "."
        self.embedding = self.find(EMBEDDING).tensor
        self.head = self.find(HEAD).tensor or self._named(HEAD)
        self.adapter = Adapter(source) if base != source else None
        if self.adapter:
            self._take_tables(self.adapter)

    def _take_tables(self, adapter: Adapter) -> None:
        """As in PEFT, an adapter's table replaces only that one of a tied pair."""
        embedding, head = (adapter.table(self._config, name) for name in (EMBEDDING, HEAD))
        if embedding or head:
            self.embedding, self.head = embedding or self.embedding or self.head, head or self.head or self.embedding

    def find(self, path: str) -> Found:
        """The tensor that holds the weight at `path`, which is None if there is none."""
        ways = self._config.stored_as(path)
        for stored in ways:
            if tensor := self._named(stored.name):
                return Found(stored, tensor)
        return Found(ways[0], None)

    def _named(self, name: str) -> Any:
        """As in Transformers, a name may lack the body's prefix, or have one too many."""
        for spelling in (name, name.removeprefix(self._prefix), self._prefix + name):
            if spelling in self._all:
                self._used.add(spelling)
                return self._all[spelling]
        return None

    def unexpected(self) -> list[str]:
        """Those that have not been asked for, and that the model does not know to be of no use."""
        names = [name for name in self._all.keys() - self._used if not name.endswith(self._config.unused_tensors)]
        return sorted(name for name in names if set(name.split(".")).isdisjoint(self._config.unused_modules))

    def has_own_head(self) -> bool:
        """Whether both the embedding and the head are stored, and differ."""
        if self.embedding is None or self.head is None:
            return False
        shape = self.embedding.get_shape()
        if self.head.get_shape() != shape or not shape:
            return True
        if self.head.get_dtype() not in FLOAT_TYPES or self.embedding.get_dtype() not in FLOAT_TYPES:
            return True
        for start in range(0, shape[0], COMPARED_ROWS):
            rows = slice(start, min(start + COMPARED_ROWS, shape[0]))
            if not np.array_equal(self.embedding[rows].astype(np.float32), self.head[rows].astype(np.float32)):
                return True
        return False


class Pretrained:
    """A checkpoint whose every tensor has been checked against the model."""

    def __init__(self, source: str, config: Architecture) -> None:
        self._config = config
        self._specs = weight_specs(config.as_merged)
        where = f"model.from_pretrained: {source}"
        tensors = Tensors(source, config)
        tables = {EMBEDDING: tensors.embedding, HEAD: tensors.head}
        if config.tie_word_embeddings:
            if tensors.has_own_head():
                raise InputError(f"{where} has a head that differs from its embedding, but tie_word_embeddings is true")
            tables[EMBEDDING] = tensors.embedding or tensors.head  # a tied pair may be stored under either name
        elif tensors.embedding and not tensors.head:
            hint = "if its head is its embedding, set model.tie_word_embeddings=true"
            raise InputError(f"{where} has no tensor {config.stored_name(HEAD)}; {hint}")

        self._adapter = tensors.adapter
        self._vocab_size = _stored_tokens(source, tensors, config)
        shapes = {name: spec.shape for name, spec in self._specs.items()}
        shapes |= dict.fromkeys(tables, (self._vocab_size, config.hidden_size))
        self._paths = {name: numbered_paths(name, spec) for name, spec in self._specs.items()}
        self._found: dict[str, Found] = {}  # by numbered path
        experts = config.expert_sizes.number if config.expert_sizes else 0
        for name, paths in self._paths.items():
            for path in paths.flat:
                stored, tensor = tensors.find(path)
                tensor = tables.get(name, tensor)
                _check(where, stored.name, tensor, stored.shape(shapes[name][paths.ndim :], experts))
                self._found[path] = Found(stored, tensor)
        if unused := tensors.unexpected():
            log.warning("%s: the model has no use for %d tensors, such as %s", source, len(unused), unused[0])

    def load(self, home: Mapping[str, HomeTensor], seed: int = 0) -> dict[str, Value]:
        """`seed` is for LoRA's adapters, unless the source has them."""
        read_adapter = functools.partial(self._adapter.read, self._config) if self._adapter else None
        return load_weights(self._config, self._read, home, seed, self._vocab_size, read_adapter)

    def _read(self, name: str, index: Any) -> np.ndarray:
        stack = self._paths[name].ndim
        shape = self._specs[name].shape[stack:]
        paths = self._paths[name][(*index[:stack], ...)]
        found = [self._found[path] for path in paths.flat]
        boxes = np.stack([stored.read(tensor, shape, index[stack:]) for stored, tensor in found], dtype=np.float32)
        return boxes.reshape(*paths.shape, *boxes.shape[1:])


def _stored_tokens(source: str, tensors: Tensors, config: Architecture) -> int:
    """The rows that the tables should have. They are fewer than the model's where the run has added tokens."""
    table = tensors.embedding or tensors.head
    rows = table.get_shape()[0] if table and table.get_shape() else config.vocab_size
    is_whole = tensors.adapter or rows == read_config_json(source)[0].get("vocab_size", rows)
    return rows if is_whole and rows < config.vocab_size else config.vocab_size


def _check(where: str, name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if tensor is None:
        raise InputError(f"{where} has no tensor {name}")
    found = tuple(tensor.get_shape())
    if found != shape:
        raise InputError(f"{where} has {name} as {found}, but the model needs {shape}")
    if tensor.get_dtype() not in FLOAT_TYPES:
        raise InputError(f"{where} has {name} as {tensor.get_dtype()}, which cannot be trained")


def _find_files(source: str) -> list[Path]:
    where = f"model.from_pretrained: {source}"
    if _has_adapter(source):
        raise InputError(
            f"{where} has an adapter_config.json, whose adapter Transformers would add; merge or remove it, "
            "or if the folder holds only the adapter's weights, remove its config.json"
        )
    if named := read_config_json(source)[0].get("transformers_weights"):
        path = find_file(source, str(named))
        if path is None:
            raise InputError(f"{where} lacks {named}, which config.json names as transformers_weights")
    else:
        path = find_file(source, "model.safetensors") or find_file(source, "model.safetensors.index.json")
        if path is None:
            raise InputError(f"{where} has no model.safetensors, nor an index of shards, within reach")
    if path.suffix != ".json":
        return [path]

    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{path}: should have a weight_map, from tensors to files")
    paths = []
    for name in sorted(set(map(str, shards.values()))):
        shard = find_file(source, name)
        if shard is None:
            raise InputError(f"{where} lacks {name}, which {path.name} lists")
        paths.append(shard)
    return paths


def _has_adapter(source: str) -> bool:
    try:
        return find_file(source, ADAPTER_CONFIG) is not None
    except InputError:  # the hub cannot be reached, and its cache has none
        return False
