"""Fits a machine's few constants to its measured runs, and predicts each run from constants that never saw it."""

import csv
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, least_squares

Constants = dict[str, float]
SHARES = {"products", "attention", "streaming"}  # of a peak, so at most 1; a time is linear in their inverses


class Run(NamedTuple):
    name: str
    group: str  # the harder split leaves out a whole group
    seconds: float
    predict: Callable[[Constants], float]  # what is not given keeps the planner's default


class Outcome(NamedTuple):
    """Each prediction is [runs] of seconds."""

    constants: Constants  # fitted to all runs
    unfitted: np.ndarray
    fitted: np.ndarray
    without_run: np.ndarray
    without_group: np.ndarray


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    runs: Sequence[Run]
    start: Constants  # the constants to fit, and where each search begins

    def cross_validate(self) -> Outcome:
        errors = functools.cache(self._errors)
        whole = self._fit(lambda x: errors(*x))
        step = 1e-6 * np.eye(len(whole.x))
        slopes = np.transpose([errors(*x) - whole.fun for x in whole.x + step]) / 1e-6
        without_run = []
        for n, run in enumerate(self.runs):
            # A time is piecewise linear in the unknowns, and one run moves them little, so the others are refitted
            # on the tangent plane. The run itself is then predicted by the whole model.
            unknowns = self._fit(lambda x, n=n: np.delete(whole.fun + slopes @ (x - whole.x), n)).x
            without_run.append(run.predict(self._constants(unknowns)))
        groups = np.array([run.group for run in self.runs])
        apart = {group: self._fit(lambda x, kept=groups != group: errors(*x)[kept]).x for group in set(groups)}
        return Outcome(
            self._constants(whole.x),
            np.array([run.predict({}) for run in self.runs]),
            (1 + whole.fun) * [run.seconds for run in self.runs],
            np.array(without_run),
            np.array([run.predict(self._constants(apart[run.group])) for run in self.runs]),
        )

    def _errors(self, *unknowns: float) -> np.ndarray:
        constants = self._constants(np.array(unknowns))
        return np.array([run.predict(constants) / run.seconds - 1 for run in self.runs])

    def _fit(self, errors: Callable[[np.ndarray], np.ndarray]) -> OptimizeResult:
        """The least sum of absolute errors, rounded off below 3%. An unknown is a cost over the one at the start."""
        least = [value if name in SHARES else 0 for name, value in self.start.items()]
        return least_squares(
            errors, np.ones(len(least)), bounds=(least, np.inf), loss="soft_l1", f_scale=0.03, ftol=1e-3
        )

    def _constants(self, unknowns: np.ndarray) -> Constants:
        pairs = zip(self.start.items(), unknowns.tolist(), strict=True)
        return {name: value / cost if name in SHARES else value * cost for (name, value), cost in pairs}


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
