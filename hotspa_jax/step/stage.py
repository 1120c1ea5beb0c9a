"""One device's work on one row: a virtual stage's layers, and the embedding or the loss at a pipeline's ends."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hotspa_jax.meshes.lanes import RowShape
from hotspa_jax.meshes.strategy import Strategy
from hotspa_jax.model.decoder import EMBEDDING, Architecture, Weights, assemble, by_layer, weight_specs
from hotspa_jax.model.loss import CROSS_ENTROPY, TokenLoss
from hotspa_jax.model.packed import PLACE, PackedRow
from hotspa_jax.model.parallel import Parallel, Row
from hotspa_jax.model.vocabulary import VocabParallel
from hotspa_jax.step.halves import Halves, run_halves, runs_in_halves
from hotspa_jax.step.kept import Place, ResidualStacks
from hotspa_jax.step.residuals import Forward, SplitLayer, Terms
from hotspa_jax.step.stack import Carry, Index, LayerStack, Shards, Span
from hotspa_jax.step.tallies import Scales, add_auxiliary, add_loss

# A GPU's matrix products read a layer's weights and add to its gradient where they lie in their stacks, but only in a
# loop whose bounds are constants. So each distinct range of layers has a loop of its own, up to this many.
MOST_LOOPS = 4
ENDS = ("first", "last")


class State(NamedTuple):
    x: Array  # [tokens/cp/tp, hidden]: the activation; from the loss on, its gradient
    residuals: list[Array]  # each [slots, layers of a virtual stage, ...]; with no backward pass, the scores
    gradient: Weights  # of the trained weights: fp32, unreduced
    loss: Array  # the sums of `step/tallies.py`; all devices' add up to the totals


class Pass(NamedTuple):
    micro_batch: Index
    virtual_stage: Index = 0  # among this stage's
    slot: Index = 0  # where its residuals wait for the backward pass


def when(condition: Array | bool, change: Callable[[Carry], Carry], state: Carry) -> Carry:
    """Return `change(state)` where the condition holds, and otherwise `state`.

    A loop of one turn or none updates the accumulators in place, where `lax.cond` would copy them.
    """
    if isinstance(condition, bool):
        return change(state) if condition else state

    def once(carry: tuple[Array, Carry]) -> tuple[Array, Carry]:
        _, state = carry
        return jnp.bool(False), change(state)

    _, state = lax.while_loop(lambda carry: carry[0], once, (condition, state))
    return state


class Stage:
    """One device's pipeline stage. It has only the forward pass, which is all that scoring needs.

    Traced inside a `shard_map`. It runs rows of one shape, which `row_of` gives by their micro-batch's number.
    """

    def __init__(
        self,
        model: Architecture,
        dtype: np.dtype,
        strategy: Strategy,
        parallel: Parallel,
        fsdp: Shards,
        overlap: bool,
        index: Index,
        weights: Weights,
        shape: RowShape,
        row_of: Callable[[Index], PackedRow],
        scales: Scales,
        ends: Collection[str] = ENDS,
        first_layer: int = 0,
        loss: TokenLoss = CROSS_ENTROPY,
    ) -> None:
        """A program that is one stage's alone has only that stage's `ends` of the model, from its `first_layer` on."""
        self.scales = scales
        self.first_layer = first_layer
        self.ends = ends
        self.model = model
        self.strategy = strategy
        self.parallel = parallel
        self.layers = LayerStack(weights, fsdp, overlap)
        self._shards = fsdp
        self.overlap = overlap
        self.index = index  # in the pipeline
        self.weights = weights
        self.row_of = row_of
        self.own_tokens = shape.tokens // shape.degree // strategy.tp
        self.vocabulary = VocabParallel(model.vocab_size, parallel.tp, model.to_logits, loss)
        self.halves = Halves.of(shape.tokens, strategy.tp, shape.degree, overlap and runs_in_halves(model))
        self._x = jnp.zeros((self.own_tokens, model.hidden_size), dtype)
        self._places: list[Place] = []  # of a layer's residuals

    def start(self, gradient: Weights, residuals: list[Array], loss: Array) -> State:
        return State(self._x, residuals, gradient, loss)

    def is_first(self, work: Pass) -> Array | bool:
        return "first" in self.ends and (self.index == 0) & (work.virtual_stage == 0)

    def is_last(self, work: Pass) -> Array | bool:
        is_last_stage = self.index == self.strategy.pp - 1
        return "last" in self.ends and is_last_stage & (work.virtual_stage == self.strategy.interleave - 1)

    def forward(self, work: Pass, state: State) -> State:
        """Run one virtual stage forward. The model's first starts with the embedding, and its last ends in the loss."""

        def embed(state: State) -> State:
            return state._replace(x=self._embedded(work, self._part_weights("embedded"), self._look_up(work)))

        state = when(self.is_first(work), embed, state)
        state = self._in_span(work, functools.partial(self._layers_forward, work), state)
        return when(self.is_last(work), functools.partial(self._finish_forward, work), state)

    def _layers_forward(self, work: Pass, span: Span, state: State) -> State:
        rows = self._half_rows(work)

        def layer(n: Index, weights: Weights, carry: tuple[list[Array], list[Array], Array]) -> Any:
            x, stacks, tallies = carry
            own = rows(n)
            x, saved, auxiliary = self._layer_forward(weights, x, own)
            stacks = list(stacks)
            for place, value in zip(self._places, saved, strict=True):
                place.write(stacks, value, work.slot, n)
            return x, stacks, tallies if auxiliary is None else add_auxiliary(tallies, own[0].layer, auxiliary)

        x, stacks, tallies = self.layers.forward(span, layer, (self.halves.split(state.x), state.residuals, state.loss))
        return state._replace(x=jnp.concatenate(x), residuals=stacks, loss=tallies)

    def _layer_forward(self, weights: Weights, x: list[Array], rows: list[Row]) -> Forward:
        y, auxiliary = run_halves([assemble(self.model, weights, "layers")] * len(x), x, rows)
        return y, [], auxiliary

    def _at_end(self, name: str) -> Array:
        """A weight outside the layers, as this device computes with it."""
        return self._shards.all_gather(name, self.weights[name])

    def _part_weights(self, part: str) -> Weights:
        return {name: self._at_end(name) for name in self.weights if name.startswith(f"{part}.")}

    def _look_up(self, work: Pass) -> Array:
        return self.vocabulary.embed(self._at_end(EMBEDDING), self._shard(work).tokens)

    def _embedded(self, work: Pass, weights: Weights, x: Array) -> Array:
        """What the model does after the look-up, if anything."""
        module = assemble(self.model, weights, "embedded")
        return x if module is None else module(x, self._own(self.row_of(work.micro_batch).positions))

    def _norm(self, weights: Weights, x: Array) -> Array:
        return assemble(self.model, weights, "norm")(x)

    def _finish_forward(self, work: Pass, state: State) -> State:
        """Add the cross-entropy, and keep the scores: each target's place in the batch and its log-probability."""
        row = self._shard(work)
        x = self._norm(self._part_weights("norm"), state.x)
        logprobs = self.vocabulary.logprobs(self._at_end(self.model.head), x, row)
        places = jnp.where(self.parallel.tp.rank == 0, row.extras[PLACE], 0)  # every tensor shard has the same
        scores = [
            lax.dynamic_update_slice(kept, own[None], (work.micro_batch, 0))
            for kept, own in zip(state.residuals, (places, logprobs), strict=True)
        ]
        return self._add_loss(state._replace(residuals=scores), -logprobs.sum())

    def _add_loss(self, state: State, loss: Array) -> State:
        """Every tensor shard has the same loss, so only the first counts it."""
        return state._replace(loss=add_loss(state.loss, jnp.where(self.parallel.tp.rank == 0, loss, 0)))

    def _in_span(self, work: Pass, run: Callable[[Span, Carry], Carry], state: Carry) -> Carry:
        """Call `run(span, state)` with the span of layers of this pass's virtual stage."""
        layers = np.array(self.strategy.virtual_stages)
        starts = layers.cumsum(axis=0) - layers
        spans = sorted(set(map(Span, starts.ravel().tolist(), layers.ravel().tolist())))
        if len(spans) == 1:  # all stages have the same constant bounds
            return run(spans[0], state)
        own = Span(*(jnp.asarray(table, jnp.int32)[work.virtual_stage, self.index] for table in (starts, layers)))
        needs_constant_bounds = self.overlap  # on GPUs; see MOST_LOOPS
        if len(spans) > MOST_LOOPS or not needs_constant_bounds:  # one loop, whose bounds are run-time values
            return run(own, state)
        for span in spans:  # a loop for each span, of which this stage's runs
            state = when((own.start == span.start) & (own.layers == span.layers), functools.partial(run, span), state)
        return state

    def _half_rows(self, work: Pass) -> Callable[[Index], list[Row]]:
        """What layer n of a pass needs to know of each half of the micro-batch, or of all where it runs whole."""
        positions = self.row_of(work.micro_batch).positions
        rows_of = by_layer(self.model, lambda own: self.halves.rows(own, positions, self.parallel))
        layers = np.array(self.strategy.virtual_stages)
        firsts = self.first_layer + layers.cumsum().reshape(layers.shape) - layers
        first = jnp.asarray(firsts, jnp.int32)[work.virtual_stage, self.index]
        counted = self.halves.split(self._own(jnp.append(positions[1:] > 0, False)))

        def rows(n: Index) -> list[Row]:
            layer = first + n
            return [
                dataclasses.replace(row, layer=layer, counting=self.scales.counting(layer, own))
                for row, own in zip(rows_of(layer), counted, strict=True)
            ]

        return rows

    def _own(self, field: Array) -> Array:
        """[tokens] -> [tokens/cp/tp]: for the tokens that this device has between layers."""
        shards = self.halves.shard(field, self.parallel).reshape(self.strategy.tp, -1)
        return lax.dynamic_index_in_dim(shards, self.parallel.tp.rank, keepdims=False)

    def _shard(self, work: Pass) -> PackedRow:
        """This context shard's part of the micro-batch."""
        row = self.row_of(work.micro_batch)
        return jax.tree.map(lambda field: self.halves.shard(field, self.parallel), row)


class TrainingStage(Stage):
    """A stage that keeps residuals for a backward pass."""

    def __init__(self, *, stacks: ResidualStacks, **stage: Any) -> None:
        super().__init__(**stage)
        self.trained = {name for name, spec in weight_specs(self.model).items() if spec.trained}
        like = jax.eval_shape(lambda: (self.layers.weights(0), self.halves.split(self._x), self._half_rows(Pass(0))(0)))
        self._layer_like = like  # the arguments of a layer's forward pass
        self.layer = SplitLayer(self.model, self.strategy.remat, self.trained, *like)
        self._places = stacks.reserve(self.layer.saved_like)

    def backward(self, work: Pass, state: State) -> State:
        return self._embed_backward(work, self._in_span(work, functools.partial(self._layers_backward, work), state))

    def _embed_backward(self, work: Pass, state: State) -> State:
        def embed(state: State) -> State:
            # In fp32, since a table of positions adds up many tokens' gradients.
            weights = {name: x.astype(jnp.float32) for name, x in self._part_weights("embedded").items()}
            _, pullback = jax.vjp(functools.partial(self._embedded, work), weights, self._look_up(work))
            d_weights, dx = pullback(state.x)
            trained = sorted(d_weights.keys() & self.trained)
            gradient = state.gradient | {name: state.gradient[name] + d_weights[name] for name in trained}
            if EMBEDDING not in self.trained:
                return state._replace(gradient=gradient)
            tokens = self._shard(work).tokens
            if self.model.id_without_gradient is not None:
                tokens = jnp.where(tokens == self.model.id_without_gradient, -1, tokens)  # which no shard has
            table = self.vocabulary.embed_backward(self._accumulator(gradient, EMBEDDING), tokens, dx)
            return state._replace(gradient=self._with_accumulator(gradient, EMBEDDING, table))

        trains_any = any(name == EMBEDDING or name.startswith("embedded.") for name in self.trained)
        return when(trains_any and self.is_first(work), embed, state)

    def _layers_backward(self, work: Pass, span: Span, state: State) -> State:
        """Run a span backward. Each layer's gradient is added as it comes, so no second gradient ever exists."""
        rows = self._half_rows(work)

        def layer(n: Index, weights: Weights, carry: tuple[list[Array], Weights]) -> tuple[list[Array], Weights]:
            dy, gradient = carry
            saved = [place.read(state.residuals, work.slot, n) for place in self._places]
            terms, dx = self.layer.backward(weights, saved, rows(n), dy)
            return dx, self._accumulate(gradient, span.start + n, terms)

        dx, gradient = self.layers.backward(span, layer, (self.halves.split(state.x), state.gradient))
        return state._replace(x=jnp.concatenate(dx), gradient=gradient)

    def _accumulate(self, gradient: Weights, layer: Index, terms: Terms) -> Weights:
        return gradient | {name: self.layers.accumulate(name, gradient[name], layer, terms[name]) for name in terms}

    def _layer_forward(self, weights: Weights, x: list[Array], rows: list[Row]) -> Forward:
        return self.layer.forward(weights, x, rows)

    def _finish_forward(self, work: Pass, state: State) -> State:
        """Add the loss and the gradients of the head and the norm, and leave the loss's gradient in `x`."""
        head = self.model.head
        gradient = state.gradient
        norm = self._part_weights("norm")
        trained = {name: norm[name] for name in sorted(norm.keys() & self.trained)}
        normed, pullback = jax.vjp(lambda weights, x: self._norm(norm | weights, x), trained, state.x)
        accumulator = self._accumulator(gradient, head) if head in self.trained else None
        loss, d_normed, accumulator = self.vocabulary.loss_and_backward(
            self._at_end(head), accumulator, normed, self._shard(work), self.scales.loss
        )
        d_norm, dx = pullback(d_normed)
        gradient = gradient | {
            name: gradient[name] + self._shards.reduce_scatter(name, d_norm[name]) for name in d_norm
        }
        if head in self.trained:
            gradient = self._with_accumulator(gradient, head, accumulator)
        return self._add_loss(state._replace(x=dx, gradient=gradient), loss)

    def _accumulator(self, gradient: Weights, table: str) -> Array:
        """What a table's gradient is added to: the sum so far, unless that is kept in another layout."""
        return jnp.zeros_like(self._at_end(table), jnp.float32) if table in self._shards else gradient[table]

    def _with_accumulator(self, gradient: Weights, table: str, accumulator: Array) -> Weights:
        if table in self._shards:
            accumulator = gradient[table] + self._shards.reduce_scatter(table, accumulator)
        return gradient | {table: accumulator}
