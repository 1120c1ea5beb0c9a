import subprocess
import sys
from pathlib import Path

import pytest

from hotspa_jax import InputError, Trainer, load_config
from hotspa_jax.cli import main
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.monitor.compiles import record_compiles

CONFIG = """\
output_dir: run
steps: 2
cpu_devices: 8
model: {hidden_size: 24, intermediate_size: 8, num_hidden_layers: 4, num_attention_heads: 6, vocab_size: 256}
data: {files: [texts.jsonl], batch_documents: 2}  # größe
optimizer: {lr: 1e-4}
buckets:
  - &short {max_len: 16}
  - {max_len: 64, tp: 2}
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.jsonl").write_text('{"text": "hello"}\n')
    Path("config.yaml").write_text(CONFIG, encoding="utf-8")
    return Path("config.yaml")


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_every_shipped_config_resolves(path):
    config = load_config(path)
    if "from_pretrained" in config.model:  # its architecture is on the hub
        return
    devices = config.cpu_devices or (int(path.stem.rpartition("-")[2][:-3]) if path.stem.endswith("gpu") else 8)
    assert len(resolve_buckets(config.buckets, devices, resolve_architecture(config.model))) == len(config.buckets)


@pytest.mark.parametrize(
    "typed", ["007", "1e3", "1.10", "0x1F", "2027_01_01", "2027-01-01T10:00:00", "2027-13-45", ".inf"]
)
def test_a_path_stays_as_typed(config, typed):
    changed = CONFIG.replace("output_dir: run", f"output_dir: {typed}").replace("texts.jsonl", typed)
    Path("changed.yaml").write_text(changed.replace("{hidden", f"{{from_pretrained: {typed}, hidden"), "utf-8")
    overrides = [f"{key}={typed}" for key in ("output_dir", "data.files.0", "model.from_pretrained")]
    for loaded in load_config("changed.yaml"), load_config(config, overrides):
        assert (str(loaded.output_dir), *loaded.data.files, loaded.model["from_pretrained"]) == (typed,) * 3
    data = load_config(
        config, f"data={{files: [{{path: {typed}, weight: 2}}], text_key: {typed}, batch_tokens: 9}}"
    ).data
    assert (data.files[0].path, data.files[0].weight, data.text_key) == (typed, 2, typed)


def test_a_typed_path_has_no_comment_and_null_and_quotes_keep_their_meaning(config):
    loaded = load_config(config, ["output_dir=run #2", "compile_cache=#3", "data.cache_dir=null", "data.files='a: b'"])
    assert (loaded.output_dir, loaded.compile_cache) == (Path("run #2"), Path("#3"))
    assert (loaded.data.cache_dir, loaded.data.files) == (None, ("a: b",))
    Path("anchored.yaml").write_text(CONFIG.replace("run\nsteps: 2", "&n 02\nsteps: *n"), "utf-8")
    assert (load_config("anchored.yaml").output_dir, load_config("anchored.yaml").steps) == (Path("02"), 2)


def test_a_typed_path_may_start_with_what_yaml_reserves(config):
    loaded = load_config(config, ["data.files=*.jsonl", "eval.files=**/held.jsonl", "output_dir=@run"])
    assert (loaded.data.files, loaded.eval.files, loaded.output_dir) == (("*.jsonl",), ("**/held.jsonl",), Path("@run"))
    with pytest.raises(InputError, match=r"a pattern that starts with \* needs quotes"):
        load_config(config, "data.files=[*.jsonl]")
    with pytest.raises(InputError, match="output_dir: should be a path, got None"):
        load_config(config, "output_dir=")


def test_numbers_and_overrides_are_yaml(config):
    loaded = load_config(config, ["buckets.1.tp=1", "data.shuffle=false", "optimizer.betas=[0.5, 6e-1]", "steps=1e3"])
    assert (loaded.optimizer.lr, loaded.optimizer.betas, loaded.steps) == (1e-4, (0.5, 0.6), 1000)
    assert (loaded.buckets[1].tp, loaded.data.shuffle, loaded.max_len) == (1, False, 64)
    assert load_config(config, {"checkpoint.every": 5}).checkpoint.every == 5
    assert load_config(config, "output_dir=2027-01-01").output_dir == Path("2027-01-01")
    assert load_config(config, {"data.files": [Path("a.txt")]}).data.files == ("a.txt",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_means_the_same(config, encoding):
    clean = load_config(config)
    config.write_text(CONFIG, encoding=encoding, newline="\r\n")
    assert load_config(config) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "steps: 3\n", r'config.yaml, line 10: not valid YAML: found duplicate key "steps"'),
        (CONFIG.replace("  - {", "\t- {"), "config.yaml, line 9: not valid YAML"),
        ("", "a config holds keys and values"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(config, text, message):
    config.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load_config(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimiser.lr=1", "optimiser: unknown key; did you mean optimizer?"),
        ("buckets.1.tpp=2", "buckets.1.tpp: unknown key; did you mean tp?"),
        ("model.hiden_size=8", "model.hiden_size: unknown key; did you mean hidden_size?"),
        ("steps=true", "steps: does not take true or false, got true"),
        ("optimizer.lr=.nan", "optimizer.lr: should be a finite number"),
        ("output_dir=az://bucket/run", "output_dir: az:// cannot be used"),
        ("output_dir=hf://datasets/a/b", "output_dir: hf:// can only be read"),
        ("planner.cluster=s3://bucket/c.yaml", "planner.cluster: 's3://bucket/c.yaml' is an address"),
        ("checkpoint.every=30furlongs", "checkpoint.every: should be a number of steps above 0, or a time"),
        ("checkpoint.every=0", "checkpoint.every: should be a number of steps"),
        ("checkpoint.host_memory=4", "checkpoint.host_memory: 4 needs a unit"),
        ("checkpoint.keep_best=1", "checkpoint.keep_best: goes by the held-out loss, so it needs eval.files"),
        ("precision=fp8", "got 'fp8'"),
        ("epochs=1", "give exactly one of steps and epochs"),
        ("steps", "should look like key=value"),
        ("buckets.2.tp=1", "'2' is not an index of a list of 2"),
        ("buckets.0.max_len=64", "buckets.1.max_len: buckets.0 already has max_len 64"),
        ("data.max_len=65", "data.max_len: 65 is past the longest bucket's, 64"),
        ("buckets.1.row_tokens=32", "buckets.1.row_tokens: 32 cannot hold a document of max_len, 64"),
        ("buckets.1.dp=2", "buckets.1 (max_len 64): dp 2 x tp 2 takes 4 devices, but the job has 8 devices; dp 4 fits"),
        (
            "buckets.1.cp=3",
            "cp 3 x tp 2 takes 6 devices, but the job has 8 devices; degrees can multiply to 1, 2, 4, 8",
        ),
        ("buckets.1.tp=4", "tp 4 does not fit 6 attention heads with 6 key-value heads; on 8 devices tp can be 1, 2"),
        ("buckets.0.pp=8", "pp 8 is more stages than the model's 4 layers"),
        ("buckets.0.pp=2 buckets.0.layers_per_stage=[1,2]", "[1, 2] must share the model's 4 layers among pp 2 stages"),
        (
            "buckets.0.pp=2 buckets.0.interleave=3",
            "interleave 3 needs that many layers in each stage of [2, 2]; 2 fits",
        ),
        ("buckets.0.interleave=2", "interleave 2 needs a pipeline"),
        ("buckets.1.replica_shares=[1,2]", "replica_shares has 2 shares, but dp is 4"),
        ("buckets.1.ds_parallel_config=absent.json", "absent.json"),
        ("model.preset=llama9", "there is no 'llama9'; the presets are llama2-7b"),
        ("model.num_key_value_heads=4", "model.num_key_value_heads: 4 does not divide num_attention_heads, 6"),
        ("attention=triton", "attention: triton cannot be used"),
        ("data.files=[absent.jsonl]", "absent.jsonl does not exist"),
        ("data.text_key=content", "texts.jsonl, line 1"),
    ],
)
def test_bad_input_exits_2_and_names_its_cause_before_anything_compiles(config, capsys, overrides, message):
    with record_compiles() as compiles:
        assert main(["train", "--config", str(config), *overrides.split()]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
    assert not compiles


def test_rows_past_the_models_context_get_a_warning_that_scaling_removes(config, caplog):
    short = ["model.max_position_embeddings=32", "cpu_devices=2"]
    Trainer(load_config(config, [*short, "model.rope_scaling={rope_type: yarn, factor: 2}"])).close()
    assert not caplog.messages
    Trainer(load_config(config, [*short, "output_dir=other"])).close()
    assert "up to 64 tokens pass the model's context of 32" in caplog.text


def test_importing_starts_no_backend_and_sets_no_option():
    program = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
from hotspa_jax import Trainer, pallas, reshard
assert {key: jax.config.values[key] for key in before[0]} == before[0] and os.environ == before[1]
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end runs
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
