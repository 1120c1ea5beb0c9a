"""A layer's seconds, against figures worked out by hand on GPUs for which only one thing takes time."""

import dataclasses

import numpy as np
import pytest

from hotspa_jax.costs.layers import RECIPES, LayerCosts, recipe_for
from hotspa_jax.costs.machines import Gpu, Link
from hotspa_jax.costs.network import StageGpus
from hotspa_jax.costs.shape import Shape

# A layer has 8 x (8 + 4 + 4 + 8) weights in attention and 3 x 8 x 16 in the MLP: 192 + 384.
SHAPE = Shape(layers=3, hidden=8, heads=4, kv_heads=2, head_size=2, mlp=16, mlp_inputs=2, vocab=100)
INSTANT = Gpu("instant", np.inf, np.inf, 1, np.inf, products=1, attention=1, streaming=1, launch=0)
MULTIPLIER = dataclasses.replace(INSTANT, flops=1, fp32_flops=0.25, attention=np.inf)
ATTENDER = dataclasses.replace(INSTANT, flops=1, products=np.inf)
STREAMER = dataclasses.replace(INSTANT, bandwidth=1)
WIRE = Link(1, 1000)


def seconds(gpu, shape=SHAPE, itemsize=2, pairs=0, links=(), **strategy):
    return LayerCosts(shape, itemsize, **strategy).layer(StageGpus((gpu,), **dict(links)), 10, pairs).tolist()


def test_weights_are_counted_with_copied_key_value_heads():
    assert (SHAPE.matrices(), SHAPE.matrices(2), SHAPE.matrices(4)) == (576, 288, 8 * 8 + 96)
    assert (SHAPE.weights, SHAPE._replace(tied=True).weights) == (3 * 576 + 1600, 3 * 576 + 800)


def test_a_window_hides_pairs():
    assert SHAPE.pairs(np.array([4, 10])).tolist() == [8, 50]
    assert SHAPE._replace(window=4).pairs(np.array([4, 10])).tolist() == [8, 32]


@pytest.mark.parametrize(("remat", "redone"), [("none", 0), ("selective", 256), ("full", 192 + 256)])
def test_the_backward_pass_has_twice_the_products_and_those_that_it_redoes(remat, redone):
    assert seconds(MULTIPLIER, recipe=RECIPES[remat]) == pytest.approx([20 * 576, 20 * (2 * 576 + redone)])


def test_products_follow_the_shards_the_precision_and_what_is_trained():
    assert seconds(MULTIPLIER, tp=2, cp=2) == [5 * 576, 10 * 576]
    assert seconds(MULTIPLIER, itemsize=4) == [80 * 576, 160 * 576]
    assert seconds(MULTIPLIER, SHAPE._replace(adapters=24, frozen=1)) == [20 * 600, 20 * 624]


def test_attention_pays_for_whole_blocks_and_for_padded_heads():
    product = 2 * (50 + 10 * 128) * 4  # for each unit of the head size
    assert seconds(ATTENDER, pairs=50) == [2 * 2 * product, 5 * 2 * product]
    odd = SHAPE._replace(head_size=5)
    assert seconds(ATTENDER, odd, pairs=50)[0] == 2 * 8 * product
    assert seconds(ATTENDER, odd, pairs=50, recipe=RECIPES["none"]._replace(pads_heads=False))[0] == 2 * 5 * product


def test_memory_traffic_follows_the_recipe():
    moved, weights = 2 * 10 * (3 * 36 + 8 * (4 + 5)), 2 * 288
    assert seconds(STREAMER, tp=2) == [moved + weights, 2.5 * moved + weights + 12 * 288]
    moved += 2 * 10 * 8 * 5
    other = RECIPES["none"]._replace(splits_tokens=False, sums_apart=False)
    assert seconds(STREAMER, tp=2, recipe=other) == [moved + weights, 2.5 * moved + weights]


def test_collectives():
    gather = 1000 + 10 * 8 * 2
    assert seconds(INSTANT, links={"tp": WIRE}, tp=2) == [4 * gather, 6 * gather]
    assert seconds(INSTANT, SHAPE._replace(norm_inputs=1), links={"tp": WIRE}, tp=2) == [4 * gather, 6 * gather]
    assert seconds(INSTANT, links={"fsdp": WIRE}) == pytest.approx([7000 + 2 * 576, 14000 + 6 * 576])  # 7 matrices


def test_only_gpus_hide_collectives_and_only_as_far_as_their_products_last():
    def waits(gpu, bandwidth):
        strategy = {"tp": 2, "recipe": recipe_for("none", [gpu])}
        return np.subtract(seconds(gpu, links={"tp": Link(bandwidth, 0)}, **strategy), seconds(gpu, **strategy))

    busy, products = np.array([4, 6]) * 160, np.array(seconds(MULTIPLIER, tp=2))
    assert waits(dataclasses.replace(MULTIPLIER, name="CPU"), 1) == pytest.approx(busy)
    assert (waits(MULTIPLIER, 1) > 0).all() and (waits(MULTIPLIER, 1) < 0.31 * busy).all()
    assert (waits(MULTIPLIER, 0.01) > 100 * busy - products).all()


def test_a_small_layer_waits_for_its_launch_and_a_cell_for_its_slowest_gpu():
    assert seconds(dataclasses.replace(INSTANT, launch=3)) == [3, 6]
    assert LayerCosts(SHAPE, 2).layer(StageGpus((INSTANT, MULTIPLIER)), 10, 0).tolist() == seconds(MULTIPLIER)


def test_the_head_has_no_gradient_of_its_own_under_lora():
    cell = StageGpus((MULTIPLIER,))
    assert LayerCosts(SHAPE, 2, tp=2).head(cell, 10).tolist() == [8000, 16000]
    assert LayerCosts(SHAPE._replace(trains_head=False), 2, tp=2).head(cell, 10).tolist() == [8000, 8000]
