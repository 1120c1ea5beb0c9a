"""What the training loop asks of an objective."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from rich.console import Console

from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.model.loss import TokenLoss
from hotspa_jax.objectives.policy import Policy
from hotspa_jax.step.feed import Extras, Work


class Lesson(NamedTuple):
    """What a step trains on, and what the objective logs of it."""

    work: Work
    metrics: dict[str, Any]


class Pack(Protocol):
    """Dispatches a batch of documents to the run's buckets."""

    def __call__(self, batch: Batch, corpus: Corpus, *, extras: Sequence[Extras]) -> Work: ...


class Objective(abc.ABC):
    """A batch holds the numbers of a corpus's examples. Every process makes the same calls, and gets the same."""

    loss: TokenLoss
    updates = 1  # on each lesson
    scores = False  # whether a lesson needs forward passes of its own
    takes_extras = False  # from the records
    needs_reference = False  # the weights that the run started from

    def check(self, corpus: Corpus) -> None:  # noqa: B027
        """Refuse a corpus that cannot be trained on, before any work is done on it."""

    def check_held_out(self, corpus: Corpus) -> None:  # noqa: B027
        """Refuse one that cannot be evaluated on."""

    def begin(self, policy: Policy, expected: Sequence[tuple[Corpus, Iterable[Batch]]], console: Console) -> None:  # noqa: B027
        """Called once in a job, with the batches that it expects to train and to evaluate on."""

    @abc.abstractmethod
    def prepare(self, corpus: Corpus, batch: Batch, pack: Pack) -> Callable[[Policy], Lesson]:
        """Do what needs no weights, which may be in a thread and steps ahead. The result does the rest in its step."""

    @abc.abstractmethod
    def evaluate(self, policy: Policy, corpus: Corpus, batches: Iterable[Batch]) -> dict[str, Any]:
        """Score held-out examples. The result has a `loss`, of which less is better."""
