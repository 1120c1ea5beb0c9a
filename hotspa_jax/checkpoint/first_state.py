"""The first state of a run that starts from an earlier one: its weights, and under `continue_from` its optimizer's."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from hotspa_jax.checkpoint import arrays, resume
from hotspa_jax.checkpoint.checkpoints import Checkpoint, Record
from hotspa_jax.checkpoint.origin import Origin
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.config import Config
from hotspa_jax.config.run_names import RunName
from hotspa_jax.distributed import peers
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.meshes.home import HomeTensor, Index, Value
from hotspa_jax.model.decoder import EMBEDDING, HEAD, Architecture, weight_specs
from hotspa_jax.model.loading import Read, load_weights
from hotspa_jax.model.merged import held_as, merged_weight
from hotspa_jax.step.update import TrainState, Update

log = logging.getLogger("hotspa_jax")
# Fields that a later stage is expected to change, or that change nothing in what the weights compute.
EXPECTED = ("max_position_embeddings", "rope", "sliding_window", "initializer_range", "router_aux", "vocab_size")
WEIGHTS_ALONE = "model.from_pretrained takes a run's weights alone"


class EarlierRun:
    """The checkpoint that a new run starts from, checked against that run's model. Every process opens it."""

    def __init__(self, origin: Origin, config: Config, model: Architecture) -> None:
        try:
            self._run = StoredRun(origin.run)
        except InputError as error:
            raise InputError(f"{origin.key}: {error}") from None
        self._origin = origin
        self._model = model
        self._seed = config.seed
        self._check_model()
        before = self._run.checkpoint.record.config["optimizer"].get("name", "adamw")
        if origin.has_optimizer and before != config.optimizer.name:
            raise self._refusal(
                f"the state of {before}, but optimizer.name is {config.optimizer.name}; {WEIGHTS_ALONE}"
            )
        if self._run.step < self.record.steps and RunName.parse(origin.run).checkpoint is None:
            log.warning(  # as when a script goes on to the next stage after a stop
                "%s: %s is not finished, so this run starts from its step %d of %d; to choose that step, name %s",
                *(origin.key, origin.run, self._run.step, self.record.steps, self._run.checkpoint.path),
            )

    @property
    def origin(self) -> Origin:
        return dataclasses.replace(self._origin, step=self._run.step)

    @property
    def record(self) -> Record:
        return self._run.checkpoint.record

    def first_state(self, update: Update) -> TrainState:
        """The optimizer's schedules start again, and the rest of its state goes on."""
        home = update.home
        if not self._origin.has_optimizer:
            return update.start(self._merged_weights(home.weights))
        if change := resume.changed_array(self._run.checkpoint, arrays.describe(home)):
            raise self._refusal(f"the state of another optimizer, or other frozen weights: {change}; {WEIGHTS_ALONE}")
        structure: Any = jax.tree.structure(home.optimizer)
        restarts = jax.tree.leaves(_of_schedules(home.optimizer))
        like = [None if restart else x for x, restart in zip(jax.tree.leaves(home.optimizer), restarts, strict=True)]
        with peers.together():
            weights = self._run.weights(home.weights)
        step = self._run.step
        fresh = structure.flatten_up_to(update.start(weights).optimizer)
        # The rest is freed before its replacement takes as much memory.
        fresh = [value if restart else None for value, restart in zip(fresh, restarts, strict=True)]
        with peers.together():
            stored = self._run.reading(lambda checkpoint: checkpoint.read({"optimizer": structure.unflatten(like)}))
            if self._run.step != step:
                raise RunError(f"the job in {self._run.folder} removed step {step} while it was read; start again")
        pairs = zip(fresh, structure.flatten_up_to(stored["optimizer"]), restarts, strict=True)
        return TrainState(weights, structure.unflatten([new if restart else old for new, old, restart in pairs]))

    def _merged_weights(self, home: Mapping[str, HomeTensor]) -> dict[str, Value]:
        def load(checkpoint: Checkpoint) -> dict[str, Value]:
            vocab_size = self._run.architecture.vocab_size
            return load_weights(self._model, self._merged(checkpoint), home, self._seed, vocab_size)

        with peers.together():
            return self._run.reading(load)

    def _check_model(self) -> None:
        """Before the data is tokenized."""
        earlier = self._run.architecture
        model = self._model
        if not self._origin.has_optimizer:
            earlier = earlier.as_merged
            model = model.as_merged
        before, now = ({name: list(spec.shape) for name, spec in weight_specs(x).items()} for x in (earlier, model))
        if not self._origin.has_optimizer and earlier.vocab_size < model.vocab_size:  # the tables grow
            before |= {name: now[name] for name in (EMBEDDING, HEAD) if name in before and name in now}
        fields = list(peers.differences(earlier.model_dump(mode="json"), model.model_dump(mode="json")))
        changes = [
            f"model.{key} was {old} and is now {new}" for key, old, new in fields if not key.startswith(EXPECTED)
        ]
        for name in (name for name in before | now if before.get(name) != now.get(name)):
            shapes = f"{name} was {before.get(name, 'absent')} and is now {now.get(name, 'absent')}"
            advice = f"; {WEIGHTS_ALONE}, and may add adapters or tokens" if self._origin.has_optimizer else ""
            raise self._refusal(f"another model: {', and '.join([*changes[:1], shapes])}{advice}")
        for change in changes:
            log.warning("starting from the weights of %s, though %s", self._origin.run, change)

    def _merged(self, checkpoint: Checkpoint) -> Read:
        """Boxes of the weights as an export would hold them."""
        model = self._run.architecture
        share = self._run.pruned_share(checkpoint)

        @functools.lru_cache(maxsize=1)
        def whole_layer(name: str, layer: int) -> np.ndarray:
            held = {
                own: checkpoint.box(f"weights.{own}", (slice(layer, layer + 1),))[0] for own in held_as(model, name)
            }
            return merged_weight(model, name, held, share)

        def read(name: str, index: Index) -> np.ndarray:
            if held_as(model, name) == [name] and not weight_specs(model)[name].compressed:
                return checkpoint.box(f"weights.{name}", index)
            return np.stack([whole_layer(name, layer)[index[1:]] for layer in range(index[0].start, index[0].stop)])

        return read

    def _refusal(self, what: str) -> InputError:
        return InputError(f"{self._origin.key}: {self._run.checkpoint.path} holds {what}")


def _of_schedules(state: Any) -> Any:
    """For each leaf of an optimizer's state, whether it is a schedule's count or an injected hyperparameter."""
    injected = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState
    kinds = optax.ScaleByScheduleState, *injected

    def mark(node: Any) -> Any:
        marks = jax.tree.map(lambda _: isinstance(node, kinds), node)
        return marks._replace(inner_state=_of_schedules(node.inner_state)) if isinstance(node, injected) else marks

    return jax.tree.map(mark, state, is_leaf=lambda node: isinstance(node, kinds))
