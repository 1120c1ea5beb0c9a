import dataclasses
import itertools
import json
import logging
from types import SimpleNamespace

import jax
import pytest

from hotspa_jax import Trainer, load_config, storage
from hotspa_jax.cli import main
from hotspa_jax.console import RunConsole
from hotspa_jax.costs.network import Network
from hotspa_jax.costs.profiles import read_profile
from hotspa_jax.data.corpus import corpus_for
from hotspa_jax.distributed import restarts
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.planner import auto as module
from hotspa_jax.planner.auto import Auto
from hotspa_jax.planner.training_search import TrainingSearch
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.memory import Peaks
from hotspa_jax.tools import profile as profiler
from tests import oracle, tiny
from tests.planner import cases


def test_auto_trains_the_oracle_and_keeps_its_plan_for_the_resume(tmp_path, monkeypatch):
    path = oracle.write_config(tmp_path, 2, "auto")
    first = Trainer(load_config(path))
    first.step()
    first.save()
    first.close()
    monkeypatch.setattr(TrainingSearch, "best", lambda *_: pytest.fail("planned again"))
    second = Trainer(load_config(path))
    assert second.steps_done == 1 and second.config.buckets == first.config.buckets != ()
    second.fit()
    oracle.assert_matches(oracle.read_metrics(tmp_path))


@pytest.fixture
def auto(tmp_path):
    (tmp_path / "cluster.yaml").write_text("nodes: [{gpu: CPU, gpus: 2, memory: 9 GiB}]")
    job, devices = cases.job(8192, num_hidden_layers=4), jax.devices()[:2]
    planner = job.config.planner.model_copy(update={"cluster": tmp_path / "cluster.yaml"})
    config = job.config.model_copy(update={"output_dir": tmp_path, "planner": planner})
    corpus = corpus_for(config, 256, RunConsole(), [[1] * n for n in (8192, 300, 100, 3000) * 64])
    return Auto(config, job.model, corpus, Hardware.of(config, job.model, devices, (0, 0)))


def compiling(auto, factor, peaks):
    def compile_peak(buckets):
        memory = cases.job(8192, num_hidden_layers=4).memory(2)
        sizes = {bucket: factor * memory.of(bucket).peak for bucket in resolve_buckets(buckets, 2, auto.model)}
        peaks.append(max(sizes.values()))
        return Peaks(0, sizes, 0, 0)

    return compile_peak


def test_a_plan_that_compiles_too_large_gives_way_to_a_leaner_one(auto, caplog):
    auto.choose(compiling(auto, 1.5, peaks := []))
    assert peaks[0] > 0.9 * 9 * 2**30 >= peaks[-1] and "planning again" in caplog.text
    kept = json.loads((auto.config.output_dir / "plan.json").read_text())
    assert 1.5 * kept["predicted_bytes"] == pytest.approx(peaks[-1])


@pytest.mark.parametrize(
    ("failures", "other_hosts", "kind"), [(1, True, RunError), (1, False, InputError), (0, True, InputError)]
)
def test_too_few_hosts_at_a_restart_are_no_bad_input(auto, monkeypatch, failures, other_hosts, kind):
    """So the launcher tries again, and finds the host that was rebooting."""
    for name, value in restarts.variables([restarts.Failure(1.0, "lost b")] * failures, other_hosts).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(TrainingSearch, "best", lambda _: None)
    with pytest.raises(kind, match="nothing fits"):
        auto.choose(compiling(auto, 1, []))


def test_a_near_miss_rules_out_only_the_bucket_that_missed(auto, monkeypatch):
    pool, tried, rooms, search = 0.9 * 9 * 2**30, [], [], Auto._search
    monkeypatch.setattr(
        Auto, "_search", lambda self, room, known: rooms.extend(room.values()) or search(self, room, known)
    )

    def compile_peaks(buckets):
        tried.append(resolve_buckets(buckets, 2, auto.model))
        return Peaks(0, {bucket: pool * (1.02 if bucket == tried[0][-1] else 0.5) for bucket in tried[-1]}, 0, 0)

    auto.choose(compile_peaks)
    assert len(tried) == 2 and tried[1][-1].strategy != tried[0][-1].strategy and rooms == [pool, pool]


def test_a_plan_whose_peak_fits_but_whose_holes_do_not_gives_way(auto):
    pool, tried = 0.9 * 9 * 2**30, []

    def compile_peaks(buckets):
        tried.append(resolve_buckets(buckets, 2, auto.model))
        sizes = {bucket: pool * (0.99 if bucket == tried[0][-1] else 0.5) for bucket in tried[-1]}
        return Peaks(0, sizes, 0, 0, fragmentation=0.03 * pool)

    auto.choose(compile_peaks)
    assert len(tried) == 2 and tried[0][-1] not in tried[1]


def test_each_process_holds_its_stages_against_its_own_pool(auto, monkeypatch):
    """This is the process of the large GPU. That of the small one answers in its place."""
    nodes = cases.node("A100", 1, gib=14), cases.node("A10", 1, gib=6)
    large, small = (0.9 * node.gpu.memory for node in nodes)
    devices = [SimpleNamespace(process_index=rank, memory_stats=lambda: {"bytes_limit": large}) for rank in (0, 1)]
    theirs = iter([small, [1.2 * small, small, [8192]], 1.2, None])  # its pool; a miss, and by how much; then none

    def exchange(own):
        return {rank: json.loads(json.dumps(x)) for rank, x in enumerate([own, next(theirs)]) if x is not None}

    monkeypatch.setattr(module, "peers", SimpleNamespace(exchange=exchange, from_process_0=lambda work: work()))
    searched, search = [], Auto._search
    monkeypatch.setattr(Auto, "_search", lambda *given: searched.append((given[1], search(*given))) or searched[-1][1])
    mixed = dataclasses.replace(auto, hardware=Hardware(devices, Network(nodes)))
    mixed.choose(lambda buckets: Peaks(0, {}, 0.99 * large, 0))  # which is far more than the small pool
    (rooms, first), (then, second) = searched
    assert list(rooms.values()) == [large, small] and "stages" in second["buckets"][-1]
    assert list(then.values()) == [large, pytest.approx(first["predicted_bytes_by_gpu"][1] / 1.2)]


def test_a_kept_plan_is_dropped_for_another_job_and_refused_if_damaged(auto, caplog):
    auto.choose(compiling(auto, 1, []))
    other = dataclasses.replace(auto, config=auto.config.model_copy(update={"precision": "fp16"}))
    with caplog.at_level(logging.WARNING):
        other.choose(compiling(auto, 1, []))
    assert 'planning again, because precision was "bf16" and is now "fp16"' in caplog.text
    two_hosts = dataclasses.replace(auto.hardware, network=Network.of(auto.hardware.network.nodes[0], (0, 1)))
    dataclasses.replace(other, hardware=two_hosts).choose(compiling(auto, 1, []))
    assert 'because cluster was "1 x 2 CPU" and is now "2 x 1 CPU"' in caplog.text
    (auto.config.output_dir / "plan.json").write_text("{")
    with pytest.raises(InputError, match="delete it to plan again"):
        auto.choose(compiling(auto, 1, []))


def test_a_plan_from_before_reduce_between_hosts_is_one_for_fp32(auto, caplog, monkeypatch):
    plan = {"buckets": [{"max_len": auto.config.max_len, "dp": 2}], "predicted_seconds": 1.5, "predicted_bytes": 2e9}
    monkeypatch.setattr(Auto, "_search", lambda *_: plan)
    auto.choose(compiling(auto, 0, []))
    path = auto.config.output_dir / "plan.json"
    old = json.loads(path.read_text())
    del old["made_for"]["reduce_between_hosts"], old["crc32"]
    for value in "fp32", "bf16":
        path.write_text(storage.sealed(old))
        config = auto.config.model_copy(update={"reduce_between_hosts": value})
        dataclasses.replace(auto, config=config).choose(compiling(auto, 0, []))
        assert ("planning again" in caplog.text) == (value == "bf16")


@pytest.mark.parametrize("has_checksum", [True, False], ids=["today's", "an older version's"])
def test_a_kept_plan_that_has_changed_is_never_used(auto, caplog, monkeypatch, has_checksum):
    plan = {"buckets": [{"max_len": auto.config.max_len, "dp": 2}], "predicted_seconds": 1.5, "predicted_bytes": 2e9}
    monkeypatch.setattr(Auto, "_search", lambda *_: plan)
    tried = []

    def choose():
        auto.choose(lambda buckets: tried.append(buckets) or Peaks(0, {}, 0, 0))

    choose()
    path = auto.config.output_dir / "plan.json"
    stored = json.loads(path.read_text())
    whole = json.dumps({key: value for key, value in stored.items() if has_checksum or key != "crc32"}).encode()
    start = whole.index(b'"buckets"')
    for place, bit in itertools.product(range(start, len(whole)), (0, 1, 2)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        caplog.clear()
        try:
            choose()
        except InputError as error:
            assert "plan.json" in str(error)
        assert tried[-1] == tried[0] or (not has_checksum and tried[-1][0].max_len > auto.config.max_len)
        assert not caplog.text or "plan.json" in caplog.text


def network(tmp_path, kind, **texts):
    for key, text in texts.items():
        (tmp_path / key).write_text(text)
    job, device = cases.job(128), SimpleNamespace(platform="gpu", device_kind=kind)
    planner = job.config.planner.model_copy(update={key: tmp_path / key for key in texts})
    return Hardware.of(job.config.model_copy(update={"planner": planner}), job.model, [device], (0,)).network


def test_the_profile_of_a_gpu_that_is_not_listed_serves_it(tmp_path):
    profile = "gpu,tp,layer_index,layer_kind,tokens,forward_seconds\n"
    profile += "NVIDIA RTX 6000 Ada,1,1,layer,1024,0.01\nNVIDIA RTX 6000 Ada,1,1,layer,8192,0.09\n"
    sizes = "memory: 48 GB, flops: 362 TFLOP/s, memory_bandwidth: 864 GB/s, within: 32 GB/s, between: 12.5 GB/s"
    for cluster in {}, {"cluster": f"nodes: [{{gpu: RTX 6000 Ada, gpus: 1, {sizes}}}]"}:
        [gpu] = network(tmp_path, "NVIDIA RTX 6000 Ada", profile=profile, **cluster).gpus
        assert gpu.products < 0.5 * network(tmp_path, "NVIDIA RTX 6000 Ada", **cluster).gpus[0].products


def test_an_a100_does_not_pass_for_the_cluster_files_a10(tmp_path):
    with pytest.raises(InputError, match="has no nodes with this job's GPU, NVIDIA A100-SXM4"):
        network(tmp_path, "NVIDIA A100-SXM4-80GB", cluster="nodes: [{gpu: A10, gpus: 1}]")


def test_a_gpu_that_is_not_listed_gets_a_warning(tmp_path, caplog):
    network(tmp_path, "NVIDIA H100 80GB HBM3")
    assert not caplog.text
    network(tmp_path, "NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    assert "MIG 1g.10gb is not in the table of GPUs, so no MFU is reported" in caplog.text


@pytest.mark.parametrize(("kind", "written"), [("NVIDIA A100-SXM4-40GB", "A100"), ("NVIDIA A10G", "A10")])
def test_files_that_name_only_a_gpus_family_serve_it(tmp_path, kind, written):
    [gpu] = network(tmp_path, kind, cluster=f"nodes: [{{gpu: {written}, gpus: 1, memory: 7 GiB}}]").gpus
    assert gpu.memory == 7 * 2**30
    profile = "gpu,tp,layer_index,layer_kind,tokens,forward_seconds\n"
    profile += f"{written},1,1,layer,1024,0.1\n{written},1,1,layer,8192,0.9\n"
    [gpu] = network(tmp_path, kind, profile=profile).gpus
    assert gpu.products < 0.5 * network(tmp_path, kind).gpus[0].products


def test_a_gpus_own_row_in_a_cluster_file_wins_over_its_familys(tmp_path):
    cluster = "nodes: [{gpu: A100, gpus: 1}, {gpu: A100 40GB, gpus: 1}]"
    assert network(tmp_path, "NVIDIA A100-SXM4-40GB", cluster=cluster).gpus[0].name == "A100 40GB"


def test_a_measured_profile_plans_a_config_that_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(profiler, "SECONDS", 0.002)
    (tmp_path / "cluster.yaml").write_text("nodes: [{gpu: CPU, gpus: 1}]")
    (tmp_path / "profile.csv").write_text("gpu,tp,layer_index,forward_seconds\nH100,1,0,0.5\n")
    config = [*tiny.arguments(tmp_path / "run")[2:], "cpu_devices=1"]
    assert main(["profile", "--out", "profile.csv", *config]) == 0
    other, *lines = read_profile(tmp_path / "profile.csv").measurements
    assert other.gpu == "H100" and [line.layer_kind for line in lines] == ["embedding", "layer", "layer", "head"]
    assert main(["plan", "--cluster", "cluster.yaml", "--profile", "profile.csv", "--out", "plan.yaml", *config]) == 0
    assert main(["train", "--config", "plan.yaml", "steps=1"]) == 0
    assert len(tiny.metrics(tmp_path / "run")) == 1
