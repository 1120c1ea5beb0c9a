"""LoRA's adapters as PEFT stores them: a folder with adapter_config.json and adapter_model.safetensors."""

import collections
import functools
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from hotspa_jax.errors import InputError
from hotspa_jax.hub import ADAPTER_CONFIG, find_file
from hotspa_jax.meshes.home import Index
from hotspa_jax.model.decoder import EMBEDDING, HEAD, Architecture, layer_matrices, weight_specs
from hotspa_jax.model.lora import FACTORS, Lora, matrix_name
from hotspa_jax.model.parallel import Linear
from hotspa_jax.model.stored import Stored, numbered_paths, open_tensors
from hotspa_jax.storage import read_json

log = logging.getLogger("hotspa_jax")
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
TABLES = {"embed_tokens": EMBEDDING, "lm_head": HEAD}
# Settings under which PEFT computes something else than the base's product plus the adapter's.
OTHER_METHODS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "trainable_token_indices", "target_parameters"),
    *("kasa_config", "monteclora_config", "velora_config"),
)
# Settings that are read, that the tensors tell as well, or that change no logit.
UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "lora_dropout", "ensure_weight_tying"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "modules_to_save", "r", "rank_pattern", "bias", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config", "qalora_group_size"),
    *("task_type", "auto_mapping", "inference_mode", "peft_version", "megatron_config", "megatron_core"),
}
# Other starts, such as PiSSA, change the base model's weights too, unless PEFT has converted the adapter on saving it.
KEEPING_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


def trained_tables(model: Architecture) -> list[str]:
    """PEFT trains a copy of a table, so a tied pair needs two."""
    assert model.lora
    return [TABLES[name] for name in (TABLES if model.lora.train and model.tie_word_embeddings else model.lora.train)]


def adapter_config(model: Architecture, base: str | None) -> dict[str, Any]:
    assert model.lora
    adapted = [model.loaded_as(paths[0]) for name, paths in _linears(model).items() if _has_adapter(model, name)]
    # A fused matrix has an adapter for each part, which together are one of a larger rank.
    fused = {_module(stored).rpartition(".")[2]: stored.parts for stored in adapted if stored.parts > 1}
    alpha = model.lora.alpha or 2 * model.lora.rank
    targets = sorted({_module(stored).rpartition(".")[2] for stored in adapted})
    # A vision tower has matrices of the same names, so beside one PEFT gets a pattern.
    layers = re.escape(_module(adapted[0]).partition(".0.")[0])
    in_layers = rf"{layers}\..*\.({'|'.join(targets)})"
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": model.lora.rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": in_layers if model.unused_modules else targets,
        "fan_in_fan_out": any(stored.transposed for stored in adapted),
        "rank_pattern": {name: parts * model.lora.rank for name, parts in fused.items()},
        "alpha_pattern": {name: parts * alpha for name, parts in fused.items()},
        "modules_to_save": [_table_name(model, table).split(".")[-2] for table in trained_tables(model)] or None,
        "inference_mode": True,
    }


def adapter_tensors(
    model: Architecture, read: Callable[[str], np.ndarray], tables: Iterable[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """`read` gives one of the model's weights. `tables` are those that the adapter holds whole, trained or not."""
    parts = collections.defaultdict(list)
    for name, paths in _linears(model).items():
        if _has_adapter(model, name):
            for path, a, b in zip(paths, *(read(name.removesuffix("weight") + end) for end in FACTORS), strict=True):
                stored = model.loaded_as(path)
                parts[_module(stored)].append((stored.part, a, b))
    for module, own in parts.items():
        _, a, b = zip(*sorted(own, key=lambda part: part[0]), strict=True)
        yield f"{PREFIX}{module}.lora_A.weight", np.concatenate(a)
        yield f"{PREFIX}{module}.lora_B.weight", block_diag(*b)
    for table in tables:
        yield PREFIX + _table_name(model, table), read(model.head if table == HEAD else table)


class Adapter:
    """A folder that PEFT or `hotspa export --adapter` wrote. Only headers are read so far."""

    def __init__(self, source: str) -> None:
        self._where = f"the adapter {source}"
        config, weights = (find_file(source, name) for name in (ADAPTER_CONFIG, WEIGHTS))
        if config is None or weights is None:
            raise InputError(f"{self._where} has no {WEIGHTS if config else ADAPTER_CONFIG}")
        self._settings = read_json(config)
        _refuse_other_methods(self._settings, config)
        # PEFT stores a table that it has resized, or put an adapter on, under the name of its wrapper's.
        tensors = open_tensors(weights).items()
        self._tensors = {name.removeprefix(PREFIX).replace(".base_layer.", "."): tensor for name, tensor in tensors}

    def table(self, model: Architecture, name: str) -> Any:
        """The embedding or the head, if the adapter holds it whole."""
        return next(filter(None, map(self._tensors.get, _table_names(model, name))), None)

    def fitted(self, model: Architecture, fewest_tokens: int) -> Architecture:
        """The model with this adapter's LoRA settings, and with as many tokens as its tables have."""
        lora = self._lora(model)
        self._warn_of_what_is_left_out(model)
        given = model.lora or lora
        for key in sorted(given.model_fields_set - {"train"}):
            if getattr(given, key) != getattr(lora, key):
                raise InputError(f"model.lora.{key}: {self._where} has {getattr(lora, key)}; leave the key out")
        rows = [table.get_shape()[0] for name in TABLES.values() if (table := self.table(model, name))]
        lora = lora.model_copy(update={"train": tuple(sorted({*lora.train, *given.train}))})
        tokens = max([fewest_tokens, *rows]) if rows else model.vocab_size
        return model.model_copy(update={"lora": lora, "vocab_size": tokens})

    def _lora(self, model: Architecture) -> Lora:
        """What makes room for all of this adapter. Where it has less, as in some layers, ours holds zeros."""
        known = {name for table in TABLES.values() for name in _table_names(model, table)} | self._unused(model)
        ranks = {}
        targets = set()
        for name, paths in _linears(model).items():
            for path in paths:
                stored = self._stored(model, path)
                known.update(f"{_module(stored)}.{end}.weight" for end in FACTORS)
                if rank := self._rank(stored, weight_specs(model.as_merged)[name].shape[1:]):
                    ranks[_module(stored)] = rank
                    targets.add(matrix_name([int(key) if key.isdigit() else key for key in name.split(".")[:-1]]))
        if others := sorted(self._tensors.keys() - known):
            problem = "which is neither a table nor an adapter on a matrix of this model's layers"
            raise InputError(f"{self._where} has the tensor {others[0]}, {problem}")
        if not ranks:
            raise InputError(f"{self._where} has no adapter for a layer's matrix")
        widest = max(ranks, key=ranks.__getitem__)
        train = [key for key, table in TABLES.items() if self._trains(model, table)]
        fields = {"rank": ranks[widest], "alpha": self._alpha(widest, ranks[widest])}
        return Lora.parse(fields | {"targets": sorted(targets), "train": train}, self._where)

    def read(self, model: Architecture, name: str, index: Index) -> np.ndarray:
        """A box of one layer's factor. B takes up any difference in scale, so the logits are PEFT's."""
        assert model.lora
        matrix, _, end = name.rpartition(".")
        stored = self._stored(model, _linears(model)[f"{matrix}.weight"][index[0].start])
        factor = np.zeros(weight_specs(model)[name].shape[1:], np.float32)
        if tensor := self._tensors.get(f"{_module(stored)}.{end}.weight"):
            values = np.asarray(tensor[:], np.float32)
            if end == "lora_A":
                factor[: len(values)] = values
            else:
                rank = values.shape[1]
                scale = self._alpha(_module(stored), rank) / rank / model.lora.scale
                factor[:, :rank] = scale * np.split(values, stored.parts)[stored.part]
        return factor[None, *index[1:]]

    def _stored(self, model: Architecture, path: str) -> Stored:
        """Of a matrix's names, the one that this adapter goes by."""
        ways = model.stored_as(path)
        return next((way for way in ways if f"{_module(way)}.{FACTORS[0]}.weight" in self._tensors), ways[0])

    def _trains(self, model: Architecture, table: str) -> bool:
        """PEFT also stores tables that it has only resized. Those stay frozen."""
        ends = tuple(f"{module}.weight" for module in self._settings.get("modules_to_save") or ())
        return bool(self.table(model, table)) and any(name.endswith(ends) for name in _table_names(model, table))

    def _unused(self, model: Architecture) -> set[str]:
        return {name for name in self._tensors if not set(name.split(".")).isdisjoint(model.unused_modules)}

    def _warn_of_what_is_left_out(self, model: Architecture) -> None:
        settings = self._settings
        if dropout := settings.get("lora_dropout"):
            message = "%s asks for lora_dropout %s, but training has no dropout, which would depend on the packing"
            log.warning(message, self._where, dropout)
        if (revision := settings.get("revision")) not in (None, "main"):
            message = "%s was made for the revision %s of its base model, but no revision is chosen here; %s"
            log.warning(message, self._where, revision, "download that one, and name it as base_model_name_or_path")
        if unknown := [key for key, value in settings.items() if value and key not in UNDERSTOOD]:
            message = "%s has settings that are not known here, so PEFT may compute something else: %s"
            log.warning(message, self._where, ", ".join(unknown))
        if unused := self._unused(model):
            log.warning("%s: the model has no use for %d tensors, such as %s", self._where, len(unused), min(unused))

    def _rank(self, stored: Stored, shape: tuple[int, ...]) -> int:
        """Of the adapter on a matrix of this shape, or 0 where there is none."""
        a, b = (self._tensors.get(f"{_module(stored)}.{end}.weight") for end in FACTORS)
        if not (a or b):
            return 0
        found = [tensor and tuple(tensor.get_shape()) for tensor in (a, b)]
        rank = found[0][0] if found[0] else 0
        if found != [(rank, shape[1]), (stored.parts * shape[0], rank)]:
            problem = f"has the factors {found[0]} and {found[1]} for {_module(stored)}"
            raise InputError(
                f"{self._where} {problem}, which do not fit this model's {(stored.parts * shape[0], shape[1])}"
            )
        return rank

    def _alpha(self, module: str, rank: int) -> float:
        """The one that gives PEFT's scale when it is divided by the rank."""
        patterns = self._settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        try:
            alpha = next(matching, self._settings.get("lora_alpha", 8))
        except re.error as error:
            raise InputError(f"{self._where}: alpha_pattern has a key that is no regular expression: {error}") from None
        if not isinstance(alpha, int | float):
            raise InputError(f"{self._where}: lora_alpha should be a number, got {alpha!r}")
        return alpha * math.sqrt(rank) if self._settings.get("use_rslora") else alpha


def _refuse_other_methods(settings: Mapping[str, Any], path: Path) -> None:
    if settings.get("peft_type") != "LORA":
        raise InputError(f"{path}: peft_type: only LORA is supported, got {settings.get('peft_type')!r}")
    for key in OTHER_METHODS:
        if settings.get(key):
            raise InputError(f"{path}: {key}: is not supported; merge the adapter in PEFT, and start from that model")
    for key, kind, what in ("alpha_pattern", dict, "keys and values"), ("modules_to_save", list, "a list of names"):
        if not isinstance(settings.get(key) or kind(), kind):
            raise InputError(f"{path}: {key}: should hold {what}, got {settings[key]!r}")
    if str(start := settings.get("init_lora_weights")).lower() not in KEEPING_THE_BASE:
        raise InputError(
            f"{path}: init_lora_weights: {start} may change the base model; convert the adapter to plain LoRA"
        )


@functools.cache
def _linears(model: Architecture) -> dict[str, list[str]]:
    """The matrices that can have adapters, and each one's path in every layer."""
    plain = model.as_merged
    names = [name for name, matrix in layer_matrices(plain).items() if isinstance(matrix, Linear)]
    return {name: numbered_paths(name, weight_specs(plain)[name]).tolist() for name in names}


def _has_adapter(model: Architecture, matrix: str) -> bool:
    return matrix.removesuffix("weight") + FACTORS[0] in weight_specs(model)


def _table_name(model: Architecture, table: str) -> str:
    """PEFT goes by the loaded model's names, where even GPT-NeoX's head is `lm_head`."""
    return HEAD if table == HEAD else model.loaded_as(table).name


def _table_names(model: Architecture, table: str) -> list[str]:
    """Also those that earlier versions of Transformers had."""
    return [_table_name(model, table), *(way.name for way in model.stored_as(table))]


def _module(stored: Stored) -> str:
    return stored.name.removesuffix(".weight")
