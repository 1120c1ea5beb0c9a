"""Times contenders on every process of a job, interleaved so that drift in the machine hits all alike."""

import time
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils


def barrier() -> None:
    multihost_utils.process_allgather(np.zeros((), np.int32))


def interleaved(contenders: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, np.ndarray]:
    """Each contender's seconds in each turn, on the slowest process. They must have been warmed up."""
    names, seconds = list(contenders), np.zeros((len(contenders), repeats), np.float32)
    for turn in range(repeats):
        for index in np.roll(np.arange(len(names)), turn):
            barrier()
            start = time.perf_counter()
            jax.block_until_ready(contenders[names[index]]())
            seconds[index, turn] = time.perf_counter() - start
    slowest = multihost_utils.process_allgather(seconds).max(axis=0)
    return dict(zip(names, slowest.astype(float), strict=True))


def spread(seconds: np.ndarray) -> float:
    """Half the distance between the quartiles."""
    low, high = np.quantile(seconds, [0.25, 0.75])
    return float(high - low) / 2
