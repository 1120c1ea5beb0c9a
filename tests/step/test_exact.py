"""Strategies change the speed, never the result: from the real loader to the update, against a plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from hotspa_jax import Trainer
from hotspa_jax.config import Config
from hotspa_jax.meshes import strategy
from hotspa_jax.model import context, vocabulary
from hotspa_jax.step import bucket as bucket_programs

# Nothing here divides: not the layers by the stages, the vocabulary or the MLP by tp, nor the hidden size by
# fsdp 4. There are fewer key-value heads than tensor shards, and the embeddings are tied.
AWKWARD = {
    "vocab_size": 101,
    "hidden_size": 30,
    "intermediate_size": 37,
    "num_hidden_layers": 5,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "tie_word_embeddings": True,
    "sliding_window": 40,
    "initializer_range": 0.3,
}
LENGTHS = [3, 61, 5, 1, 16, 17, 32, 33, 64, 2, 9, 24, 30, 50, 12, 7, 16, 15, 14, 13, 40, 31, 29, 58, 4, 6, 20]
DOCUMENTS = [np.random.default_rng(n).integers(0, 101, length) for n, length in enumerate(LENGTHS)]

CHAINS = {
    "tensor and pipeline": (8, [{"tp": 2, "remat": "selective"}, {"pp": 4}, {"tp": 4, "pp": 2, "remat": "full"}]),
    "context and fsdp": (
        8,
        [{"fsdp": 4, "cp": 2}, {"cp": 8}, {"tp": 2, "fsdp": 2, "pp": 2, "layers_per_stage": [1, 4]}],
    ),
    "six devices": (6, [{"replica_shares": [3, 1, 1, 1, 1, 2]}, {"tp": 6}, {"pp": 2, "cp": 3, "interleave": 2}]),
}


def chain_of(name):
    devices, strategies = CHAINS[name]
    return devices, [{"max_len": bound, **strategy} for bound, strategy in zip((16, 32, 64), strategies, strict=True)]


def trainer_for(folder, devices, buckets, documents=DOCUMENTS, optimizer=None, **changes):
    """With plain descent at a rate of 1, a step subtracts exactly the gradient."""
    config = {
        "output_dir": folder,
        "steps": 100,
        "precision": "fp32",
        "cpu_devices": devices,
        "dispatch": "by_length",
        "model": AWKWARD,
        "data": {"batch_documents": len(documents), "shuffle": False},
        "buckets": buckets,
    }
    return Trainer(Config.parse(config | changes, "test"), optimizer or optax.sgd(1.0), documents)


def weights_of(model):
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(nnx.state(model))}


@functools.partial(jax.jit, static_argnums=0)
def _alone(graph, state, tokens, counted):
    def loss(state):
        logits = nnx.merge(graph, state)(tokens)[:, :-1]
        return (optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]) * counted).sum() / counted.sum()

    return jax.value_and_grad(loss)(state)


def each_document_alone(model, documents):
    """The loss and gradient with a row for each document, on one device. Causality hides the padding."""
    graph, state = nnx.split(model)
    tokens = np.stack([np.pad(ids, (0, 64 - len(ids))) for ids in documents])
    counted = np.arange(63) < np.array([len(ids) - 1 for ids in documents])[:, None]
    loss, gradient = _alone(graph, jax.device_get(state), tokens, counted)
    return float(loss), weights_of(nnx.merge(graph, gradient))


def assert_step_is_exact(trainer, documents, trained=""):
    """`trained` is a part of the name of each weight that should change."""
    before = trainer.model
    loss, gradient = each_document_alone(before, documents)
    gradient = {name: x * (trained in name) for name, x in gradient.items()}
    metrics = trainer.step()
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["targets"] == sum(len(ids) - 1 for ids in documents)
    assert metrics["grad_norm"] == pytest.approx(float(optax.tree.norm(gradient)), rel=1e-4)
    old, new = weights_of(before), weights_of(trainer.model)
    for name, expected in gradient.items():
        np.testing.assert_allclose(old[name] - new[name], expected, rtol=1e-3, atol=5e-6, err_msg=name)
    return metrics


def as_on_a_gpu(monkeypatch):
    """Rows in halves, layers in phases, and a loop for each range of layers."""
    monkeypatch.setattr(bucket_programs, "OVERLAP_PLATFORMS", ("gpu", "cpu"))


@pytest.mark.parametrize(
    ("chain", "overlap"),
    [
        ("tensor and pipeline", True),
        pytest.param("context and fsdp", True, marks=pytest.mark.slow),
        ("six devices", False),
    ],
)
def test_a_step_equals_each_document_alone(chain, overlap, tmp_path, monkeypatch):
    if overlap:
        as_on_a_gpu(monkeypatch)
    # At these sizes too: several loss chunks, several laps of zigzag, and several calls for a bucket.
    monkeypatch.setattr(vocabulary, "LOGITS_PER_CHUNK", 400)
    monkeypatch.setattr(context, "STRIPE", 2)
    monkeypatch.setattr(strategy, "TOKENS_PER_CALL", 32)
    biases = dict.fromkeys(("attention_bias", "mlp_bias"), chain == "context and fsdp")
    metrics = assert_step_is_exact(trainer_for(tmp_path, *chain_of(chain), model=AWKWARD | biases), DOCUMENTS)
    assert [bucket["documents"] for bucket in metrics["buckets"]] == [14, 7, 6]


@pytest.mark.exhaustive
@pytest.mark.parametrize("chain", ["context and fsdp", "six devices"])
def test_lora_trains_its_adapters_alone_and_evaluation_is_exact(chain, tmp_path, monkeypatch):
    if chain == "six devices":
        as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(vocabulary, "LOGITS_PER_CHUNK", 400)
    monkeypatch.setattr(strategy, "TOKENS_PER_CALL", 32)
    model = AWKWARD | {"lora": {"rank": 3}, "tie_word_embeddings": chain != "context and fsdp"}
    trainer = trainer_for(tmp_path, *chain_of(chain), optimizer=optax.sgd(1.0, momentum=0.0), model=model)
    trainer.step()  # until B has moved from zero, A has no gradient
    assert trainer.evaluate(DOCUMENTS)["loss"] == pytest.approx(each_document_alone(trainer.model, DOCUMENTS)[0], 1e-5)
    assert_step_is_exact(trainer, DOCUMENTS, trained="lora")

    adapters = {name for name in trainer._state.weights if "lora" in name}
    assert len(adapters) == 14 and set(trainer._state.optimizer[0].trace) == adapters
    assert {
        name for switch in trainer._step.switches.values() for kind, name in switch.moves if kind == "gradient"
    } == adapters
    assert all(set(step.out_info[0]) == adapters for step in trainer._step.training.values())


@pytest.mark.exhaustive
def test_a_step_in_fp16_is_close_to_each_document_alone(tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    buckets = [{"max_len": 16, "cp": 2, "fsdp": 2}, {"max_len": 64, "tp": 2, "pp": 2, "interleave": 2, "remat": "full"}]
    trainer = trainer_for(tmp_path, 8, buckets, precision="fp16", model=AWKWARD | {"initializer_range": 0.1})
    before = trainer.model
    loss, gradient = each_document_alone(before, DOCUMENTS)
    metrics = trainer.step()
    assert (metrics["loss"], metrics["loss_scale"]) == (pytest.approx(loss, rel=1e-4), 256)
    old, new = weights_of(before), weights_of(trainer.model)
    for name, expected in gradient.items():
        assert np.linalg.norm(old[name] - new[name] - expected) < 0.01 * np.linalg.norm(expected), name


def test_empty_parts_add_nothing_and_new_buckets_change_nothing(tmp_path):
    # One document of 5 tokens: idle replicas, an empty fsdp member, context shards of padding, an empty bucket.
    documents = [DOCUMENTS[2]]
    trainer = trainer_for(tmp_path, 8, [{"max_len": 4}, {"max_len": 64, "cp": 4, "fsdp": 2}], documents)
    metrics = assert_step_is_exact(trainer, documents)
    assert metrics["buckets"] == [{"max_len": 64, "documents": 1, "rows": 2}]
    assert metrics["padding"] == pytest.approx(1 - 5 / 128)

    trainer.set_buckets([{"max_len": 64, "tp": 2}])
    [bucket] = assert_step_is_exact(trainer, documents)["buckets"]
    assert (bucket["max_len"], bucket["documents"], bucket["rows"]) == (64, 1, 1)


def test_random_weights_are_split_and_the_same_on_any_layout(tmp_path):
    alone = trainer_for(tmp_path / "alone", 1, [{"max_len": 64}]).model
    split = trainer_for(tmp_path / "split", 6, [{"max_len": 64, "tp": 2, "pp": 3}]).model
    other = trainer_for(tmp_path / "other", 1, [{"max_len": 64}], seed=1).model
    jax.tree.map(np.testing.assert_array_equal, weights_of(alone), weights_of(split))
    query = split.layers.self_attn.q_proj.weight[...]
    assert query.addressable_shards[0].data.size == query.size // 6
    assert jnp.std(query) == pytest.approx(0.3, rel=0.05)
    assert not np.array_equal(query[0], query[1])
    assert not np.array_equal(query, other.layers.self_attn.q_proj.weight[...])
