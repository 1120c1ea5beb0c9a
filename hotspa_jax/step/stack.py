"""A device's stack of layers: the loop over them, which fetches each one's weights, and the sum of their gradients."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from hotspa_jax.model.decoder import Weights
from hotspa_jax.model.quantized import CODES
from hotspa_jax.step.overlap import order_of_use, overlapped

Index = Array | int
Carry = TypeVar("Carry")

# The loops' names, in a profile and to the audit.
FORWARD_LOOP = "layers_forward"
BACKWARD_LOOP = "layers_backward"


class Span(NamedTuple):
    """A virtual stage's layers, among this device's."""

    start: Index
    layers: Index


class Shards(Protocol):
    """The collectives on a layer's part of a sharded weight. They leave any other weight as it is."""

    def __contains__(self, name: str) -> bool: ...
    def all_gather(self, name: str, shard: Array) -> Array: ...
    def reduce_scatter(self, name: str, gradient: Array) -> Array: ...


class LayerStack:
    """A device's layers, stacked. Its loops call `layer(n, weights, carry) -> carry` for layer n of a span."""

    def __init__(self, weights: Weights, fsdp: Shards, overlap: bool) -> None:
        self._stacks = {name: stack for name, stack in weights.items() if name.startswith("layers.")}
        self._fsdp = fsdp
        self._overlap = overlap

    def weights(self, index: Index, names: Iterable[str] | None = None) -> Weights:
        """Take one layer's weights, and gather them over the `fsdp` group."""
        names = self._stacks if names is None else names
        return {name: self._fsdp.all_gather(name, take(self._stacks[name], index)) for name in names}

    def forward(self, span: Span, layer: Callable[[Index, Weights, Carry], Carry], carry: Carry) -> Carry:
        with jax.named_scope(FORWARD_LOOP):
            return self._loop(span, lambda turn: turn, layer, carry)

    def backward(self, span: Span, layer: Callable[[Index, Weights, Carry], Carry], carry: Carry) -> Carry:
        with jax.named_scope(BACKWARD_LOOP):
            return self._loop(span, lambda turn: span.layers - 1 - turn, layer, carry)

    def accumulate(self, name: str, stack: Array, index: Index, terms: list[Array]) -> Array:
        """Add the terms of a layer's gradient to its place in the stack, in the forms that XLA does in place."""
        if stack.ndim == 3 and name not in self._fsdp:
            return put(stack, add_terms(take(stack, index), terms), index)
        reduced = self._fsdp.reduce_scatter(name, add_terms(terms[0], terms[1:]))
        old = lax.dynamic_slice_in_dim(stack, index, 1, allow_negative_indices=False)
        return lax.dynamic_update_slice_in_dim(stack, old + reduced, index, 0, allow_negative_indices=False)

    def _loop(
        self, span: Span, order: Callable[[Index], Index], layer: Callable[[Index, Weights, Carry], Carry], carry: Carry
    ) -> Carry:
        early = self._first_needed(lambda weights: layer(0, weights, carry))
        rest = [name for name in self._stacks if name not in early]

        def turn(done: Array, carried: tuple[Carry, Weights]) -> tuple[Carry, Weights]:
            carry, prefetched = carried
            n = order(done)
            carry = layer(n, prefetched | self.weights(span.start + n, rest), carry)
            return carry, self.weights(span.start + order(jnp.minimum(done + 1, span.layers - 1)), early)

        body = functools.partial(overlapped, turn) if self._overlap else turn
        prefetched = self.weights(span.start + order(0), early)
        carry, _ = lax.fori_loop(0, span.layers, body, (carry, prefetched))
        return carry

    def _first_needed(self, layer: Callable[[Weights], object]) -> list[str]:
        """The matrix to gather during the layer before, if any. A layer's own products hide the gathers of the rest."""
        sharded = [name for name in self._stacks if name in self._fsdp and name.endswith((".weight", CODES))]
        if not (self._overlap and sharded):
            return []
        used = order_of_use(layer, jax.eval_shape(self.weights, 0))
        return [name for name in used if name in sharded][:1]


def take(stack: Array, *index: Index) -> Array:
    """Return `stack[*index]`, as a dynamic slice with no handling of negative indices."""
    shape = stack.shape[len(index) :]
    corner = (*index, *[0] * len(shape))
    return lax.dynamic_slice(stack, corner, (1,) * len(index) + shape, allow_negative_indices=False).reshape(shape)


def put(stack: Array, value: Array, *index: Index) -> Array:
    """Return `stack` with `value` at `index`, in the form that XLA writes in place."""
    corner = (*index, *[0] * value.ndim)
    return lax.dynamic_update_slice(stack, value[(None,) * len(index)], corner, allow_negative_indices=False)


def add_terms(total: Array, terms: list[Array]) -> Array:
    for term in terms:
        total = term + total  # only with the term on the left does XLA let its matrix product do the adding
    return total
