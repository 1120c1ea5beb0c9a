"""Samples completions from a run's current weights: the switch from home, and the loop of prefill and decoding."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.decoding.layout import choose_layout, explaining_out_of_memory
from hotspa_jax.decoding.programs import DecodingPrograms, Working
from hotspa_jax.decoding.request import Request, usable_context
from hotspa_jax.decoding.scheduler import Sample, Scheduler, grouped, places_needed
from hotspa_jax.decoding.session import Session
from hotspa_jax.decoding.sizes import sizes_for
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError
from hotspa_jax.model.decoder import Weights
from hotspa_jax.reshard.parted_switch import switch_for
from hotspa_jax.step.compiled import MIN_PART_BYTES
from hotspa_jax.step.hot import tag, untag
from hotspa_jax.step.spec import StepSpec

USUAL_TOKENS = 256  # of a sequence. A layout should have room for a full batch of such, and for one whole context.


class Completion(NamedTuple):
    tokens: np.ndarray  # int32, with the stop token if one ended it
    cut_off: bool  # by `max_tokens`, or by the end of the model's context


class Decoding:
    """Every process makes one, and calls it with the same arguments. Between calls it holds only programs."""

    def __init__(self, spec: StepSpec) -> None:
        self.spec = spec
        self.context = usable_context(spec.model, max(bucket.max_len for bucket in spec.programs))
        sizes = sizes_for(spec.hardware.platform)
        wanted = max(self.context, sizes.batches[-1] * min(USUAL_TOKENS, self.context))
        self.layout = choose_layout(spec, wanted, widens=sizes.unstacked)
        kernel = next(iter(spec.programs.values())).kernel
        self._programs = DecodingPrograms(spec.model, kernel, spec.hardware, self.layout, sizes, self.context)

    def sample(
        self,
        master_weights: Weights,
        prompts: Sequence[np.ndarray],
        *,
        group: int,
        max_tokens: int | Sequence[int],
        temperature: float,
        top_k: int | None,
        stop_ids: Collection[int],
        seed: int,
        step: int,
    ) -> list[list[Completion]]:
        """For each prompt its `group` completions, on every process. `max_tokens` may be one for each prompt."""
        request = Request(prompts, group, max_tokens, temperature, top_k, stop_ids, seed, step)
        with peers.together():
            samples = request.samples(self.spec.model.vocab_size, self.context)
        peers.require_same(request.summary(samples))
        if not samples:
            return []
        self._require_room(max(sample.shared + sample.limit for sample in samples))
        with explaining_out_of_memory(self.layout):
            self._complete(self._from_home(master_weights), samples, request)
        done = [Completion(np.array(s.tokens, np.int32), cut_off=s.tokens[-1] not in stop_ids) for s in samples]
        return [done[start : start + group] for start in range(0, len(done), group)]

    def _complete(self, weights: Working, samples: Sequence[Sample], request: Request) -> None:
        replicas = self.layout.strategy.replicas
        groups = grouped(samples, replicas)
        batch = self._programs.batch_for(-(-len(samples) // replicas))
        # The schedule follows from the request alone, and not from how far earlier ones have grown the cache.
        places = self.layout.within_room(places_needed(groups, batch))
        scheduler = Scheduler(groups, replicas, batch, places)
        session = Session(self._programs, weights, places)
        session.prefill(scheduler.admit())
        while any(scheduler.running):
            session.decode(scheduler.running, request)
            scheduler.retire(request.stop_ids)
            session.prefill(scheduler.admit())

    def _from_home(self, master_weights: Weights) -> Working:
        """Bring the weights into the layout, as for a bucket."""
        buffers = tag("weight", master_weights)
        self._switch(buffers)
        weights = untag("weight", buffers)
        del buffers
        return self._programs.working(weights)

    @functools.cached_property
    def _switch(self) -> Callable[[Any], None]:
        hardware = self.spec.hardware
        with watchdog.paused("compiling"):
            entering = self.spec.route.enter(self.layout.placement).items()
            moves = {(kind, name): move.from_arrays(self.spec.home[name]) for (kind, name), move in entering}
            switch = switch_for(moves, hardware.devices, hardware.hosts, MIN_PART_BYTES)
            peers.exchange()  # another process may compile for longer than a first collective waits
        return switch

    def _require_room(self, tokens: int) -> None:
        if self.layout.within_room(tokens) < tokens:
            raise InputError(
                f"a prompt with its max_tokens takes {tokens:,} tokens, but beside the weights the devices have room "
                f"for the keys and values of {self.layout.room:,} ({self.layout.strategy}); "
                "lower max_tokens, or use more devices"
            )
