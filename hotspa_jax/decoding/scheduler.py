"""Continuous batching: which samples run on which replica, and where their keys and values lie.

It reads no device and no clock, so every process decides alike.
"""

import collections
import dataclasses
import heapq
from collections.abc import Collection, Sequence

import numpy as np

from hotspa_jax.decoding.cache import Pieces

Piece = tuple[Pieces, Sequence[int] | np.ndarray]  # one piece, with its tokens


@dataclasses.dataclass(eq=False)
class Sample:
    """One completion, as it grows.

    Its prompt's last token is the first that it runs itself, so the prefill needs no logits.
    """

    prompt: np.ndarray
    limit: int  # of its tokens, and so the places of its own range
    key: bytes
    tokens: list[int] = dataclasses.field(default_factory=list)
    prompt_place: int = 0
    own_place: int = 0

    @property
    def shared(self) -> int:
        return len(self.prompt) - 1

    def has_ended(self, stop_ids: Collection[int]) -> bool:
        return len(self.tokens) == self.limit or any(last in stop_ids for last in self.tokens[-1:])

    def next_piece(self) -> Piece:
        piece = Pieces(self.shared + len(self.tokens), 1, self.shared, self.prompt_place, self.own_place)
        return piece, self.tokens[-1:] or self.prompt[-1:]

    def prompt_pieces(self, first: int, width: int) -> list[Piece]:
        """The shared tokens from the position `first` on."""
        pieces: list[Piece] = []
        for start in range(first, self.shared, width):
            tokens = self.prompt[start : min(start + width, self.shared)]
            pieces.append((Pieces(start, len(tokens), self.shared, self.prompt_place, self.own_place), tokens))
        return pieces


class Replica:
    """It runs up to `batch` samples at once. It starts those of one group before it takes another."""

    def __init__(self, batch: int, places: int) -> None:
        self.running: list[Sample] = []
        self.waiting: collections.deque[Sample] = collections.deque()
        self._batch = batch
        self._places = places
        self._prompt_place: int | None = None  # of the waiting samples' prompt, once that is in the cache

    def take(self, group: Sequence[Sample]) -> None:
        self.waiting.extend(group)
        self._prompt_place = None

    @property
    def is_full(self) -> bool:
        return len(self.running) == self._batch

    def start_waiting(self) -> Sample | None:
        """Start as many as fit. Return one whose prompt has yet to be put in the cache, if any."""
        new = None
        while self.waiting and not self.is_full:
            sample = self.waiting[0]
            place = self._free_range(sample.limit + (sample.shared if self._prompt_place is None else 0))
            if place is None and self.running:
                break
            if place is None:  # the prompt itself leaves no gap large enough, so it moves
                self._prompt_place = None
                place = 0
            if self._prompt_place is None:
                self._prompt_place = place
                place += sample.shared
                new = sample
            sample.prompt_place = self._prompt_place
            sample.own_place = place
            self.running.append(self.waiting.popleft())
        return new

    def _free_range(self, size: int) -> int | None:
        """The start of the first gap of that size."""
        taken = {(sample.own_place, sample.limit) for sample in self.running}
        taken |= {(sample.prompt_place, sample.shared) for sample in self.running}
        if self._prompt_place is not None:
            taken.add((self._prompt_place, self.waiting[0].shared))
        free = 0
        for start, length in sorted(taken):
            if start - free >= size:
                break
            free = max(free, start + length)
        return free if free + size <= self._places else None


class Scheduler:
    """Deals groups out to replicas. `places` must hold any one sample with its prompt."""

    def __init__(self, groups: Sequence[Sequence[Sample]], replicas: int, batch: int, places: int) -> None:
        self.replicas = [Replica(batch, places) for _ in range(replicas)]
        # The last samples to end decide the time, so those that may be longest start first.
        self._groups = collections.deque(sorted(groups, key=lambda group: -max(sample.limit for sample in group)))

    @property
    def running(self) -> list[list[Sample]]:
        return [replica.running for replica in self.replicas]

    def admit(self) -> list[list[Sample]]:
        """Give free places to waiting samples. For each replica, return a sample of each prompt to prefill."""
        new = {replica: [replica.start_waiting()] for replica in self.replicas}
        while self._groups and (idle := [r for r in self.replicas if not (r.waiting or r.is_full)]):
            replica = min(idle, key=lambda replica: len(replica.running))
            replica.take(self._groups.popleft())
            new[replica].append(replica.start_waiting())
        return [[sample for sample in samples if sample] for samples in new.values()]

    def retire(self, stop_ids: Collection[int]) -> None:
        """Free the places of the samples that have ended."""
        for replica in self.replicas:
            replica.running = [sample for sample in replica.running if not sample.has_ended(stop_ids)]


def grouped(samples: Sequence[Sample], replicas: int) -> list[list[Sample]]:
    """The samples of each prompt. Only a group that is more than a replica's share of all is split among several."""
    by_prompt = collections.defaultdict(list)
    for sample in samples:
        by_prompt[sample.prompt.tobytes()].append(sample)
    share = -(-len(samples) // replicas)
    return [group[start : start + share] for group in by_prompt.values() for start in range(0, len(group), share)]


def places_needed(groups: Sequence[Sequence[Sample]], batch: int) -> int:
    """What a replica needs to run any `batch` of these samples at once."""
    prompts = heapq.nlargest(batch, (group[0].shared for group in groups))
    return sum(prompts) + sum(heapq.nlargest(batch, (sample.limit for group in groups for sample in group)))
