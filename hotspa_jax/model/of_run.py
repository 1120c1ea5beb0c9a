"""The model of a run. A new run's follows its checkpoint's tensors, and a stored run's stays what it was."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotspa_jax.distributed.peers import differences
from hotspa_jax.errors import InputError
from hotspa_jax.model.config_json import INERT, read_config_json, without
from hotspa_jax.model.decoder import HOW_TRAINED, Architecture
from hotspa_jax.model.presets import PRESETS
from hotspa_jax.model.pretrained import Tensors
from hotspa_jax.model.settings import ORIGINAL, find_architecture, resolve_architecture, respell

log = logging.getLogger("hotspa_jax")


def recorded_architecture(record: Mapping[str, Any]) -> Architecture:
    """The model that a run has recorded. Every field is in the record, so no default and no config.json has a say."""
    where = "the run's checkpoint"
    return find_architecture(str(record.get("model_type")), where).parse(record, where, prefix=("model",))


def with_new_fields(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A record, and the defaults of any fields that its model has gained since."""
    try:
        complete = recorded_architecture(record).model_dump(mode="json")
    except InputError:  # it is damaged, or of a model that is not registered
        return record
    return complete | dict(record) | {"lora": complete["lora"]}


def architecture_of_run(
    section: Mapping[str, Any], records: Sequence[Mapping[str, Any]], count_tokens: Callable[[], int] = lambda: 0
) -> Architecture:
    """The model to train, given the config's `model` section and the models that the run's checkpoints record.

    If the section means none of those, it is returned as it is, and resuming names the difference. Only a new run
    calls `count_tokens`, for the size of its tokenizer.
    """
    source = section.get("from_pretrained")
    if not records:
        model = resolve_architecture(section, count_tokens())
        if source and model.tie_word_embeddings and Tensors(source, model).has_own_head():
            message = "%s: tie_word_embeddings is true, but its head differs from its embedding, so they stay untied"
            log.warning(message, source)
            return _untied(model)
        return model

    recorded = []
    for record in records:
        with contextlib.suppress(InputError):  # it is damaged, or of a model that is not registered
            recorded.append(recorded_architecture(record).model_dump())
    released = _read_as_released(section)
    if released and released.model_dump() not in recorded:
        released = None
    try:
        model = resolve_architecture(section)
    except InputError as error:
        if released is None:
            raise
        log.warning("resuming with the model that the run began with, though a new run would be refused: %s", error)
        return released

    if source and "vocab_size" not in section:  # it may have grown
        model = model.model_copy(
            update={"vocab_size": max([model.vocab_size, *(own["vocab_size"] for own in recorded)])}
        )
    if model.model_dump() in recorded:
        return model
    if source and _untied(model).model_dump() in recorded:
        return _untied(model)
    if released is None:
        return model
    changes = [f"{key} {new}, not {old}" for key, old, new in differences(released.model_dump(), model.model_dump())]
    log.warning("resuming with the model that the run began with, though a new run would have %s", "; ".join(changes))
    return released


def _untied(model: Architecture) -> Architecture:
    return model.model_copy(update={"tie_word_embeddings": False})


def _read_as_released(section: Mapping[str, Any]) -> Architecture | None:
    """The model that version 0.1.0 made of a section: it dropped undeclared fields, and had defaults of its own."""
    own = without(section, {*INERT, "from_pretrained", "preset"})
    source = section.get("from_pretrained")
    try:
        base = read_config_json(source)[0] if source else PRESETS.get(str(section.get("preset")), {})
        base = without(base, HOW_TRAINED)
        if base.get("model_type", "llama") == "llama":
            base = without(base, ["sliding_window"])
        model_type = str((base | own).get("model_type", "llama"))
        architecture = find_architecture(model_type, "the config")
        fields = {key: value for key, value in respell(base, architecture).items() if key in architecture.model_fields}
        fields |= respell(own, architecture) | {"model_type": model_type}
        if model_type == "mistral":
            fields.setdefault("sliding_window", None)
        model = architecture.parse(fields, "the config")
    except InputError:
        return None
    scaling = model.rope_scaling
    trained = base.get("max_position_embeddings")
    is_raised = isinstance(trained, int) and trained < model.max_position_embeddings
    if is_raised and scaling and scaling.rope_type == "linear" and not scaling.original_max_position_embeddings:
        return model.model_copy(update={"rope_scaling": scaling.model_copy(update={ORIGINAL: trained})})
    return model
