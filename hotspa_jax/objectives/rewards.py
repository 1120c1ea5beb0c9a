"""Calls a run's reward functions as TRL does, and its judge, and checks what they return."""

import asyncio
import copy
import functools
import importlib
import inspect
import numbers
import operator
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.config.objective import GrpoConfig
from hotspa_jax.data.fields import show
from hotspa_jax.errors import InputError
from hotspa_jax.objectives.judge import Judge

JUDGE = "judge"


class Group(NamedTuple):
    """A prompt's completions."""

    prompt: Any  # a text, messages or token ids, and each completion is of the same type
    completions: list[Any]
    completion_ids: list[list[int]]
    columns: dict[str, Any]  # the other keys of its record
    place: Callable[[], str]  # its file and line


class Rewards:
    def __init__(self, config: GrpoConfig) -> None:
        self._functions = {address: _imported(address) for address in config.reward}
        if len(self._functions) < len(config.reward):
            raise InputError("objective.reward: lists a function twice")
        self._judge = Judge(config.judge) if config.judge else None

    def __call__(self, groups: Sequence[Group]) -> dict[str, list[float]]:
        """Each reward's number for each completion. Only the judge's can be NaN, for a verdict that is unreadable."""
        names = [address.rpartition(":")[2] for address in self._functions]
        is_distinct = len({*names, JUDGE}) > len(names)
        rewards = {
            name if is_distinct else address: _checked_call(function, address, groups)
            for name, (address, function) in zip(names, self._functions.items(), strict=True)
        }
        if self._judge:
            cases = [(group.prompt, completion, group.columns) for group in groups for completion in group.completions]
            places = [group.place for group in groups for _ in group.completions]
            rewards[JUDGE] = self._judge.scores(cases, places)
        return rewards


class _Fault(Exception):
    """What a reward function did wrong, and with which group, if that is known."""

    def __init__(self, problem: str, group: Group | None = None) -> None:
        super().__init__(problem)
        self.group = group


def _checked_call(function: Callable[..., Any], address: str, groups: Sequence[Group]) -> list[float]:
    keys = list(dict.fromkeys(key for group in groups for key in group.columns))
    try:
        return _call(function, groups, keys)
    except _Fault as first:
        fault = first
    if fault.group is None:  # ask again, a record at a time, to find the one to blame
        for group in groups:
            try:
                _call(function, [group], keys)
            except _Fault as own:
                fault = own
                fault.group = group
                break
    where = fault.group.place() if fault.group else f"the batch that starts at {groups[0].place()}"
    raise InputError(f"{where}: the reward {address} {fault}") from fault.__cause__


def _call(function: Callable[..., Any], groups: Sequence[Group], keys: list[str]) -> list[float]:
    owners = [group for group in groups for _ in group.completions]
    arguments = {key: [group.columns.get(key) for group in owners] for key in keys} | {
        "prompts": [group.prompt for group in owners],
        "completions": [completion for group in groups for completion in group.completions],
        "completion_ids": [ids for group in groups for ids in group.completion_ids],
    }
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: values for name, values in arguments.items() if name in parameters}
    try:
        # Copies, since a function that edited a record would change the later epochs, but not after a resume.
        result = function(**{name: [copy.deepcopy(x) for x in values] for name, values in arguments.items()})
        result = _awaited(result) if inspect.iscoroutine(result) else result
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        origin = "" if frame.filename == __file__ else f" at {frame.filename}, line {frame.lineno}"
        raise _Fault(f"raised {type(error).__name__}{origin}: {error}") from error

    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(owners):
        got = f"{len(values)} numbers" if isinstance(values, list | tuple) else show(values)
        raise _Fault(f"returned {got} for {len(owners)} completions, but should return a list with one for each")
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for value, group in zip(values, owners, strict=True):
        if not isinstance(value, numbers.Real) or not abs(float(value)) <= np.finfo(np.float32).max:
            raise _Fault(f"returned {value!r:.60} for a completion, but should return a finite number", group)
    return list(map(float, values))


def _awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    async def surviving_exit() -> Any:
        try:
            return await coroutine
        except SystemExit as error:  # it would end the loop, and leave the caller waiting
            raise RuntimeError(f"it called sys.exit({error})") from error

    future = asyncio.run_coroutine_threadsafe(surviving_exit(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a reward's client binds to the first. In a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _imported(address: str) -> Callable[..., Any]:
    """A module is also looked for in the working directory, as under `python -m`, and a file in its own folder."""
    module, _, name = address.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        path = Path(module).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"objective.reward: there is no file {module}")
        folder = path.parent
        module = path.stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        loaded = importlib.import_module(module)
        function = operator.attrgetter(name)(loaded)
    except Exception as error:  # the module may raise anything
        raise InputError(f"objective.reward: cannot import {address}: {type(error).__name__}: {error}") from error
    if address.rpartition(":")[0].endswith(".py") and Path(loaded.__file__ or "").resolve() != path:
        raise InputError(f"objective.reward: {path} has the name of another module, {module}; rename the file")
    if not callable(function):
        raise InputError(f"objective.reward: {address} is not a function")
    return function
