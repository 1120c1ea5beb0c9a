"""The caller's own loss. The first documents that are trained on tell the names of its extras."""

import jax.numpy as jnp
import numpy as np

from hotspa_jax.data.corpus import Corpus
from hotspa_jax.errors import InputError
from hotspa_jax.model.loss import LOG_Z, LossFunction, TokenLoss
from hotspa_jax.objectives.next_token import NextToken

TRIAL_TARGETS = 8


class OwnLoss(NextToken):
    takes_extras = True

    def __init__(self, function: LossFunction) -> None:
        if not callable(function):
            raise InputError(f"loss: should be a function of (logprob, extras), got {function!r:.60}")
        self.loss = TokenLoss(function)
        self._has_names = False

    def check(self, corpus: Corpus) -> None:
        names = tuple(corpus.extras[0]) if corpus.extras else ()
        if self._has_names and names != self.loss.extras:
            raise InputError(
                f"{corpus.place(0)}: has the extras {list(names)}, but the step was compiled for "
                f"{list(self.loss.extras)}, which the first documents had"
            )
        if not self._has_names:
            if LOG_Z in names:
                raise InputError(f"{corpus.place(0)}: extras.{LOG_Z} is supplied by the step; choose another name")
            _try_out(self.loss.function, names)
            self.loss = TokenLoss(self.loss.function, names)
            self._has_names = True


def _try_out(function: LossFunction, names: tuple[str, ...]) -> None:
    """A loss that mixed targets would give results that depend on the packing, and nothing else would show it."""
    random = np.random.default_rng(0)
    logprob = -random.uniform(0.1, 1, TRIAL_TARGETS).astype(np.float32)
    extras = {name: random.uniform(-1, 1, TRIAL_TARGETS).astype(np.float32) for name in (*names, LOG_Z)}

    def values_of(chosen: np.ndarray) -> np.ndarray:
        try:
            values = function(
                jnp.asarray(logprob[chosen]), {name: jnp.asarray(x[chosen]) for name, x in extras.items()}
            )
        except KeyError as error:
            raise InputError(f"loss: asks for the extra {error}, but the documents have {list(names)}") from error
        if np.shape(values) != chosen.shape:
            raise InputError(
                f"loss: should return a value for each target, but for {len(chosen)} it gave the shape "
                f"{np.shape(values)}; the step takes the mean"
            )
        return np.asarray(values, np.float32)

    together = values_of(np.arange(TRIAL_TARGETS))
    apart = [values_of(np.array([target]))[0] for target in range(TRIAL_TARGETS)]
    if not np.allclose(together, apart, rtol=1e-2, atol=1e-6, equal_nan=True):
        raise InputError(
            "loss: a target's value depends on other targets, so it would depend on how they are packed; "
            "compute sums over documents from `logprobs`, and pass them as extras"
        )
