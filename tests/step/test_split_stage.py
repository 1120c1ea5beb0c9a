"""The two parts of a backward pass, B and W, against the whole pass."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from hotspa_jax.meshes.groups import Group
from hotspa_jax.meshes.lanes import RowShape
from hotspa_jax.meshes.layouts import working_layout
from hotspa_jax.meshes.placement import factor_mesh
from hotspa_jax.meshes.stages import stage_placement
from hotspa_jax.meshes.strategy import in_device_order, stage_strategy
from hotspa_jax.model import llama
from hotspa_jax.model.context import ContextParallel, split_context
from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.model.neox import NeoX
from hotspa_jax.model.packed import PackedRow
from hotspa_jax.model.parallel import Parallel
from hotspa_jax.step import phases
from hotspa_jax.step.fsdp import FullySharded
from hotspa_jax.step.kept import ResidualStacks
from hotspa_jax.step.min_cut import sink_side
from hotspa_jax.step.split_stage import SplitStage
from hotspa_jax.step.stage import Pass
from hotspa_jax.step.tallies import Scales

SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


class OddLayer(llama.Layer):
    """It runs its MLP twice, and multiplies by a matrix in a way of its own."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.mix = nnx.Param(jnp.eye(config.hidden_size), axes=("embed", "embed"))

    def __call__(self, x, row):
        x = super().__call__(x, row) @ self.mix[...]
        return x + self.mlp(x, row)


class Odd(llama.Llama):
    def layer(self, rngs):
        return OddLayer(self, rngs)


class OneStage:
    """A whole model as one stage. Each device has random weights of its own, which neither pass can tell."""

    def __init__(self, model, tokens=16, overlap=False, dtype=np.float32, **degrees):
        self.model = model
        self.tokens = tokens
        self.overlap = overlap
        self.dtype = np.dtype(dtype)
        self.strategy = stage_strategy(model.num_hidden_layers, **degrees)
        self.placement = stage_placement(in_device_order([self.strategy])[0])
        self.mesh = factor_mesh(jax.devices()[: self.strategy.devices], self.placement.factors)
        random = np.random.default_rng(0)
        self.weights = {}
        for name, spec in weight_specs(model).items():
            first, *rest = working_layout(spec, self.placement).buffer_shape
            self.weights[name] = random.normal(0, 0.3, (self.strategy.devices * first, *rest)).astype(dtype)

    def jit(self, function):
        """`function(stage, state, stash)`, as a function of the weights."""
        per_device = P(self.mesh.axis_names)
        run = jax.shard_map(
            lambda weights: function(*self._start(weights)),
            mesh=self.mesh,
            in_specs=per_device,
            out_specs=per_device,
            check_vma=False,
        )
        return jax.jit(run)

    def _start(self, weights):
        placement = self.placement
        split = split_context(self.model, placement)
        cp = ContextParallel(Group.of(split.ulysses, placement), Group.of(split.kv_gather, placement))
        ids = jnp.arange(self.tokens, dtype=jnp.int32)
        stacks = ResidualStacks(flat=False)
        stash = ResidualStacks(flat=False)
        stage = SplitStage(
            scales=Scales.of(self.model),
            stacks=stacks,
            stash=stash,
            model=self.model,
            strategy=self.strategy,
            parallel=Parallel("portable", Group.of(placement.tp, placement), cp),
            fsdp=FullySharded(lambda axes: Group.of(axes, placement), weight_specs(self.model), placement),
            overlap=self.overlap,
            index=0,
            weights=weights,
            dtype=self.dtype,
            shape=RowShape(self.strategy.cp, self.tokens, 1),
            row_of=lambda n: PackedRow((ids + n) % 16, 3 * ids % 16, ids % 11),
        )
        layers = self.model.num_hidden_layers
        gradient = {name: jnp.full(weights[name].shape, 0.5, jnp.float32) for name in stage.trained}
        return stage, stage.start(gradient, stacks.zeros(1, layers), jnp.zeros(1)), stash.zeros(2, layers)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (Odd(**SIZES, mlp_bias=True), {"tp": 2, "fsdp": 2, "overlap": True}),
        pytest.param(NeoX(**SIZES), {"tp": 2, "cp": 4, "remat": "selective"}, marks=pytest.mark.slow),
        pytest.param(llama.Llama(**SIZES, lora={"rank": 2}), {"fsdp": 2, "remat": "full"}, marks=pytest.mark.slow),
    ],
)
def test_b_and_then_w_equal_the_backward_pass(model, settings, monkeypatch):
    monkeypatch.setattr(phases, "CHANGES", 10)

    def both_ways(stage, state, stash):
        state = stage.forward(Pass(1), state)
        whole = stage.backward(Pass(1), state)
        after_b, stash = stage.backward_inputs(Pass(1), state, stash, 1)
        gradient = stage.backward_weights(Pass(1), after_b.gradient, stash, 1)
        return (whole.x, whole.gradient), (after_b.x, gradient), after_b.gradient

    one = OneStage(model, **settings)
    whole, split, after_b = one.jit(both_ways)(one.weights)
    for expected, found in zip(jax.tree.leaves(whole), jax.tree.leaves(split), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())
    for name, gradient in after_b.items():
        assert (np.asarray(gradient) == 0.5).all() == (gradient.ndim == 3), name


@pytest.mark.parametrize("remat", ["none", pytest.param("full", marks=pytest.mark.slow)])
def test_w_has_the_weights_products_and_none_is_done_twice(remat):
    model = llama.Llama(**SIZES | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1})
    one = OneStage(model, remat=remat)

    def flops(function):
        def on_unknown_values(stage, state, stash):
            return function(stage, *jax.lax.optimization_barrier((state, stash)))

        return one.jit(on_unknown_values).lower(one.weights).compile().cost_analysis()["flops"]

    whole = flops(lambda stage, state, stash: stage.backward(Pass(0), state))
    b = flops(lambda stage, state, stash: stage.backward_inputs(Pass(0), state, stash, 0))
    w = flops(lambda stage, state, stash: stage.backward_weights(Pass(0), state.gradient, stash, 0))
    matrices = 4 * 256 * 256 + 3 * 256 * 512
    assert 2 * one.tokens * matrices <= w < 1.1 * 2 * one.tokens * matrices
    assert b + w == pytest.approx(whole, rel=0.01)  # the smallest product is 3%


@pytest.mark.parametrize("settings", [{}, {"tp": 2, "cp": 2, "overlap": True, "remat": "full"}])
def test_the_stash_has_each_product_s_two_factors_once_and_no_gathered_copy(settings):
    model = llama.Llama(**SIZES, num_key_value_heads=2)
    one = OneStage(model, dtype=jnp.bfloat16, **settings)
    stash = one.jit(lambda stage, state, stash: stash).eval_shape(one.weights)
    inputs = 3 * 16 + 24  # of q, k and v together, of o, of gate and up together, and of down
    cotangents = (16 + 8 + 8) + 16 + 2 * 24 + 16
    assert sum(x.size * x.dtype.itemsize for x in stash) == 2 * 2 * one.tokens * 2 * (inputs + cotangents)


@given(st.dictionaries(st.tuples(st.integers(0, 5), st.integers(0, 5)), st.integers(1, 4)))
def test_the_cut_is_the_least_and_the_nearest_to_the_sink(capacities):
    def cost(side):
        return sum(size for (start, end), size in capacities.items() if end in side and start not in side), len(side)

    sides = [{5, *others} for count in range(5) for others in itertools.combinations(range(1, 5), count)]
    assert sink_side(capacities, 0, 5) == min(sides, key=cost)
