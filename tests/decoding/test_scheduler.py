"""The scheduler against a cache of labels: whatever a sample would read must be what it or its prompt has written."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hotspa_jax.decoding.scheduler import Sample, Scheduler, grouped, places_needed


def run(samples, replicas, batch, places, stops):
    """Return the count of steps, and the prompts that were prefilled. `stops` has each sample's true length."""
    scheduler = Scheduler(grouped(samples, replicas), replicas, batch, places)
    caches = [[None] * places for _ in range(replicas)]
    prefilled = []
    for steps in range(sum(stops.values()) + 1):
        for cache, new in zip(caches, scheduler.admit(), strict=True):
            for sample in new:
                prefilled.append(sample.prompt[0])
                for n in range(sample.shared):
                    cache[sample.prompt_place + n] = sample.prompt[0], n
        if not any(scheduler.running):
            return steps, prefilled
        for cache, running in zip(caches, scheduler.running, strict=True):
            assert len(running) <= batch
            for sample in running:
                cache[sample.own_place + len(sample.tokens)] = sample, len(sample.tokens)
                sample.tokens.append(int(len(sample.tokens) + 1 == stops[sample]))
            for sample in running:
                assert cache[sample.prompt_place :][: sample.shared] == [
                    (sample.prompt[0], n) for n in range(sample.shared)
                ]
                assert cache[sample.own_place :][: len(sample.tokens)] == [
                    (sample, n) for n in range(len(sample.tokens))
                ]
        scheduler.retire({1})
    raise AssertionError("it does not end")


LIMITS_AND_STOPS = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 12)), min_size=1, max_size=5)


@given(
    st.lists(st.tuples(st.integers(1, 12), LIMITS_AND_STOPS), min_size=1, max_size=8),
    st.integers(1, 3),
    st.integers(1, 5),
    st.integers(0, 30),
)
def test_every_sample_ends_and_none_overwrites_another(prompts, replicas, batch, spare):
    stops = {
        Sample(np.full(length, n), limit, b""): stop
        for n, (length, group) in enumerate(prompts)
        for limit, stop in group
    }
    run(list(stops), replicas, batch, max(sample.shared + sample.limit for sample in stops) + spare, stops)
    assert all(len(sample.tokens) == min(sample.limit, stop) for sample, stop in stops.items())


def test_a_prompt_is_stored_once_and_a_finished_sample_frees_its_place():
    stops = {Sample(np.full(101, n // 4), 20, b""): 20 if n == 0 else 2 for n in range(8)}
    # One place runs the long sample, and the other the seven short ones, one after another.
    assert run(list(stops), 1, 2, 2 * 100 + 2 * 20, stops) == (20, [0, 1])
    assert places_needed(grouped(list(stops), 1), 8) == 2 * 100 + 8 * 20


def test_one_large_group_keeps_all_replicas_busy():
    stops = {Sample(np.full(3, 7), 5, b""): 5 for _ in range(8)}
    assert run(list(stops), 4, 2, 12, stops) == (5, [7] * 4)
