import asyncio
import sys

import numpy as np
import pytest

from hotspa_jax import InputError
from hotspa_jax.config.objective import GrpoConfig
from hotspa_jax.objectives.rewards import Group, Rewards

GROUPS = [Group(f"p{n}", ["a", "bc"], [[1], [2, 3]], {"answer": [n]}, lambda n=n: f"line {n}") for n in (1, 2, 3)]


@pytest.fixture
def rewards_of(monkeypatch):
    def rewards_of(function):
        monkeypatch.setattr(sys.modules["tests.objectives.cases"], "parity", function)
        return Rewards(GrpoConfig(name="grpo", reward="tests.objectives.cases:parity"))(GROUPS)["parity"]

    import tests.objectives.cases  # noqa: F401

    return rewards_of


async def later(completions, **_):
    return list(map(len, completions))


async def exits():
    sys.exit(3)


@pytest.mark.parametrize(
    "function",
    [
        lambda prompts, completions: np.array([len(text) for text in completions]),
        lambda completion_ids, **_: [np.float32(len(ids)) for ids in completion_ids],
        lambda completions, answer, **_: [
            len(text) + 0 * own.pop() for text, own in zip(completions, answer, strict=True)
        ],
        later,
    ],
)
def test_a_reward_takes_the_arguments_that_it_names(rewards_of, function):
    assert rewards_of(function) == [1, 2] * 3
    assert GROUPS[0].columns == {"answer": [1]}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda prompts: [1 / (p != "p2") for p in prompts], "line 2: .* raised ZeroDivisionError at .*test_rewards"),
        (lambda prompts: [np.nan if p == "p3" else 0 for p in prompts], "line 3: .* returned nan"),
        (lambda prompts: [None if p == "p2" else 0 for p in prompts], "line 2: .* returned None"),
        (lambda prompts: ["1"] * len(prompts), "line 1: .* returned '1'"),
        (lambda prompts: [0 for p in prompts if p != "p3"], "line 3: .* returned 0 numbers for 2 completions"),
        (lambda prompts: [0, 0], "the batch that starts at line 1: .* returned 2 numbers for 6 completions"),
        (lambda prompts: 1.0, "line 1: .* returned 1.0 for 2 completions"),
        (lambda solution: [], "line 1: .* raised TypeError: .*'solution'"),
        (lambda prompts: sys.exit(), "line 1: .* raised SystemExit"),
        (exits, r"line 1: .* called sys.exit\(3\)"),
        (lambda prompts: later(None), "line 1: .* raised TypeError at .*test_rewards"),
    ],
)
def test_a_bad_reward_names_its_record(rewards_of, function, message):
    with pytest.raises(InputError, match=message):
        rewards_of(function)


def test_rewards_are_found_in_the_working_directory_or_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in "my_rules", "random":
        (tmp_path / f"{name}.py").write_text("def one(prompts): return [1] * len(prompts)\ndef choice(): pass")
    assert Rewards(GrpoConfig(name="grpo", reward="my_rules:one"))(GROUPS) == {"one": [1] * 6}
    for address, message in [
        ("my_rules:two", "cannot import my_rules:two: AttributeError"),
        ("absent.py:one", "there is no file absent.py"),
        ("random.py:choice", "has the name of another module"),
    ]:
        with pytest.raises(InputError, match=message):
            Rewards(GrpoConfig(name="grpo", reward=address))


def test_an_async_reward_keeps_its_client_from_step_to_step_and_runs_in_a_notebook(rewards_of):
    one_at_a_time = asyncio.Semaphore()  # it binds to a loop, as a client's connections do

    async def ask(text):
        async with one_at_a_time:
            return await asyncio.sleep(0, len(text))

    async def reward(completions):
        return await asyncio.gather(*map(ask, completions))

    async def cell():
        return rewards_of(reward)

    assert rewards_of(reward) == rewards_of(reward) == asyncio.run(cell()) == [1, 2] * 3
