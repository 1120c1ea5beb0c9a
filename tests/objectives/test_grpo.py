import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from hotspa_jax import InputError, Trainer
from hotspa_jax.objectives.grpo import advantages_of
from hotspa_jax.tools.report.page import render
from tests import tiny
from tests.objectives import cases
from tests.objectives.cases import PROMPTS, grpo_config
from tests.tools.test_report import Page

EVERYTHING = {"beta": 0.5, "num_iterations": 2, "temperature": 0.8, "epsilon": 0.1, "epsilon_high": 0.15}


def plain_steps(model, calls, beta=0.0, num_iterations=1, temperature=1.0, epsilon=0.2, epsilon_high=0.2):
    """The paper's loss on the completions that the reward saw, by JAX's own gradient. The last update of each step."""
    graph, start = nnx.split(model)
    decays = jax.tree.map_with_path(lambda path, _: "norm" not in jax.tree_util.keystr(path), start)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(0.003, 0.9, 0.95, 1e-5, weight_decay=0.1, mask=decays)
    )

    @jax.jit
    def logprobs(weights, ids):
        logits = nnx.merge(graph, weights)(ids)[:, :-1] / temperature
        return -optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])

    @jax.jit
    def update(weights, state, ids, mask, advantage, old):
        def loss(weights):
            new = logprobs(weights, ids)
            ratio = jnp.exp(new - old)
            gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - epsilon, 1 + epsilon_high) * advantage)
            to_start = jnp.exp(logprobs(start, ids) - new)
            return jnp.mean(beta * ratio * (to_start - jnp.log(to_start) - 1) - gain, where=mask)

        value, gradient = jax.value_and_grad(loss)(weights)
        changes, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, changes), state, value, optax.tree.norm(gradient)

    weights, state, steps = start, optimizer.init(start), []
    for prompts, completions, rewards in calls:
        ids, mask = np.zeros((12, 25), int), np.zeros((12, 25), bool)
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            ids[row, : len(prompt + completion)] = prompt + completion
            mask[row, len(prompt) : len(prompt + completion)] = True
        groups = np.reshape(rewards, (4, 3))
        advantage = (groups - groups.mean(axis=1, keepdims=True)) / (groups.std(axis=1, ddof=1, keepdims=True) + 1e-4)
        old = logprobs(weights, ids)
        for _ in range(num_iterations):
            weights, state, loss, norm = update(weights, state, ids, mask[:, 1:], advantage.reshape(-1, 1), old)
        steps.append({"loss": float(loss), "grad_norm": float(norm), "reward": groups.mean(), "targets": mask.sum()})
    return [pytest.approx(step, rel=2e-4, abs=1e-6) for step in steps]


def results(steps):
    return [{key: step[key] for key in ("loss", "grad_norm", "reward", "targets")} for step in steps]


@pytest.mark.slow
def test_the_clipped_ratio_and_the_kl_term_are_the_papers_and_a_failed_reward_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CALLS", [])
    buckets = [{"max_len": 12}, {"max_len": 32, "tp": 2}]
    trainer = Trainer(grpo_config(tmp_path / "run", 2, buckets, **EVERYTHING), documents=PROMPTS)
    model = trainer.model
    trainer.step()
    trainer.save()
    shutil.copytree(tmp_path / "run", tmp_path / "broken")
    trainer.fit()
    steps = tiny.metrics(tmp_path / "run")
    assert results(steps) == plain_steps(model, cases.CALLS, **EVERYTHING)
    assert all(len(step["buckets"]) == 2 and step["frac_reward_zero_std"] >= 0.25 for step in steps)
    assert steps[0]["kl"] == 0 < steps[1]["kl"] and steps[2]["compiles"] == 0
    assert steps[0]["completions/cut_off"] == sum(ids[-1] != 255 for ids in cases.CALLS[0][1]) > 0

    parity = cases.parity
    fails = False

    def fragile(prompts, **rest):
        return [1 / 0] if fails and PROMPTS[2]["prompt_ids"] in prompts else parity(prompts, **rest)

    monkeypatch.setattr(cases, "parity", fragile)
    config = grpo_config(tmp_path / "broken", 2, buckets, **EVERYTHING)
    broken = Trainer(config.model_copy(update={"compile_cache": tmp_path / "run/compiled"}), documents=PROMPTS)
    broken.step()
    fails = True
    with pytest.raises(
        InputError, match=r"documents\[2\]: the reward .*parity raised ZeroDivisionError at .*test_grpo"
    ):
        broken.fit()
    assert (tmp_path / "broken/checkpoints/step-00000002/checkpoint.json").exists()
    fails = False
    broken.fit()
    assert results(tiny.metrics(tmp_path / "broken")) == results(steps)  # bit for bit


@pytest.mark.exhaustive
def test_ties_are_not_run_and_the_strategy_changes_no_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "CALLS", [])
    trainer = Trainer(grpo_config(tmp_path / "one"), documents=PROMPTS)
    model = trainer.model
    steps = [trainer.step() for _ in range(3)]
    assert results(steps) == plain_steps(model, cases.CALLS)
    assert all(step["buckets"][0]["documents"] <= 9 for step in steps)
    many = Trainer(grpo_config(tmp_path / "four", 4, [{"max_len": 32, "pp": 2, "cp": 2}]), documents=PROMPTS)
    assert results(many.step() for _ in range(3)) == [pytest.approx(x, rel=1e-3, abs=1e-6) for x in results(steps)]
    assert cases.CALLS[3:] == cases.CALLS[:3]


def constant(completions, **columns):
    cases.CALLS.append((completions, columns))
    return np.full(len(completions), 0.1)


def test_chats_from_a_file_with_equal_rewards_reach_the_report_as_text(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cases, "CALLS", [])
    chat = [{"role": "user", "content": "<b>&"}]
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": chat, "answer": [4]}) + '\n{"prompt": "2+2"}\n')
    config = grpo_config(tmp_path / "run", 1, [{"max_len": 48}], reward=f"{__file__}:constant")
    files = {"files": [str(tmp_path / "prompts.jsonl")]}
    changes = {"steps": 1, "data": files | {"batch_documents": 2, "shuffle": False}, "eval": files}
    Trainer(type(config).parse(dict(config) | changes, "test")).fit()

    [step] = tiny.metrics(tmp_path / "run")
    assert (step["loss"], step["grad_norm"], step["skipped"], step["frac_reward_zero_std"]) == (0, 0, False, 1)
    assert [step["reward"], step["eval_reward"], -step["eval_loss"]] == pytest.approx([0.1] * 3)
    assert "rewards are equal, so it teaches nothing" in caplog.text
    completions, columns = cases.CALLS[1]
    assert columns["prompts"] == [chat] * 3 + ["2+2"] * 3 and columns["answer"] == [[4]] * 3 + [None] * 3
    assert completions[0][0]["role"] == "assistant" and isinstance(completions[3], str)
    page = Page(render(tmp_path / "run"))
    assert "user: <b>&" in page.text and "Held-out reward 0.1" in page.text and ("b", {}) not in page.tags

    changes["objective"] = config.objective.model_copy(update={"beta": 0.1})
    with pytest.raises(InputError, match=r"keeps no reference: objective.beta was 0.0 and is now 0.1; .*continue_from"):
        Trainer(type(config).parse(dict(config) | changes, "test"))


def test_a_prompt_without_room_for_its_completion_is_refused(tmp_path):
    with pytest.raises(
        InputError, match=r"documents\[1\]: the prompt's 19 tokens leave no room for objective.max_tokens"
    ):
        Trainer(grpo_config(tmp_path, max_tokens=14), documents=PROMPTS)


@pytest.mark.filterwarnings("error")
def test_advantages_leave_out_what_is_unknown_and_ties_have_none():
    rewards = np.array([[1, 0, np.nan], [0.1, 0.1, 0.1], [np.nan, 5, np.nan], [np.nan] * 3])
    assert advantages_of(rewards, "none").tolist() == [[0.5, -0.5, 0]] + [[0, 0, 0]] * 3
    assert advantages_of(rewards, "group")[0, 0] == pytest.approx(0.5 / (np.sqrt(0.5) + 1e-4))
    assert advantages_of(rewards, "batch")[0, 0] == pytest.approx(0.5 / (np.nanstd(rewards, ddof=1) + 1e-4))
    assert not advantages_of(rewards, "group")[1:].any()
