import jax
import numpy as np
import pytest
from scipy import special, stats

from hotspa_jax.decoding.sampling import Sampling, draw, draw_key, sample_key
from hotspa_jax.meshes.groups import Group
from hotspa_jax.model.vocabulary import VocabParallel

# Neighbouring numbers and positions, whose keys are the likeliest to be related.
KEYS = np.array([draw_key(sample_key(0, 0, np.array([1]), number), n) for number in range(200) for n in range(200)])
LOGITS = np.random.default_rng(0).normal(size=200).astype("f4")


@jax.jit
def draws(temperature, top_k):
    logits = np.broadcast_to(LOGITS[:, None], (len(LOGITS), 1)) + 0 * jax.numpy.zeros(len(KEYS))
    return draw(logits, KEYS, Sampling(temperature, top_k), VocabParallel(len(LOGITS), Group(), lambda x: x))


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, 0), (0.5, 3), (3.0, 150), (1e30, 200)])
def test_draws_follow_the_tempered_softmax_of_the_top_k(temperature, top_k):
    counts = np.bincount(draws(temperature, top_k), minlength=len(LOGITS))
    best = np.argsort(-LOGITS)[: top_k or None]
    assert counts[best].all() and counts[best].sum() == len(KEYS)
    assert (
        stats.chisquare(counts[best], special.softmax(LOGITS[best].astype("f8") / temperature) * len(KEYS)).pvalue
        > 1e-3
    )


def test_draws_are_independent_along_a_sample_and_across_a_group():
    grid = np.reshape(draws(1e30, 10), (200, 200))
    for first, second in (grid[:, ::2], grid[:, 1::2]), (grid[::2], grid[1::2]):
        assert stats.chi2_contingency(stats.contingency.crosstab(first.ravel(), second.ravel()).count).pvalue > 1e-3
