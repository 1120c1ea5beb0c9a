"""What the compiled programs hold and do, and a run over many steps."""

import dataclasses
import gc
import re

import jax
import numpy as np
import optax
import pytest

from hotspa_jax.config import BucketConfig, DataConfig, OptimizerConfig
from hotspa_jax.errors import RunError
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.groups import Group
from hotspa_jax.model.context import ContextParallel
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.memory import find_peaks, refuse_what_cannot_fit
from hotspa_jax.step.optimizer import learning_rate
from hotspa_jax.step.spec import DTYPES, StepSpec
from tests.step.test_exact import trainer_for, weights_of

SMALL = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def program_of(devices, bucket, kernel="portable", precision="fp32", **model):
    model = resolve_architecture(SMALL | model)
    buckets = resolve_buckets([BucketConfig(**bucket)], devices, model)
    cpus = Hardware.by_datasheet(jax.devices("cpu")[:devices], (0,) * devices)
    [program] = StepSpec(
        model, DTYPES[precision], kernel, buckets, DataConfig(batch_documents=4), cpus
    ).programs.values()
    return program


def temporary_bytes(program):
    """With the residuals."""
    residuals = sum(x.size * x.dtype.itemsize for x in program.residuals_like) // program.mesh.size
    return residuals + program.compile().memory_analysis().temp_size_in_bytes


def test_a_pipelines_memory_does_not_grow_with_its_rows():
    program = program_of(2, {"max_len": 256, "pp": 2})
    few, many = (temporary_bytes(dataclasses.replace(program, rows_per_call=rows)) for rows in (4, 64))
    assert many < 1.02 * few


def test_recompute_keeps_only_what_it_says():
    tokens, layers, hidden, mlp = 256, 32, 32, 96
    kept = {"none": 6 * hidden + 2 * mlp, "selective": 6 * hidden, "full": hidden}
    for remat, floats in kept.items():
        used = temporary_bytes(program_of(1, {"max_len": tokens, "remat": remat}, num_hidden_layers=layers))
        assert floats <= used / (4 * tokens * layers) < floats + 1.5 * hidden, remat


def test_evaluation_and_lora_hold_no_gradient_of_the_model():
    program = program_of(1, {"max_len": 256}, num_hidden_layers=32)
    forward = dataclasses.replace(program, trains=False).compile().memory_analysis()
    scores = 2 * 4 * 256 * program.rows_per_call  # each token's place and log-probability
    assert forward.output_size_in_bytes < scores + 100
    assert forward.temp_size_in_bytes < 0.1 * temporary_bytes(program)
    lora = program_of(1, {"max_len": 16}, hidden_size=128, intermediate_size=512, lora={"rank": 1})
    compiled = lora.compile()
    gradient = sum(x.size * x.dtype.itemsize for x in compiled.out_info[0].values())
    assert gradient < 0.02 * compiled.memory_analysis().argument_size_in_bytes


def test_no_second_gradient_is_built():
    program = program_of(1, {"max_len": 16}, num_hidden_layers=32, hidden_size=128, intermediate_size=512)
    sizes = program.compile().memory_analysis()
    assert sizes.alias_size_in_bytes > 0.99 * sizes.output_size_in_bytes
    assert sizes.temp_size_in_bytes < 0.25 * sizes.output_size_in_bytes


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
def test_the_bf16_step_lowers_for_cuda_with_the_kernel_in_it():
    program = program_of(8, {"max_len": 512, "tp": 2, "pp": 2}, "triton", "bf16", hidden_size=128)
    h100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="gpu")
    mesh = jax.sharding.AbstractMesh(
        program.mesh.axis_sizes, program.mesh.axis_names, program.mesh.axis_types, abstract_device=h100
    )
    program = dataclasses.replace(program, mesh=mesh)
    vars(program)["overlap"] = True  # an abstract mesh has no device to ask
    text = program.trace().lower(lowering_platforms=("cuda",)).as_text()
    # JAX 0.10 leaves a second forward call whose results nothing uses. It has no side effect, so XLA drops it.
    live = [
        re.search(r'name = "(\w+)"', call)[1]
        for function in text.split("func.func")
        for result, call in re.findall(r"(%\d+)(?::\d)? = (.*xla\.gpu\.triton.*)", function)
        if "has_side_effect = true" in call or len(re.findall(rf"{result}\b", function)) > 1
    ]
    assert sorted(live) == sorted(["attention_dkv", "attention_dq", "attention_forward"] * 2)  # for each half


@pytest.mark.parametrize("lengths", [[8192], [5000, 3192], [100] * 40 + [4192]])
def test_context_shards_get_equal_work_under_the_causal_mask(lengths, monkeypatch):
    keys_seen, work = np.concatenate([np.arange(n) + 1 for n in lengths]), []
    for rank in range(4):
        monkeypatch.setattr(Group, "rank", rank)
        work.append(int(ContextParallel(kv_gather=Group((("cp",),), 4)).queries(keys_seen).sum()))
    assert sum(work) == keys_seen.sum() and max(work) < 1.07 * np.mean(work)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [2, 4, 4, 4, 4, 4]), ("linear", [2, 4, 3, 2, 1, 1]), ("cosine", [2, 4, 3.25, 1.75, 1, 1])],
)
def test_the_rate_warms_up_and_ends_at_min_lr(schedule, rates):
    config = OptimizerConfig(lr=4, min_lr=1, warmup_steps=2, schedule=schedule)
    np.testing.assert_allclose(learning_rate(config, steps=5)(np.arange(6)), rates, rtol=1e-6)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A batch with no target, then batches of random lengths, some with an empty bucket."""
    rng = np.random.default_rng(0)
    documents = [[7], [8], [9]] + [rng.integers(0, 101, int(n)) for n in 2 ** rng.uniform(0, 6, 90)]
    return trainer_for(
        tmp_path_factory.mktemp("run"),
        2,
        [{"max_len": 8}, {"max_len": 64, "tp": 2}],
        documents,
        optimizer=optax.adamw(1e-2),
        model=SMALL,
        data={"batch_documents": 3, "shuffle": False},
        profile={"trace_steps": [22], "memory_steps": [22]},
    )


def test_a_long_run_compiles_once_and_holds_no_more_arrays(running, caplog):
    before = weights_of(running.model)
    first = running.step()
    assert (first["targets"], first["loss"], first["skipped"]) == (0, 0, True) and "no target" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, weights_of(running.model), before)

    steps, live = [], []
    gc.collect()
    for _ in range(20):
        steps.append(running.step())
        live.append(len(jax.live_arrays()))
    assert len({tuple(bucket["max_len"] for bucket in step["buckets"]) for step in steps}) == 3
    assert {step["compiles"] for step in steps} == {0}
    assert max(live) <= live[0]

    running.step()
    folder = running.config.output_dir / "profile"
    assert [path.name for path in folder.iterdir()] == ["step-22"]
    assert list(folder.rglob("*.xplane.pb")) and list(folder.rglob("memory-bucket-*.prof"))


def test_running_out_of_memory_names_the_bucket_and_what_to_change(running, monkeypatch):
    running.step()
    peaks = find_peaks(running._step, running._update)
    refuse_what_cannot_fit(peaks, peaks.overall)
    with pytest.raises(RunError, match=r"max_len 8 \(dp 2\) needs .* set remat .* move devices from dp"):
        refuse_what_cannot_fit(peaks, max(peaks.buckets.values()) - 1)

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 3GiB")

    monkeypatch.setattr(running._step, "training", dict.fromkeys(running._step.training, exhausted))
    with pytest.raises(RunError, match=r"the bucket of max_len \d+ .* ran out of memory .*3GiB.* remat"):
        running.step()

    # The batch that failed is not lost.
    monkeypatch.undo()
    lengths = running._lessons.corpus.lengths[3 * running.steps_done :][:3]
    assert running.step()["tokens"] == lengths.sum()
