"""The earlier run that a config starts from, by `continue_from` or `model.from_pretrained`, and the model that gives.

This reads only manifests. `first_state` reads the arrays.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from hotspa_jax.checkpoint.checkpoints import Checkpoints
from hotspa_jax.checkpoint.stored import require_run
from hotspa_jax.checkpoint.tokenizer_copy import check_tokenizer_copy
from hotspa_jax.config import Config
from hotspa_jax.config.run_names import MARKER, RunName
from hotspa_jax.data.tokenizer import KEPT, TokenizerFiles, extended_size
from hotspa_jax.errors import InputError
from hotspa_jax.model.config_json import without
from hotspa_jax.model.decoder import HOW_TRAINED, Architecture
from hotspa_jax.model.of_run import architecture_of_run, with_new_fields
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.storage import Location

log = logging.getLogger("hotspa_jax")
Manifest = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Each checkpoint of the new run stores it, so that a resume does not need the earlier run."""

    run: str  # as the config names it
    architecture: dict[str, Any]
    has_optimizer: bool  # under `continue_from`
    pretrained: str | None = None  # the model that a chain of `continue_from` began with, for an adapter's export
    step: int | None = None  # known once its checkpoint is opened

    @property
    def key(self) -> str:
        return "continue_from" if self.has_optimizer else "model.from_pretrained"


def resolve_model(config: Config, own: Sequence[Manifest] = ()) -> tuple[Config, Architecture, Origin | None]:
    """The model of a config, given the manifests of its run's `own` checkpoints, newest first.

    If it starts from an earlier run, the config that is returned names that run's tokenizer, unless it names another.
    """
    if own and own[0].get("origin") and (config.continue_from or _is_from_a_run(config, own[0])):
        origin = Origin(**own[0]["origin"])
        model = _laid_over(config.model, origin, tokens=own[0]["architecture"]["vocab_size"])
        return _with_tokenizer(config, _tokenizer_of(config.output_dir, own[0])), model, origin
    if own and config.continue_from:
        raise InputError(
            f"continue_from: starts a new run, but {config.output_dir} holds one that began without it; "
            "choose another output_dir, or take the key out to resume"
        )
    if not starts_from_a_run(config):
        records = [manifest["architecture"] for manifest in own]
        return config, architecture_of_run(config.model, records, functools.partial(extended_size, config)), None

    source = config.continue_from or config.model["from_pretrained"]
    origin = Origin(source, {}, has_optimizer=bool(config.continue_from))
    folder, manifest = _find(origin)
    pretrained = pretrained_model(manifest["config"], manifest.get("origin")) if origin.has_optimizer else None
    architecture = dict(with_new_fields(manifest["architecture"]))
    origin = dataclasses.replace(origin, architecture=architecture, pretrained=pretrained)
    tokenizer = _tokenizer_of(folder, manifest)
    model = _laid_over(config.model, origin, _count_tokens(config, tokenizer, origin))
    return _with_tokenizer(config, tokenizer), model, None if own else origin


def pretrained_model(settings: Mapping[str, Any], origin: Mapping[str, Any] | None) -> str | None:
    """The model that a stored run's adapters belong to, by its record. None if that is random, or another run."""
    return origin.get("pretrained") if origin else settings["model"].get("from_pretrained")


def starts_from_a_run(config: Config) -> bool:
    return bool(config.continue_from) or _is_run(config.model.get("from_pretrained"))


def _is_from_a_run(config: Config, own: Manifest) -> bool:
    """Whether `from_pretrained` is a run: the one that this began from, which may be gone, or the same elsewhere."""
    source = config.model.get("from_pretrained")
    return source == own["origin"]["run"] or _is_run(source)


def _is_run(source: object) -> bool:
    try:
        return isinstance(source, str) and (RunName.parse(source).folder / MARKER).is_file()
    except OSError:  # reading it as a model will say why
        return False


def _find(origin: Origin) -> tuple[Location, Manifest]:
    """All checkpoints of a run have one model and one tokenizer, so any manifest serves."""
    try:
        folder = RunName.parse(origin.run).folder
        require_run(folder)
        if not (manifests := Checkpoints(folder).manifests()):
            raise InputError(f"{folder} has no checkpoint yet")
    except InputError as error:
        raise InputError(f"{origin.key}: {error}") from None
    return folder, manifests[0]


def _laid_over(section: Mapping[str, Any], origin: Origin, tokens: int) -> Architecture:
    """The section's keys change the earlier run's model, unless it names a preset."""
    earlier = origin.architecture
    if not origin.has_optimizer:  # the weights come merged, as from an export
        return resolve_architecture(section, tokens, earlier=without(earlier, HOW_TRAINED))
    if section.get("preset") is not None:
        return resolve_architecture(section)
    # Any `from_pretrained` is where the earlier run's weights came from, which its record has made needless.
    return resolve_architecture(without(section, ["from_pretrained"]), earlier=earlier)


def _tokenizer_of(folder: Location, manifest: Manifest) -> str:
    """A run that has no copy used bytes, or had no tokenizer. Its folder then stands for none."""
    if (folder / KEPT).is_dir():
        check_tokenizer_copy(folder)
        return str(folder / KEPT)
    settings = manifest["config"]
    named = settings["data"].get("tokenizer") or settings["model"].get("from_pretrained")
    return "bytes" if named in (None, "bytes") else str(folder)


def _with_tokenizer(config: Config, name: str) -> Config:
    if config.data.tokenizer or (name == "bytes" and not config.model.get("from_pretrained")):
        return config
    return config.model_copy(update={"data": config.data.model_copy(update={"tokenizer": name})})


def _count_tokens(config: Config, earlier: str, origin: Origin) -> int:
    """The size of `data.tokenizer`, if that is the earlier one with any tokens added. Warns if it is another."""
    if not config.data.tokenizer:
        return 0
    size = extended_size(config.model_copy(update={"model": {"from_pretrained": earlier}}))
    before = TokenizerFiles(earlier).fingerprint
    if not size and before and before != TokenizerFiles(config.data.tokenizer).fingerprint:
        log.warning("data.tokenizer is not the tokenizer that %s was trained with", origin.run)
    return size
