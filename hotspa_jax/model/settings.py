"""From a config's `model` section to an architecture: a preset or a config.json, under the user's fields."""

import logging
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from hotspa_jax.config.schema import BadKey
from hotspa_jax.errors import InputError
from hotspa_jax.hub import base_model
from hotspa_jax.model.config_json import INERT, read_config_json, without
from hotspa_jax.model.decoder import EMBEDDING, HOW_TRAINED, Architecture, weight_specs
from hotspa_jax.model.gemma3 import Gemma3
from hotspa_jax.model.generation_config import GENERATION_FIELDS
from hotspa_jax.model.gpt2 import GPT2
from hotspa_jax.model.llama import Llama
from hotspa_jax.model.ministral import FULL, SLIDING, Ministral
from hotspa_jax.model.mixtral import Mixtral
from hotspa_jax.model.neox import NeoX
from hotspa_jax.model.peft import Adapter
from hotspa_jax.model.presets import PRESETS
from hotspa_jax.model.qwen2 import Qwen2
from hotspa_jax.model.qwen3 import Qwen3
from hotspa_jax.model.qwen3_moe import Qwen3Moe

log = logging.getLogger("hotspa_jax")
# These honour or refuse every field that Transformers reads for them, so any other field is known to be harmless.
BUILT_IN: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Llama,
    "ministral": Ministral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "gpt_neox": NeoX,
}
ARCHITECTURES: dict[str, type[Architecture]] = {}  # those that have been registered
ENTRY_POINTS = "hotspa_jax.architectures"  # where an installed package offers more, by model_type
ORIGINAL = "original_max_position_embeddings"


def register(model_type: str, architecture: type[Architecture]) -> None:
    """Let configs and checkpoints in this process name `architecture` as their `model_type`, even a built-in's."""
    ARCHITECTURES[model_type] = architecture


def resolve_architecture(
    section: Mapping[str, Any], tokens: int = 0, earlier: Mapping[str, Any] | None = None
) -> Architecture:
    """Validate a config's `model` section, laid over the preset or the config.json that it names.

    A pretrained model grows to the `tokens` of the run's tokenizer. `earlier` is the recorded model of a run that
    this one starts from, and stands in for a config.json.
    """
    own = without(section, INERT)
    source = own.pop("from_pretrained", None)
    preset = own.pop("preset", None)
    base = {}
    where = "the config"
    if source is not None and preset is not None:
        raise InputError(f"model: give from_pretrained ({source}) or preset ({preset}), not both")
    if "compress" in own:
        raise InputError("model.compress: is a section of its own, beside model")
    if preset is not None:
        if str(preset) not in PRESETS:
            raise InputError(f"model.preset: there is no {preset!r}; the presets are {', '.join(PRESETS)}")
        base = PRESETS[preset]
    grows = source is not None and "vocab_size" not in own
    if earlier is not None:
        base = dict(earlier)
        source = None
    if source is not None:
        base, path = read_config_json(source)
        where = f"the config over {path}"
        if "model_type" not in base | own:
            raise InputError(f"{path}: has no model_type; say which model it is with model.model_type")

    model_type = str((base | own).get("model_type", "llama"))
    architecture = find_architecture(model_type, where)
    if model_type == "mistral" and architecture is Llama and ("layer_types" in own or _has_some_windows(base)):
        model_type = "ministral"  # as in Transformers
        architecture = Ministral
        base = base | {"model_type": model_type} if base.get("model_type") == "mistral" else base
    if source is not None:
        base = _read_as(model_type, architecture, base, path)
        base = _without_dropout(base, architecture, own, path)
    own = respell(own, architecture) | {key: section[key] for key in INERT & {*section} & {*architecture.model_fields}}
    fields = {key: value for key, value in base.items() if key in architecture.model_fields} | own
    adapter = Adapter(source) if source is not None and base_model(source) != source else None
    if adapter:
        fields["lora"] = fields.get("lora") or {}
    model = architecture.parse(fields | {"model_type": model_type}, where, prefix=("model",))
    model = adapter.fitted(model, 0 if grows else model.vocab_size) if adapter else model
    if grows and tokens > model.vocab_size:
        model = _with_new_tokens(model, tokens)
    if model.lora or model.freeze:
        weight_specs(model)  # only a built model can tell whether it has the weights that they name
    return _with_original_context(model, base, is_new_scaling="rope_scaling" in own) if base else model


def check_context(model: Architecture, max_len: int) -> None:
    """Warn of documents that are longer than the model's context, or refuse them if it has no positions for them."""
    if max_len <= model.context:
        return
    if model.has_position_table:
        raise InputError(
            f"documents of up to {max_len} tokens pass the {model.context} positions that {model.model_type} has; "
            f"cut them with data.max_len={model.context}"
        )
    message = "documents of up to %d tokens pass the model's context of %d; model.rope_scaling extends it"
    log.warning(message, max_len, model.context)


def find_architecture(model_type: str, where: str) -> type[Architecture]:
    """A registered one comes before an installed package's, and that before a built-in one."""
    if model_type in ARCHITECTURES:
        return ARCHITECTURES[model_type]
    offered = entry_points(group=ENTRY_POINTS)
    if model_type in offered.names:
        return offered[model_type].load()
    if model_type not in BUILT_IN:
        known = ", ".join(sorted({*BUILT_IN, *ARCHITECTURES, *offered.names}))
        raise InputError(
            f"{where}: model_type {model_type!r} is not one of {known}, and no other is registered; "
            "examples/granite.py shows how to add one"
        )
    return BUILT_IN[model_type]


def respell(fields: Mapping[str, Any], architecture: type[Architecture]) -> dict[str, Any]:
    """Bring every spelling of the user's settings to the architecture's field, so that any can override any."""
    fields = dict(fields)
    fields |= {field: fields.pop(old) for old, field in architecture.spellings if old in fields}
    if not fields.keys() & {"rope_scaling", "rope_parameters"}:
        return fields
    parameters = fields.pop("rope_parameters", None)
    scaling = fields.get("rope_scaling") or parameters or {}
    if not isinstance(scaling, Mapping):
        raise InputError(f"model: rope_scaling should hold rope_type and factor, got {scaling!r}")
    scaling = {key: value for key, value in scaling.items() if value is not None and key != "finetuned"}
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling.pop("type"))
    for key in ("rope_theta", "partial_rotary_factor"):
        if isinstance(parameters, Mapping) and parameters.get(key) is not None:
            fields[key] = parameters[key]
        if key in scaling:
            fields[key] = scaling.pop(key)
    if scaling:
        fields["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
    elif parameters is None:
        fields["rope_scaling"] = None
    return fields


def _read_as(model_type: str, architecture: type[Architecture], stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Read a config.json for this architecture, and warn wherever that may not give the checkpoint's own model."""
    stored_type = str(stored.get("model_type", model_type))
    is_built_in = BUILT_IN.get(model_type) is architecture
    # A model of the user's own that is put onto a checkpoint is a variation of that checkpoint's model.
    read_type = model_type if is_built_in else stored_type
    stored = without(stored, HOW_TRAINED)
    try:
        fields = architecture.from_transformers(stored | {"model_type": read_type})
    except BadKey as error:
        raise InputError(f"{path}: {error.key}: {error}") from None

    harmless = {*INERT, *GENERATION_FIELDS, *architecture.model_fields, ORIGINAL, "is_causal", "transformers_weights"}
    unread = [key for key, value in without(fields, harmless).items() if value not in (None, {}, [])]
    if stored_type != model_type:
        unread += [key for key in architecture.model_fields if stored.get(key) and key not in fields]
        lost = f"; not used: {', '.join(unread)}" if unread else ""
        message = "%s: is a %s, but model.model_type makes it a %s, which may compute something else%s"
        log.warning(message, path, stored_type, model_type, lost)
    elif not is_built_in and unread:
        message = "%s: %s does not declare these fields, so they are not used: %s"
        log.warning(message, path, architecture.__name__, ", ".join(unread))
    elif stored.get("auto_map"):
        log.warning(
            "%s: its auto_map names code of its own, which is not run; it is read as a plain %s", path, read_type
        )
    return fields


def _with_new_tokens(model: Architecture, tokens: int) -> Architecture:
    message = "data.tokenizer has %d tokens more than the model, so its tables grow by as many rows%s"
    is_trained = all(weight_specs(model)[table].trained for table in (EMBEDDING, model.head))
    advice = "; frozen, they all stay alike, so train them, as with model.lora.train=[embed_tokens,lm_head]"
    log.warning(message, tokens - model.vocab_size, "" if is_trained else advice)
    return model.model_copy(update={"vocab_size": tokens})


def _has_some_windows(fields: Mapping[str, Any]) -> bool:
    kinds = fields.get("layer_types")
    return isinstance(kinds, list) and FULL in kinds and SLIDING in kinds


def _without_dropout(
    stored: Mapping[str, Any], architecture: type[Architecture], own: Mapping[str, Any], path: Path
) -> dict[str, Any]:
    """Leave out a checkpoint's dropout, with a warning unless the user has set it."""
    if asked := [f"{key} {stored[key]}" for key in architecture.dropouts if stored.get(key) and key not in own]:
        message = "%s: asks for %s, but training runs without dropout or other noise, which would depend on the packing"
        log.warning(message, path, ", ".join(asked))
    return without(stored, architecture.dropouts)


def _with_original_context(model: Architecture, base: Mapping[str, Any], is_new_scaling: bool) -> Architecture:
    """Make RoPE scaling stretch the context that `base` was trained on, not one that has been extended already."""
    scaling = model.rope_scaling
    if not scaling or scaling.original_max_position_embeddings:
        return model
    context = model.max_position_embeddings
    original = base.get("max_position_embeddings", type(model).model_fields["max_position_embeddings"].default)
    if not isinstance(original, int):
        return model
    if is_new_scaling or scaling.rope_type == "linear":
        original = min(original, context)
    replaced = base.get("rope_scaling") or {}
    if replaced.get("rope_type") == scaling.rope_type:
        original = replaced.get(ORIGINAL, original)
    elif scaling.rope_type != "linear":
        original = base.get(ORIGINAL) or original
    if original == context:
        return model
    scaling = scaling.parse(dict(scaling) | {ORIGINAL: original}, "config.json")
    return model.model_copy(update={"rope_scaling": scaling})
