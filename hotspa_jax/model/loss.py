"""What a step minimises: the mean, over the batch's targets, of a function of each one's log-probability."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

LOG_Z = "log_z"  # an extra that the step supplies: the logarithm of the softmax's denominator

LossFunction = Callable[[Array, Mapping[str, Array]], Array]  # (logprob, extras) -> a value for each target


@dataclasses.dataclass(frozen=True)
class TokenLoss:
    """`function` sees any chunk of any row's tokens, so a target's value must depend on that target alone."""

    function: LossFunction
    extras: tuple[str, ...] = ()  # the names of the fp32 numbers that a row holds for each of its targets
    temperature: float = 1.0  # divides the logits

    def sum_and_slopes(
        self, logprob: Array, log_z: Array, extras: Mapping[str, Array], is_target: Array
    ) -> tuple[Array, Array, Array]:
        """Each [chunk] -> the targets' summed loss, and its derivatives by `logprob` and by `log_z`."""

        def values_of(logprob: Array, log_z: Array) -> Array:
            return self.function(logprob, {**extras, LOG_Z: log_z}).astype(jnp.float32)

        values, pullback = jax.vjp(values_of, logprob, log_z)
        by_logprob, by_log_z = pullback(jnp.ones_like(values))
        # Other slots have zeros for extras, of which the function may have made a NaN.
        values, by_logprob, by_log_z = (jnp.where(is_target, x, 0) for x in (values, by_logprob, by_log_z))
        return values.sum(), by_logprob, by_log_z


def cross_entropy(logprob: Array, extras: Mapping[str, Array]) -> Array:
    return -logprob


CROSS_ENTROPY = TokenLoss(cross_entropy)
