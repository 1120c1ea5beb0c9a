"""Takes tokens to their experts, which may lie on other devices, and brings the results back. No token is dropped.

A *choice* is one token for one expert. An all-to-all has the same room for each device of the `ep` group, so choices
travel in rounds. The first has room for somewhat more than an even share. What is left for any device follows in small
rounds, as many as the routing needs. Those keep nothing, and run again in the backward pass. So memory is the same
under any routing, even where all tokens choose one expert.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from hotspa_jax.model.parallel import Parallel

FIRST_ROUND = 1.25  # the room for each device, in even shares of a row's choices
LATER_ROUNDS = 0.5


class Routing(NamedTuple):
    """A row's choices, in the order of their experts. They are numbered token by token."""

    experts: Array  # [tokens, per_token]: each choice's expert, or one past the last for none
    order: Array  # [choices]: their numbers, sorted by expert
    places: Array  # [tokens, per_token]: each one's place in that order
    bounds: Array  # [ep + 1]: where those for each device start


def rooms(choices: int, ep: int) -> tuple[int, int]:
    """How many of a device's choices can go to each device, in the first round and in each later one."""
    return min(math.ceil(FIRST_ROUND * choices / ep), choices), math.ceil(LATER_ROUNDS * choices / ep)


def through_experts(experts: Any, x: Array, chosen: Array, gates: Array, parallel: Parallel) -> Array:
    """x: [tokens/tp, hidden]; chosen, gates: [tokens/tp, per_token] -> the weighed sum of each token's experts

    `experts` is a module with `own` of them, which is called on rows that are sorted by expert. Later rounds give its
    weights a gradient only through their `main_grad`, so each weight that is trained must have one.
    """
    x, chosen, gates = map(parallel.tp.all_gather, (x, chosen, gates))
    order = jnp.argsort(chosen.ravel())
    bounds = _sizes(chosen.ravel() // experts.own, parallel.ep.size + 1).cumsum()
    routing = Routing(chosen, order, _inverse(order).reshape(chosen.shape), jnp.append(0, bounds[:-1]))
    first, later = rooms(chosen.size, parallel.ep.size)
    if first == chosen.size:
        return parallel.tp.reduce_scatter(_round(experts, x, gates, routing, 0, first, parallel))

    graph, state = nnx.split(experts)
    weights, main_grads = nnx.split_state(state, nnx.Param, ...)
    rest = _LaterRounds(graph, first, later, parallel)
    y, main_grads = _later_rounds(rest, lax.stop_gradient(weights), main_grads, x, gates, routing)
    y += _round(nnx.merge(graph, weights, main_grads), x, gates, routing, 0, first, parallel)
    return parallel.tp.reduce_scatter(y)


def _round(
    experts: Any, x: Array, gates: Array, routing: Routing, start: Array | int, room: int, parallel: Parallel
) -> Array:
    """[tokens, hidden]: what comes of each device's choices from its `start`th on, as far as there is room."""
    ep = parallel.ep
    choices = routing.experts.size
    per_token = routing.experts.shape[1]

    # A slot is a place in the all-to-all. An index past the end stands for nothing.
    places = routing.bounds[:-1, None] + start + jnp.arange(room)
    in_slots = jnp.where(places < routing.bounds[1:, None], routing.order[places], choices).ravel()
    devices = routing.experts // experts.own
    turns = routing.places - routing.bounds[devices] - start
    slots = jnp.where((devices < ep.size) & (turns >= 0) & (turns < room), devices * room + turns, len(in_slots))

    rows = _take(x, (in_slots // per_token)[:, None], slots)
    weights = _take(gates.ravel(), in_slots[:, None], slots.reshape(-1, 1))
    wanted = (routing.experts.ravel() % experts.own).at[in_slots].get(mode="fill", fill_value=experts.own)
    if ep.size == 1:  # they are sorted already
        results = experts(rows, weights, _sizes(wanted, experts.own), parallel)
    else:
        rows, weights, wanted = (ep.all_to_all(sent, split=0, join=0) for sent in (rows, weights, wanted))
        order = jnp.argsort(wanted)[:, None]
        back = _inverse(order[:, 0])[:, None]
        results = experts(_take(rows, order, back), _take(weights, order, back), _sizes(wanted, experts.own), parallel)
        results = ep.all_to_all(_take(results, back, order), split=0, join=0)
    return _take(results, slots, (in_slots // per_token)[:, None])


def _sizes(groups: Array, count: int) -> Array:
    return (groups[:, None] == jnp.arange(count)).sum(axis=0, dtype=jnp.int32)


def _inverse(order: Array) -> Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)


@jax.custom_vjp
def _take(x: Array, index: Array, reverse: Array) -> Array:
    """Row n of the result is the sum of the rows `index[n]` of x. `reverse` lists where each row of x goes.

    So the gradient is a gather too, where a scatter would add up in no fixed order on a GPU.
    """
    rows = x.at[index].get(mode="fill", fill_value=0)
    return rows[:, 0] if index.shape[1] == 1 else rows.sum(axis=1, dtype=jnp.float32).astype(x.dtype)


def _take_forward(x: Array, index: Array, reverse: Array) -> tuple[Array, tuple[Array, Array]]:
    return _take(x, index, reverse), (index, reverse)


def _take_backward(indices: tuple[Array, Array], dy: Array) -> tuple[Array, None, None]:
    index, reverse = indices
    return _take(dy, reverse, index), None, None


_take.defvjp(_take_forward, _take_backward)


class _LaterRounds(NamedTuple):
    graph: Any  # of the experts' module
    first: int  # the room that the first round had
    room: int
    parallel: Parallel

    def needed(self, routing: Routing) -> Array:
        """The same on all of the group's devices."""
        most = self.parallel.ep.all_gather(jnp.diff(routing.bounds)).max()
        return -(-jnp.maximum(most - self.first, 0) // self.room)

    def run(self, number: Array, weights: Any, routing: Routing, main_grads: Any, x: Array, gates: Array) -> Array:
        experts = nnx.merge(self.graph, weights, main_grads)
        return _round(experts, x, gates, routing, self.first + number * self.room, self.room, self.parallel)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _later_rounds(
    rounds: _LaterRounds, weights: Any, main_grads: Any, x: Array, gates: Array, routing: Routing
) -> tuple[Array, Any]:
    """`main_grads` pass through to the first round, so that these rounds add to its gradient and not to zeros."""

    def one(number: Array, y: Array) -> Array:
        return y + rounds.run(number, weights, routing, main_grads, x, gates)

    return lax.fori_loop(0, rounds.needed(routing), one, jnp.zeros_like(x)), main_grads


def _later_rounds_forward(
    rounds: _LaterRounds, weights: Any, main_grads: Any, x: Array, gates: Array, routing: Routing
) -> tuple[Any, Any]:
    return _later_rounds(rounds, weights, main_grads, x, gates, routing), (weights, x, gates, routing)


def _later_rounds_backward(rounds: _LaterRounds, residuals: Any, cotangents: Any) -> tuple[Any, ...]:
    weights, x, gates, routing = residuals
    dy, of_first_round = cotangents

    def one(number: Array, sums: Any) -> Any:
        stand_ins = jax.tree.map(jnp.zeros_like, of_first_round)
        _, pullback = jax.vjp(functools.partial(rounds.run, number, weights, routing), stand_ins, x, gates)
        return jax.tree.map(jnp.add, sums, pullback(dy))

    sums = of_first_round, jnp.zeros_like(x), jnp.zeros_like(gates)
    return None, *lax.fori_loop(0, rounds.needed(routing), one, sums), None


_later_rounds.defvjp(_later_rounds_forward, _later_rounds_backward)
