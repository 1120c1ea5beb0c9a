import logging

import optax
import pytest

from hotspa_jax import Trainer
from hotspa_jax.config import Config
from hotspa_jax.model.llama import Llama
from hotspa_jax.monitor.idle_keys import Setting, idle_keys
from tests import tiny

GRPO = {"name": "grpo", "reward": "a:b"}
STAGES = [{"devices": 1, "layers": 1, "remat": "none"}]


def found(changes, **setting):
    config = tiny.config("run", changes)
    spelled_out = Config.parse(config.model_dump(mode="json"), "a checkpoint")
    model = Llama(**config.model)
    keys = [
        [key for key, _ in idle_keys(each, model, Setting(**{"hosts": 2} | setting))] for each in (config, spelled_out)
    ]
    assert keys[0] == keys[1]
    return keys[0]


@pytest.mark.parametrize(
    ("key", "value", "without_effect", "with_effect"),
    [
        ("optimizer.min_lr", 1e-5, {}, {"optimizer.schedule": "wsd"}),
        ("optimizer.decay_steps", 2, {}, {"optimizer.schedule": "wsd"}),
        ("optimizer.momentum", 0.8, {}, {"optimizer.name": "muon"}),
        ("optimizer.eps", 1e-6, {"optimizer.name": "muon", "model.lora": {"rank": 2}}, {"optimizer.name": "muon"}),
        ("optimizer.lr_scales.mlp", 2, {"model.freeze": ["mlp"]}, {"model.freeze": ["up_proj"]}),
        ("eval.every", 5, {}, {"eval.files": "held-out"}),
        ("eval.max_documents", 5, {}, {"eval.files": "held-out"}),
        ("objective.epsilon", 0.1, {"objective": GRPO}, {"objective": GRPO | {"num_iterations": 2}}),
        ("objective.eval_group", 2, {"objective": GRPO}, {"objective": GRPO, "eval.files": "held-out"}),
        ("buckets.0.remat", "full", {"buckets.0.stages": STAGES}, {}),
        ("profile.trace_steps", [5], {}, {"steps": 5}),
    ],
)
def test_a_key_is_named_only_where_it_has_no_effect(key, value, without_effect, with_effect):
    assert found(without_effect) == []
    assert found(without_effect | {key: value}) == [key]
    assert found(with_effect | {key: value}) == []


def test_the_caller_and_the_hosts_leave_keys_without_effect():
    changes = {"reduce_between_hosts": "bf16", "compile_cache": "cache"}
    assert found(changes) == []
    setting = {"hosts": 1, "caches_elsewhere": True, "own_documents": True}
    assert found(changes, **setting) == ["data.files", "reduce_between_hosts", "compile_cache"]


def test_the_trainer_warns_of_the_rate_beside_the_callers_optimizer(fresh, caplog):
    with caplog.at_level(logging.WARNING, "hotspa_jax"):
        Trainer(tiny.config(fresh, {"optimizer.clip_norm": 2.0}), optax.sgd(0.1)).close()
    assert caplog.messages == ["optimizer.lr, optimizer.schedule have no effect beside the caller's own optimizer"]


def test_a_default_that_was_written_counts_beside_the_callers_optimizer():
    config = tiny.config("run", {"optimizer": {"lr": 3e-4, "max_skipped": 10}})
    stored = Config.parse(config.model_dump(mode="json"), "a checkpoint")
    case = Llama(**config.model), Setting(hosts=2, own_optimizer=True)
    assert [key for key, _ in idle_keys(config, *case)] == ["optimizer.lr"] and not list(idle_keys(stored, *case))
