"""Homes that are padded, or that follow the stages."""

import jax
import numpy as np
import optax
import orbax.checkpoint.experimental.v1 as ocp
import pytest

from hotspa_jax import Trainer
from hotspa_jax.checkpoint import tiles
from hotspa_jax.checkpoint.checkpoints import Checkpoints
from hotspa_jax.config import BucketConfig
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.home import HomeTensor
from hotspa_jax.meshes.stages import StagedPlacement
from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.model.pretrained import Pretrained
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.monitor.stop_token import _count_twins
from hotspa_jax.reshard.audit import find_collectives
from hotspa_jax.reshard.buffers import abstract_buffers
from tests import tiny
from tests.model.test_llama import home_of
from tests.model.test_lora import MODEL
from tests.step.test_exact import weights_of


def read_with_orbax(folder):
    """As a version that knows no padding and no stages does: whole arrays, by the manifest's names and shapes."""
    checkpoint, _ = Checkpoints(folder).newest()
    alone = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:1], "x"), jax.P())
    like = {}
    for name, described in checkpoint.record.arrays.items():
        dtype, shape = described.removesuffix("]").split("[")
        if dtype.startswith("key"):
            dtype, shape = "uint32", f"{shape},2"
        like[name] = jax.ShapeDtypeStruct([int(size) for size in shape.split(",") if size], dtype, sharding=alone)
    return ocp.load(checkpoint.path, like, checkpointable_name="state")


@pytest.mark.slow
def test_7_devices_share_the_state_and_a_callers_optimizer_sees_true_shapes(tmp_path):
    # Each of these would go wrong with padding: a mean over a weight, factored moments, and noise of a weight's shape.
    noise = optax.add_noise(1e-4, 0, key=jax.random.key(0))
    optimizer = optax.chain(noise, optax.adafactor(0.1, min_dim_size_to_factor=8, momentum=0.9))
    model = {"model.hidden_size": 20, "model.intermediate_size": 12}
    seven = Trainer(tiny.config(tmp_path, model | {"cpu_devices": 7, "steps": 3}), optimizer)
    one = Trainer(tiny.config(tmp_path / "one", model | {"cpu_devices": 1, "steps": 3}), optimizer)
    jax.tree.map(np.testing.assert_array_equal, weights_of(seven.model), weights_of(one.model))
    for weight in seven._state.weights.values():
        assert len({str(shard.index) for shard in weight.addressable_shards}) == 7
    expected = [one.step()["loss"] for _ in range(3)]
    assert [seven.step()["loss"] for _ in range(2)] == pytest.approx(expected[:2], rel=1e-5)
    moved = [found.bytes_received for found in find_collectives(seven._update.program, 7) if found.kind != "all-reduce"]
    assert max(moved) <= 6 * 21 * 4  # a factored moment, which is a vector
    seven.close()

    stored = read_with_orbax(tmp_path)
    np.testing.assert_array_equal(stored["weights.embed_tokens.weight"], seven.model.embed_tokens.weight[...])
    six = Trainer(tiny.config(tmp_path, model | {"cpu_devices": 6, "steps": 3}), optimizer)
    six.set_buckets([{"max_len": 16, "tp": 2}])
    assert six.step()["loss"] == pytest.approx(expected[2], rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), weights_of(six.model), weights_of(one.model))


STAGES = [{"max_len": 16, "stages": [{"devices": 1, "layers": 1}, {"devices": 3, "layers": 2}]}]
THREE_LAYERS = {"model.num_hidden_layers": 3, "model.intermediate_size": 70, "cpu_devices": 4}


def assemble(tensor, value):
    """A tensor on the host, put together from its tiles."""
    joined = np.zeros(tensor.shape, tensor.dtype)
    for array, entry in tensor.local(value):
        for shard in entry.addressable_shards:
            tile = array.tiles[shard.device]
            joined[tile.in_tensor] = np.asarray(shard.data)[tile.in_buffer]
    return joined


def whole(trainer):
    return jax.tree.map(assemble, trainer._update.home, trainer._state)


def update_with(trainer, gradient):
    """Make one update from a given gradient, which compiles no bucket."""
    home = trainer._update.home.weights
    loss = abstract_buffers((1,), np.float32, trainer._step.spec.mesh)
    sums = {name: home[name].fill(x.__getitem__) for name, x in gradient.items()}
    losses = jax.device_put(np.full(loss.shape, 12 / loss.size, np.float32), loss.sharding)
    trainer._state, outcome = trainer._update(trainer._state, sums, losses, targets=4, scale=2.0)
    trainer.steps_done += 1
    return jax.tree.map(np.ndarray.item, jax.device_get(outcome))


@pytest.mark.parametrize(
    ("optimizer", "clip_norm"),  # the last bit of a norm could change an 8-bit code
    [("adamw", 1.0), pytest.param("adamw8bit", None, marks=pytest.mark.exhaustive)],
)
def test_stages_update_save_and_hand_over_their_own_layers(optimizer, clip_norm, tmp_path, monkeypatch):
    settings = THREE_LAYERS | {
        "optimizer.name": optimizer,
        "optimizer.clip_norm": clip_norm,
        "optimizer.warmup_steps": 4,
    }
    staged = Trainer(tiny.config(tmp_path, settings | {"buckets": STAGES}))
    alone = Trainer(tiny.config(tmp_path / "alone", settings | {"cpu_devices": 1}))
    assert isinstance(staged._step.spec.route.home, StagedPlacement)
    first, second = staged._state.weights["layers.mlp.up_proj.weight"]
    assert (first.shape, second.addressable_shards[0].data.shape) == ((1, 70, 8), (2, 24, 8))
    on_device_1 = [
        shard.data.nbytes
        for x in jax.tree.leaves(staged._state)
        for shard in x.addressable_shards
        if shard.device.id == 1
    ]
    assert staged._update.resident(1) == on_device_1
    jax.tree.map(np.testing.assert_array_equal, whole(staged), whole(alone))

    rng = np.random.default_rng(0)
    gradient = {name: rng.normal(size=x.shape).astype("f4") for name, x in whole(alone).weights.items()}
    overflowed = gradient | {"norm.weight": np.full(8, np.inf, "f4")}  # on the last stage alone
    staged._update.compile()
    alone._update.compile()
    for sums in gradient, overflowed, gradient:
        outcome = update_with(staged, sums)
        assert outcome == pytest.approx(update_with(alone, sums), rel=1e-5)
        assert outcome.applied == (sums is gradient)
    saved = whole(staged)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), saved, whole(alone))

    monkeypatch.setattr(tiles, "MANY_CHUNKS", 8)  # so that some tensors are cut anew
    staged.save()
    staged.close()
    stored = read_with_orbax(tmp_path)
    for path, x in jax.tree.leaves_with_path(saved):
        np.testing.assert_array_equal(stored[jax.tree_util.keystr(path, simple=True, separator=".")], x)
    resumed = Trainer(tiny.config(tmp_path, settings | {"buckets": STAGES}))
    jax.tree.map(np.testing.assert_array_equal, whole(resumed), saved)
    resumed.set_buckets([{"max_len": 16}])
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(resumed._state), saved)


@pytest.mark.exhaustive
def test_lora_in_fp16_trains_the_same_across_homes(tmp_path):
    settings = THREE_LAYERS | {"model.lora": {"rank": 2}, "precision": "fp16", "steps": 4}
    alone = Trainer(tiny.config(tmp_path / "alone", settings | {"cpu_devices": 1}))
    expected = [alone.step()["loss"] for _ in range(4)]
    staged = Trainer(tiny.config(tmp_path, settings | {"buckets": STAGES}))
    losses = [staged.step()["loss"] for _ in range(2)]
    staged.close()
    seven = Trainer(tiny.config(tmp_path, settings | {"cpu_devices": 7}))
    losses.append(seven.step()["loss"])
    seven.set_buckets([{"max_len": 16, "stages": [{"devices": 4, "layers": 2, "tp": 2}, {"devices": 3, "layers": 1}]}])
    losses.append(seven.step()["loss"])
    assert losses == pytest.approx(expected, rel=1e-4)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), weights_of(seven.model), weights_of(alone.model)
    )


def test_stages_read_their_own_slices_of_a_pretrained_model():
    model = resolve_architecture({"from_pretrained": MODEL, "lora": {"targets": "q_proj"}})
    stages = [{"devices": 1, "layers": 1}, {"devices": 7, "layers": model.num_hidden_layers - 1}]
    [bucket] = resolve_buckets([BucketConfig(max_len=16, stages=stages)], 8, model)
    devices = jax.devices("cpu")
    home = {
        name: HomeTensor.of(w, StagedPlacement.of(bucket.strategy), devices) for name, w in weight_specs(model).items()
    }
    alone = jax.NamedSharding(jax.sharding.Mesh(devices[:1], "x"), jax.P())
    pretrained = Pretrained(MODEL, model)
    staged = jax.tree.map(assemble, home, pretrained.load(home, seed=3))
    jax.tree.map(np.testing.assert_array_equal, staged, pretrained.load(home_of(model, alone), seed=3))


def test_padding_is_no_twin_of_a_stop_token_whose_row_is_zero():
    head = np.vstack([np.zeros((2, 4)), np.eye(4), np.zeros((3, 4))])
    assert _count_twins(head, 0, 6) == 1
