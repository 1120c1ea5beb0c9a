"""What a run's restarts have cost it."""

import datetime
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotspa_jax.checkpoint.starts import Start
from hotspa_jax.distributed.restarts import Failure
from hotspa_jax.tools.report.history import Columns


class Restart(NamedTuple):
    when: str
    cause: str
    # None where the job failed again before it had made a step.
    after_step: int | None = None
    devices: int | None = None
    seconds: float | None = None  # to the end of that first step


def find_restarts(starts: Sequence[Start]) -> list[Restart]:
    restarts = []
    for number, start in enumerate(starts):
        causes = list(start.failures) or ([Failure(start.began, "started again")] if number else [])
        restarts += [Restart(_date(time), cause) for time, cause in causes[:-1]]
        for time, cause in causes[-1:]:
            seconds = max(start.first_step_ended - time, 0)  # two hosts' clocks may differ
            restarts.append(Restart(_date(time), cause, start.first_step - 1, start.devices, seconds))
    return restarts


def training_time(starts: Sequence[Start], steps: Columns) -> tuple[float, float] | None:
    """The seconds in the steps that the run has kept, and the wall time from its first start to its last step.

    A start's first step also traces and compiles, so it counts as a usual one.
    """
    timed = ~np.isnan(steps["time"] + steps["seconds"])  # older versions logged no time
    if not starts or not timed.any():
        return None
    began = min(itertools.chain([starts[0].began], (failure.time for failure in starts[0].failures)))
    timed &= steps["time"] >= began
    is_first = np.isin(steps["step"], [start.first_step for start in starts])
    usual = steps["seconds"][timed & ~is_first]
    if not len(usual):
        return None
    trained = usual.sum() + np.minimum(steps["seconds"][timed & is_first], np.median(usual)).sum()
    return trained, max(steps["time"][timed].max() - began, trained)


def _date(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%Y-%m-%d %H:%M:%S}"
