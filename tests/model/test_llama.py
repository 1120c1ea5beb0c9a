import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.numpy import load_file, save_file

from hotspa_jax import InputError
from hotspa_jax.hub import find_file
from hotspa_jax.meshes.home import HomeTensor
from hotspa_jax.model.decoder import assemble, random_weights, weight_specs
from hotspa_jax.model.pretrained import Pretrained
from hotspa_jax.model.rope import rotation
from hotspa_jax.model.settings import resolve_architecture
from tests.oracle import CASE

MODEL = CASE / "model"
REFERENCE = json.loads((Path(__file__).parent / "reference.json").read_text())


def home_of(config, sharding):
    return {name: HomeTensor.whole(w.shape, np.dtype("f4"), sharding) for name, w in weight_specs(config).items()}


def load(folder, spec=jax.P(), **fields):  # noqa: B008
    config = resolve_architecture({"from_pretrained": str(folder), **fields})
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[: 2 if spec else 1]), ("x",))
    return config, Pretrained(str(folder), config).load(home_of(config, jax.NamedSharding(mesh, spec)))


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(MODEL, tmp_path / "model"))


def change_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((MODEL / "config.json").read_text()) | fields))


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{n % 3}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("variant", REFERENCE["cases"])
def test_logits_match_transformers(variant):
    case = REFERENCE["cases"][variant]
    logits = assemble(*load(CASE.parent / case["oracle"] / "model", **case["fields"]))(np.array([REFERENCE["tokens"]]))
    np.testing.assert_allclose(logits[0, -1, :8], case["logits"], atol=5e-5)


def test_old_and_new_spellings_of_rope_mean_the_same(folder):
    change_config(folder, rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 500})
    new = resolve_architecture({"from_pretrained": str(folder)})
    change_config(folder, rope_parameters=None, rope_theta=500, rope_scaling={"type": "linear", "factor": 2})
    assert resolve_architecture({"from_pretrained": str(folder)}) == new
    assert (new.rope_theta, new.rope_scaling.factor, new.context) == (500, 2, 512)
    cleared = resolve_architecture({"from_pretrained": str(folder), "rope_scaling": None})
    assert (cleared.rope_theta, cleared.rope_scaling, cleared.context) == (500, None, 256)


def test_linear_scaling_stretches_the_context_that_the_model_had():
    raised = {"preset": "llama2-7b", "max_position_embeddings": 16384}
    assert resolve_architecture(raised | {"rope_scaling": {"type": "linear", "factor": 4}}).context == 16384


def test_angles_tell_far_positions_apart():
    cos, sin = rotation(jnp.array([32767, 32768]), 8, 10000.0, None, 32769)
    np.testing.assert_allclose([cos[:, 0], sin[:, 0]], [np.cos([32767, 32768]), np.sin([32767, 32768])], atol=1e-5)


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("llama2-7b", 6_738_415_616),
        ("llama2-13b", 13_015_864_320),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("pythia-6.9b", 6_857_302_016),
    ],
)
def test_presets_have_the_published_sizes(preset, count):
    assert sum(math.prod(w.shape) for w in weight_specs(resolve_architecture({"preset": preset})).values()) == count


def test_random_weights_are_never_whole_on_one_device():
    config = resolve_architecture({"preset": "llama2-7b", "num_hidden_layers": 8})
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("x",))
    split = {
        n: jax.NamedSharding(mesh, jax.P(*[None] * (len(w.shape) - 1), "x")) for n, w in weight_specs(config).items()
    }
    sizes = jax.jit(random_weights, static_argnums=0, out_shardings=split).lower(config, 0).compile().memory_analysis()
    assert sizes.temp_size_in_bytes < 3 * sizes.output_size_in_bytes


def test_sharded_files_are_read_into_device_shards(folder):
    shard(folder)
    _, weights = load(folder, jax.P("x"))
    stored = load_file(MODEL / "model.safetensors")
    second_half = weights["layers.mlp.up_proj.weight"].addressable_shards[1].data
    np.testing.assert_array_equal(second_half, [stored[f"model.layers.{n}.mlp.up_proj.weight"] for n in (2, 3)])
    np.testing.assert_array_equal(weights["lm_head.weight"], stored["lm_head.weight"])


def test_the_hubs_cache_answers_offline(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    shutil.copytree(MODEL, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(load("someone/tiny")[1]["norm.weight"], load(MODEL)[1]["norm.weight"])
    with pytest.raises(InputError, match="'someone/else' is not a folder, and the hub cannot be reached"):
        load("someone/else")

    def dropped(*_):
        raise LocalEntryNotFoundError("no answer of the hub's own") from cause

    cause = ConnectionError()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", dropped)
    with pytest.raises(InputError, match=r"the hub cannot be reached for its tokenizer\.json"):
        find_file("someone/tiny", "tokenizer.json")
    cause.response = SimpleNamespace(status_code=404)  # as a mirror answers
    assert find_file("someone/tiny", "tokenizer.json") is None
    cause.response.status_code = 503
    with pytest.raises(InputError, match="the hub answers 503"):
        find_file("someone/tiny", "tokenizer.json")
    (repository / ".no_exist" / ("0" * 40)).mkdir(parents=True)
    (repository / ".no_exist" / ("0" * 40) / "tokenizer.json").touch()
    assert find_file("someone/tiny", "tokenizer.json") is None


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json: cannot be read as JSON"),
        (lambda f: change_config(f, model_type="bert"), "model_type 'bert' is not one of .*llama"),
        (lambda f: change_config(f, hidden_act="gelu"), "model.hidden_act: should be 'silu', got 'gelu'"),
        (lambda f: change_config(f, rope_scaling={"type": "dynamic", "factor": 2}), "rope_type: .* got 'dynamic'"),
        (lambda f: change_config(f, vocab_size=300), r"embed_tokens.weight as \(256, 64\), but .* \(300, 64\)"),
        (lambda f: change_config(f, num_hidden_layers=5), "has no tensor model.layers.4"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut off"), "is not a whole safetensors file"),
        (lambda f: (shard(f), (f / "part-1.safetensors").unlink()), "lacks part-1.safetensors"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        load(folder)
