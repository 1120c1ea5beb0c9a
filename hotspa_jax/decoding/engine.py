"""Samples completions from the current weights: the switch from home, and the loop of prefill and decoding."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from hotspa_jax.decoding.cache import Cache
from hotspa_jax.decoding.layout import choose_layout, token_elements
from hotspa_jax.decoding.programs import DecodingPrograms, Shape, Working
from hotspa_jax.decoding.request import Request
from hotspa_jax.decoding.sampling import NOT_FINITE, Sampling, draw_key
from hotspa_jax.decoding.scheduler import Sample, Scheduler, grouped, places_needed
from hotspa_jax.decoding.sizes import sizes_for
from hotspa_jax.distributed import peers
from hotspa_jax.distributed.watchdog import watchdog
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.model.decoder import Weights
from hotspa_jax.reshard.parted_switch import switch_for
from hotspa_jax.step.compiled import MIN_PART_BYTES
from hotspa_jax.step.hot import tag, untag
from hotspa_jax.step.spec import StepSpec

USUAL_TOKENS = 256  # of a sequence. A layout should have room for a full batch of such.
SMALLEST_CACHE = 2**26  # elements on a device. A cache of another size compiles the layers again, so it starts roomy.


class Completion(NamedTuple):
    tokens: np.ndarray  # int32, with the stop token if one ended it
    cut_off: bool  # by `max_tokens`, or by the end of the model's context


class Decoding:
    """Every process makes one, and calls it with the same arguments. Between calls it holds only programs.

    With `one_sequence`, it is for one sample at a time, and all devices share that one's weights.
    """

    def __init__(self, spec: StepSpec, one_sequence: bool = False) -> None:
        self.spec = spec
        self.context = max(spec.model.context, *(bucket.max_len for bucket in spec.programs))
        if spec.model.has_position_table:
            self.context = spec.model.context
        sizes = sizes_for(spec.hardware.platform)
        if one_sequence:
            sizes = dataclasses.replace(sizes, batches=(1,))
        wanted = max(self.context, sizes.batches[-1] * min(USUAL_TOKENS, self.context))
        self.layout = choose_layout(spec, wanted, one_replica=one_sequence)
        self._programs = DecodingPrograms(spec, self.layout.placement, sizes, self.context)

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
        samples = self._samples(request)
        if samples:
            for _ in self._steps(self.switch(master_weights), request, samples):
                watchdog.reached("generating")  # the timeout is for one token, however many follow
        done = [Completion(np.array(s.tokens, np.int32), cut_off=s.tokens[-1] not in stop_ids) for s in samples]
        return [done[start : start + group] for start in range(0, len(done), group)]

    def stream(self, weights: Working, request: Request) -> Iterator[int]:
        """The tokens of a request for one sample, as they come. A bad request is refused at once."""
        [sample] = self._samples(request)
        return (sample.tokens[-1] for _ in self._steps(weights, request, [sample]))

    def switch(self, master_weights: Weights) -> Working:
        """Bring the weights from the home layout, as for a bucket."""
        buffers = tag("weight", master_weights)
        self._switch(buffers)
        return self._programs.working(untag("weight", buffers))

    @functools.cached_property
    def _switch(self) -> Callable[[Any], None]:
        hardware = self.spec.hardware
        with watchdog.paused("compiling"):
            entering = self.spec.route.enter(self.layout.placement).items()
            moves = {(kind, name): move.from_arrays(self.spec.home[name]) for (kind, name), move in entering}
            switch = switch_for(moves, hardware.devices, hardware.hosts, MIN_PART_BYTES)
            peers.exchange()  # another process may compile for longer than a first collective waits
        return switch

    def _samples(self, request: Request) -> list[Sample]:
        with peers.together():
            samples = request.samples(self.spec.model.vocab_size, self.context)
        peers.require_same(request.summary(samples))
        longest = max((sample.shared + sample.limit for sample in samples), default=0)
        if self.layout.room is not None and longest > self.layout.room:
            raise InputError(
                f"a prompt with its max_tokens takes {longest:,} tokens, but beside the weights the devices have room "
                f"for the keys and values of {self.layout.room:,} ({self.layout.strategy}); "
                "lower max_tokens, or use more devices"
            )
        return samples

    def _steps(self, weights: Working, request: Request, samples: Sequence[Sample]) -> Iterator[None]:
        """Each step adds a token to every running sample."""
        programs = self._programs
        replicas = self.layout.strategy.replicas
        groups = grouped(samples, replicas)
        batch = self._batch_for(-(-len(samples) // replicas))
        places = self._within_room(places_needed(groups, batch))
        # The schedule follows from the request alone, and not from how far earlier ones have grown the cache.
        scheduler = Scheduler(groups, replicas, batch, places)
        programs.compile(weights, self._cache_size(places))
        caches = programs.empty_caches(weights)
        top_k = min(request.top_k or 0, self.spec.model.vocab_size)
        temperature = min(request.temperature, 1e30)  # or fp32 would overflow
        sampling = Sampling(programs.upload(np.float32(temperature), P()), programs.upload(np.int32(top_k), P()))
        while True:
            self._prefill(weights, caches, scheduler.admit())
            running = [replica.running for replica in scheduler.replicas]
            if not any(running):
                return
            self._decode(weights, caches, running, sampling)
            scheduler.retire(request.stop_ids)
            yield

    def _prefill(self, weights: Working, caches: list[Cache], new: Sequence[Sequence[Sample]]) -> None:
        """Put the prompts of each replica's `new` samples in its cache."""
        shape = self._programs.prefill
        pieces = [[piece for sample in own for piece in sample.prompt_pieces(shape.width)] for own in new]
        for start in range(0, max(map(len, pieces)), shape.pieces):
            call = [own[start : start + shape.pieces] for own in pieces]
            jax.block_until_ready(self._programs.forward(weights, caches, call, shape))
            watchdog.reached("generating")

    def _decode(
        self, weights: Working, caches: list[Cache], running: Sequence[Sequence[Sample]], sampling: Sampling
    ) -> None:
        """Add a token to each replica's running samples."""
        batch = self._batch_for(max(map(len, running)))
        pieces = [[sample.next_piece() for sample in own] for own in running]
        x = self._programs.forward(weights, caches, pieces, Shape(batch, 1))
        keys = np.zeros((len(running), batch, 2), np.int32)
        for replica, own in enumerate(running):
            for number, sample in enumerate(own):
                keys[replica, number] = draw_key(sample.key, len(sample.tokens))
        for own, tokens in zip(running, self._programs.draw(weights, x, keys, sampling).tolist(), strict=True):
            for sample, token in zip(own, tokens, strict=False):  # the rest are padding's
                if token == NOT_FINITE:
                    raise RunError(
                        "the model's logits are not finite; its weights are damaged or overflow its precision"
                    )
                sample.tokens.append(token)

    def _batch_for(self, samples: int) -> int:
        batches = self._programs.batches
        return next((batch for batch in batches if batch >= samples), batches[-1])

    def _cache_size(self, places: int) -> int:
        """It grows by powers of two, and never shrinks."""
        smallest = SMALLEST_CACHE // token_elements(self.spec.model, self.layout.strategy.tp)
        size = 1 << (max(places, smallest) - 1).bit_length()
        return self._within_room(min(max(size, self._programs.places), self._programs.batches[-1] * self.context))

    def _within_room(self, places: int) -> int:
        return places if self.layout.room is None else min(places, self.layout.room)
