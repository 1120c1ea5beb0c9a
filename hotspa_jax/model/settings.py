"""From a config's `model` section to an architecture: a preset or a config.json, under the user's fields."""

from collections.abc import Mapping
from typing import Any

from hotspa_jax.errors import InputError
from hotspa_jax.hub import find_file, read_json
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.model.llama import Llama
from hotspa_jax.model.presets import PRESETS

ARCHITECTURES: dict[str, type[Architecture]] = {"llama": Llama, "mistral": Llama}
# Fields of a config.json that have no bearing on what the model computes.
INERT = {
    *("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tp"),
}


def resolve_architecture(section: Mapping[str, Any]) -> Architecture:
    own = _respell({key: value for key, value in section.items() if key not in INERT}, "model")
    source, preset = own.pop("from_pretrained", None), own.pop("preset", None)
    base, where = {}, "the config"
    if source is not None and preset is not None:
        raise InputError(f"model: give from_pretrained ({source}) or preset ({preset}), not both")
    if preset is not None:
        if str(preset) not in PRESETS:
            raise InputError(f"model.preset: there is no {preset!r}; the presets are {', '.join(PRESETS)}")
        base = PRESETS[preset]
    if source is not None:
        base, where = _read_stored(source)

    model_type = (base | own).get("model_type", "llama")
    if str(model_type) not in ARCHITECTURES:
        raise InputError(f"{where}: model_type {model_type!r} is not one of {', '.join(ARCHITECTURES)}")
    architecture = ARCHITECTURES[model_type]
    known = {key: value for key, value in base.items() if key in architecture.model_fields}
    model = architecture.parse(known | own, where, prefix=("model",))
    if model.lora:
        weight_specs(model)  # only a built layer can tell whether it has the targets
    return model


def _read_stored(source: Any) -> tuple[dict[str, Any], str]:
    if not isinstance(source, str):
        raise InputError(f"model.from_pretrained: should be a hub name or a folder, got {source!r}")
    path = find_file(source, "config.json")
    if path is None:
        raise InputError(f"model.from_pretrained: {source} has no config.json")
    stored = read_json(path)
    if stored.get("quantization_config"):
        raise InputError(f"{path}: has a quantization_config; training needs the unquantized weights")
    if stored.get("model_type", "llama") == "llama":
        stored.pop("sliding_window", None)  # left over in some files; Transformers' Llama has none
    return _respell(stored, str(path)), f"the config over {path}"


def _respell(fields: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Bring every spelling of RoPE to `rope_theta` and `rope_scaling`, so that any can override any."""
    fields = dict(fields)
    if not fields.keys() & {"rope_scaling", "rope_parameters"}:
        return fields
    parameters = fields.pop("rope_parameters", None)
    scaling = fields.get("rope_scaling") or parameters or {}
    if not isinstance(scaling, Mapping):
        raise InputError(f"{where}: rope_scaling should hold rope_type and factor, got {scaling!r}")
    scaling = {key: value for key, value in scaling.items() if value is not None and key != "finetuned"}
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling.pop("type"))
    if isinstance(parameters, Mapping) and "rope_theta" in parameters:
        fields["rope_theta"] = parameters["rope_theta"]
    if "rope_theta" in scaling:
        fields["rope_theta"] = scaling.pop("rope_theta")
    if scaling:
        fields["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
    elif parameters is None:
        fields["rope_scaling"] = None
    return fields
