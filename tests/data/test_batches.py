import subprocess
import sys
import threading
from contextlib import closing
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotspa_jax.config import DataConfig
from hotspa_jax.data.batches import Batches


def batches_of(lengths, *, seed=0, epochs=None, **settings):
    return Batches(np.array(lengths), DataConfig(**settings), seed=seed, epochs=epochs)


def take(batches, position=0, count=None):
    with closing(batches.stream(position, lambda batch: (batch.numbers.tolist(), batch.end))) as stream:
        return list(islice(stream, count))


def test_a_batch_straddles_epochs_and_the_last_is_short():
    batches = batches_of([9] * 5, epochs=2, batch_documents=4, shuffle=False)
    assert take(batches) == [([0, 1, 2, 3], 4), ([4, 0, 1, 2], 8), ([3, 4], 10)]
    assert batches.count() == 3
    assert take(batches, 10) == []


def test_without_epochs_the_stream_goes_on():
    assert take(batches_of([9], batch_documents=3), 3000, 2) == [([0] * 3, 3003), ([0] * 3, 3006)]


@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=30),
    budget=st.integers(1, 60),
    epochs=st.integers(1, 3),
    block=st.integers(1, 40),
)
def test_batch_tokens_takes_as_many_as_fit(lengths, budget, epochs, block):
    expected = [[]]
    for number in list(range(len(lengths))) * epochs:
        if expected[-1] and sum(lengths[n] for n in [*expected[-1], number]) > budget:
            expected.append([])
        expected[-1].append(number)
    batches = batches_of(lengths, epochs=epochs, batch_tokens=budget, shuffle=False)
    with mock.patch("hotspa_jax.data.batches._BLOCK", block):
        assert [numbers for numbers, _ in take(batches)] == expected
        assert batches.count() == len(expected)


@pytest.mark.parametrize("size", [1, 2, 3, 100, 2**16 + 1])
def test_an_epoch_holds_every_document_once(size):
    epochs = take(batches_of([2] * size, epochs=2, batch_documents=size))
    assert [sorted(numbers) for numbers, _ in epochs] == [list(range(size))] * 2


def test_every_seed_and_epoch_has_its_own_order():
    runs = [take(batches_of([2] * 50, seed=seed, epochs=2, batch_documents=50)) for seed in (0, 1)]
    assert len({tuple(numbers) for run in runs for numbers, _ in run} | {tuple(range(50))}) == 5


@pytest.mark.parametrize("size", [{"batch_documents": 7}, {"batch_tokens": 100}])
def test_a_stop_in_the_second_epoch_resumes_the_same_batches(size):
    lengths = np.random.default_rng(0).integers(1, 40, 60)
    unbroken = take(batches_of(lengths, epochs=3, **size))
    assert len(unbroken) == batches_of(lengths, epochs=3, **size).count()

    steps = next(step for step, (_, end) in enumerate(unbroken, 1) if end > 75)
    before = take(batches_of(lengths, epochs=3, **size), count=steps)
    assert before + take(batches_of(lengths, epochs=3, **size), before[-1][1]) == unbroken


def test_prepare_runs_ahead_until_the_stream_is_closed():
    threads, ahead = set(), threading.Event()

    def prepare(batch):
        threads.add(threading.current_thread())
        if batch.end == 3:
            ahead.set()

    stream = batches_of([2] * 9, batch_documents=1, shuffle=False).stream(0, prepare)
    next(stream)
    assert ahead.wait(10)
    stream.close()
    assert not any(thread.is_alive() for thread in threads)


def test_an_error_in_prepare_surfaces_at_its_batch():
    stream = batches_of([2] * 9, batch_documents=1, shuffle=False).stream(0, lambda batch: 6 // (3 - batch.end))
    assert [next(stream), next(stream)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_an_open_stream_lets_the_process_exit_quietly():
    script = """
from hotspa_jax.config import DataConfig
from hotspa_jax.data.batches import Batches
stream = Batches([2], DataConfig(batch_documents=1), seed=0, epochs=None).stream(0, lambda batch: batch.end)
print(next(stream))
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n", "")
