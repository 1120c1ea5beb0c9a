"""A Hugging Face config.json, and those of its fields that Transformers reads alike for every model."""

import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hotspa_jax.config.schema import BadKey
from hotspa_jax.errors import InputError
from hotspa_jax.hub import base_model, find_file
from hotspa_jax.model.rope import OWN_FIELDS
from hotspa_jax.storage import read_json

log = logging.getLogger("hotspa_jax")
# Fields that have no bearing on any model's logits.
INERT = {
    *("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tp", "classifier_dropout", "is_decoder"),
    *("_attn_implementation_autoset", "attn_implementation", "gradient_checkpointing", "chunk_size_feed_forward"),
    *("output_attentions", "output_hidden_states", "return_dict", "id2label", "label2id", "problem_type"),
}
# Fields that cannot be honoured, and why.
REFUSED = {
    "quantization_config": "training needs the unquantized weights",
    "per_layer_config": "all layers must be alike",
    "configuration_files": "it makes the model depend on Transformers' version; put the one you mean in config.json",
}
WINDOW_SWITCHES = ("layer_types", "use_sliding_window", "max_window_layers")  # they say which layers have the window


def read_config_json(source: Any) -> tuple[dict[str, Any], Path]:
    """The fields of a checkpoint's config.json, or of that of an adapter's base, and where it lies."""
    if not isinstance(source, str):
        raise InputError(f"model.from_pretrained: should be a hub name or a folder, got {source!r}")
    source = base_model(source)
    path = find_file(source, "config.json")
    if path is None:
        raise InputError(f"model.from_pretrained: {source} has no config.json")
    return read_json(path), path


def without(fields: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for key, reason in REFUSED.items():
        if fields.get(key):
            raise BadKey(key, f"is not supported: {reason}")
    if fields.get("is_causal", True) is not True:  # Transformers takes null for false
        raise BadKey("is_causal", f"only causal attention is supported, got {json.dumps(fields['is_causal'])}")


def with_one_window(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the fields that say which layers have the window into one `sliding_window` for all, or refuse them."""
    kinds = fields.get("layer_types")
    if kinds is None:
        if fields.get("use_sliding_window") is False:
            return without(fields, WINDOW_SWITCHES) | {"sliding_window": None}
        return dict(fields)

    layers = fields.get("num_hidden_layers")
    if not isinstance(kinds, list) or (layers is not None and len(kinds) != layers):
        raise BadKey("layer_types", f"should list one kind for each of the {layers} layers, got {kinds!r:.200}")
    found = sorted({"full_attention" if kind == "attention" else str(kind) for kind in kinds})
    if found == ["full_attention"]:
        return without(fields, WINDOW_SWITCHES) | {"sliding_window": None}
    if found != ["sliding_attention"]:
        raise BadKey("layer_types", f"should be all full_attention or all sliding_attention, got {' and '.join(found)}")
    if fields.get("sliding_window") is None or fields.get("use_sliding_window") is False:
        raise BadKey("layer_types", "asks for sliding_attention, but there is no sliding_window")
    return without(fields, WINDOW_SWITCHES)


def with_flat_rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Bring RoPE's spellings to `rope_theta`, `partial_rotary_factor` and `rope_scaling`, as Transformers ranks them.

    `rope_scaling` replaces the whole of `rope_parameters`. What it holds overrides the top level, except that a
    top-level `original_max_position_embeddings` overrides it.
    """
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = fields.get(key) or {}
    if not isinstance(rope, Mapping):
        raise BadKey(key, f"should hold rope_type and factor, got {rope!r}")
    if any(isinstance(value, Mapping) for value in rope.values()):
        raise BadKey(key, f"should be the same for all layers, got one for each of {', '.join(rope)}")

    flat = without(fields, ["rope_parameters"])
    lifted = ("rope_theta", "partial_rotary_factor")
    flat |= {name: rope[name] for name in lifted if rope.get(name) is not None}
    replaced = fields.get("rope_parameters")
    theta = replaced.get("rope_theta") if isinstance(replaced, Mapping) else None
    if theta is not None and theta != flat.get("rope_theta", 10000.0):
        message = "config.json: rope_scaling replaces all of rope_parameters, as in Transformers, so its %s is not used"
        log.warning(message, f"rope_theta of {theta}")

    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return flat | {"rope_scaling": None}
    scaling = {
        name: value for name, value in without(rope, [*lifted, "type", "finetuned"]).items() if value is not None
    }
    scaling["rope_type"] = kind
    if kind in ("yarn", "llama3") and fields.get("original_max_position_embeddings") is not None:
        scaling["original_max_position_embeddings"] = fields["original_max_position_embeddings"]
    if kind == "yarn":
        scaling = _yarn(scaling, rope, fields.get("max_position_embeddings"))
    return flat | {"rope_scaling": scaling}


def without_idle_rope(scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    """Drop the keys that this kind of scaling does not read."""
    if scaling is None:
        return None
    read = {"rope_type", "factor", "original_max_position_embeddings", *OWN_FIELDS.get(str(scaling["rope_type"]), ())}
    return {key: value for key, value in scaling.items() if key in read}


def _yarn(scaling: dict[str, Any], given: Mapping[str, Any], context: Any) -> dict[str, Any]:
    """Give YaRN's nulls and zeros the meanings that they have in Transformers."""
    scaling = without(scaling, [key for key in ("beta_fast", "beta_slow") if given.get(key) == 0])
    if "truncate" in given:
        scaling["truncate"] = bool(given["truncate"])
    original = scaling.get("original_max_position_embeddings", context)
    if "factor" in given and given["factor"] is None and isinstance(context, int) and isinstance(original, int):
        scaling["factor"] = context / max(original, 1)
    return scaling
