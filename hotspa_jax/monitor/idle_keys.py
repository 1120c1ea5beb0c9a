"""Finds the keys of a config that have no effect on its run.

A key that holds its default is passed over, since a stored config spells those out. But beside the caller's own
optimizer even a default misleads, if someone wrote it.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hotspa_jax.config import Config, OptimizerConfig
from hotspa_jax.config.objective import GrpoConfig
from hotspa_jax.config.schema import Section
from hotspa_jax.model.decoder import Architecture, weight_specs, weights_matching
from hotspa_jax.step.muon import is_layers_matrix

log = logging.getLogger("hotspa_jax")
WITH_ANY_OPTIMIZER = ("clip_norm", "max_skipped")

Found = Iterator[tuple[str, str]]  # a dotted key, and when or why it has no effect


class Setting(NamedTuple):
    """What decides it, beside the config and the model."""

    hosts: int
    caches_elsewhere: bool = False  # the compile cache is off, or JAX's own setting names its folder
    own_optimizer: bool = False
    own_documents: bool = False


def warn_of_idle_keys(config: Config, model: Architecture, setting: Setting) -> None:
    """One warning for each reason."""
    by_reason: dict[str, list[str]] = {}
    for key, reason in idle_keys(config, model, setting):
        by_reason.setdefault(reason, []).append(key)
    for reason, keys in by_reason.items():
        log.warning("%s %s no effect %s", ", ".join(keys), "have" if keys[1:] else "has", reason)


def idle_keys(config: Config, model: Architecture, setting: Setting) -> Found:
    if setting.own_optimizer:
        keys = [key for key in OptimizerConfig.model_fields if key not in WITH_ANY_OPTIMIZER]
        reason = "beside the caller's own optimizer"
        if config.optimizer.model_fields_set.issuperset(keys):  # as in a stored config
            yield from _given(config.optimizer, "optimizer.", keys, reason)
        else:
            yield from ((f"optimizer.{key}", reason) for key in keys if key in config.optimizer.model_fields_set)
    else:
        yield from _of_optimizer(config.optimizer, model)
    yield from _of_objective(config)
    yield from _of_buckets(config)
    if not config.eval.files:
        yield from _given(config.eval, "eval.", ["every", "max_documents"], "on training without eval.files")
    if setting.own_documents:
        yield from _given(config.data, "data.", ["files"], "beside the caller's own documents")
    if setting.hosts == 1:
        yield from _given(config, "", ["reduce_between_hosts"], "on one host")
    if setting.caches_elsewhere:
        yield from _given(config, "", ["compile_cache"], "where the cache is off, or JAX_COMPILATION_CACHE_DIR is set")
    for key, steps in config.profile:
        if config.steps and steps and min(steps) > config.steps:
            yield f"profile.{key}", f"in a run of {config.steps} steps"


def _of_optimizer(optimizer: OptimizerConfig, model: Architecture) -> Found:
    trained = {name: weight for name, weight in weight_specs(model).items() if weight.trained}
    if optimizer.schedule == "constant":
        yield from _given(optimizer, "optimizer.", ["min_lr"], "under schedule: constant")
    if optimizer.schedule != "wsd":
        yield from _given(optimizer, "optimizer.", ["decay_steps"], "without schedule: wsd")
    if optimizer.name != "muon":
        yield from _given(optimizer, "optimizer.", ["momentum"], "without name: muon; Adam's is the first of betas")
    elif all(map(is_layers_matrix, trained.values())):
        yield from _given(optimizer, "optimizer.", ["betas", "eps"], "where Muon takes every trained weight")
    left = set(trained)
    for pattern in reversed(optimizer.lr_scales):
        matched = weights_matching(model, pattern, "optimizer.lr_scales")
        if not matched & left:
            yield f"optimizer.lr_scales.{pattern}", "on weights that are frozen, or that a later pattern matches"
        left -= matched


def _of_objective(config: Config) -> Found:
    objective = config.objective
    if isinstance(objective, GrpoConfig):
        if objective.num_iterations == 1:
            reason = "with num_iterations: 1, where every ratio is 1"
            yield from _given(objective, "objective.", ["epsilon", "epsilon_high"], reason)
        if not config.eval.files:
            yield from _given(objective, "objective.", ["eval_group"], "on training without eval.files")


def _of_buckets(config: Config) -> Found:
    for index, bucket in enumerate(config.buckets):
        prefix = f"buckets.{index}."
        if bucket.stages and all(stage.remat for stage in bucket.stages):
            yield from _given(bucket, prefix, ["remat"], "where every stage has its own")
        if len(bucket.replica_shares or ()) == 1:
            yield from _given(bucket, prefix, ["replica_shares"], "with one replica")


def _given(section: Section, prefix: str, keys: Iterable[str], reason: str) -> Found:
    for key in keys:
        if getattr(section, key) != type(section).model_fields[key].get_default(call_default_factory=True):
            yield prefix + key, reason
