"""Real training on several processes, and the token cache that they share."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.launch.jobs import HOTSPA, ROOT, THREE_STRATEGIES, finish, run, start, supervised, survivors, wait_for
from tests.oracle import assert_matches, read_metrics, write_config

# With two devices a process, some stages lie across processes, some share one, and most processes lack some.
UNEQUAL_STAGES = [
    {
        "max_len": 32,
        "stages": [{"devices": 1, "layers": 1}, {"devices": 3, "layers": 2}, {"devices": 4, "layers": 1, "tp": 2}],
        "schedule": "zero_bubble",
    },
    {"max_len": 128, "tp": 2},
    {"max_len": 256, "stages": [{"devices": 6, "layers": 3, "cp": 3}, {"devices": 2, "layers": 1, "tp": 2}]},
]


def test_data_builds_the_cache_without_a_backend(tmp_path):
    config = write_config(tmp_path, 1, [{"max_len": 256}])
    first, second = (run(*HOTSPA, "data", "--config", config, JAX_PLATFORMS="absent") for _ in range(2))
    assert first.stdout.startswith("Tokenizing") and first.stdout.endswith(second.stdout)
    assert second.returncode == 0
    assert second.stdout.startswith("64 documents, 2,949 tokens; 1 of one token, with no target\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "buckets"),
    [
        pytest.param(2, THREE_STRATEGIES, marks=pytest.mark.exhaustive),
        pytest.param(4, [{"max_len": 256, "tp": 4, "pp": 2}], marks=pytest.mark.exhaustive),
        pytest.param(4, [{"max_len": 256, "cp": 4, "min_cp": 1, "overlap_home": True}], marks=pytest.mark.exhaustive),
        (4, UNEQUAL_STAGES),
    ],
    ids=["2 x 4", "4 x 2", "groups and edge rounds", "stages"],
)
def test_the_oracle_case_holds_through_launch(processes, buckets, tmp_path):
    config = write_config(tmp_path, 8 // processes, buckets)
    result = run(*HOTSPA, "launch", "--processes", processes, "--config", config)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("step 4/4") == 1 and "Gloo" not in result.stdout
    assert_matches(read_metrics(tmp_path))
    assert not survivors(tmp_path)


FAILING_STAGE = """
import os
from hotspa_jax import cli
from hotspa_jax.step.walker import PipelineWalker

run_pass, passes = PipelineWalker._run_pass, []

def failing(self, entry, *rest):
    passes.append(entry)
    if entry.stage == 1 and len(passes) == 3:
        raise ValueError("RESOURCE_EXHAUSTED: no room in the second stage")
    return run_pass(self, entry, *rest)

PipelineWalker._run_pass = failing
raise SystemExit(cli.main(["train", "--config", "config.yaml"]))
"""


@pytest.mark.slow
def test_a_failure_in_one_stage_ends_the_job_and_is_named(tmp_path):
    write_config(tmp_path, 1, [{"max_len": 256, "stages": [{"devices": 1, "layers": 2}] * 2}])
    result = run(*supervised(FAILING_STAGE, 2))
    assert result.returncode != 0 and "ran out of memory (RESOURCE_EXHAUSTED: no room in the second" in result.stderr
    assert not survivors(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
def test_the_oracle_case_holds_under_mpirun_and_sigterm_saves(tmp_path):
    config = write_config(tmp_path, 1, [{"max_len": 256}], steps=10**6, checkpoint={"every": 10**6})
    Path("hosts").write_text("localhost slots=2\n")
    root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    job = start(ROOT / "launch/mpi.sh", "hosts", config, PYTHON=sys.executable, **root)
    log = tmp_path / "run/metrics.jsonl"
    wait_for(lambda: job.poll() is not None or (log.exists() and log.read_text().count("\n") >= 4), 600)
    job.send_signal(signal.SIGTERM)
    result = finish(job)
    assert result.returncode == 0, result.stderr
    assert "2 x cpu" in result.stdout and f"saved at step {len(read_metrics(tmp_path))} " in result.stdout
    assert_matches(read_metrics(tmp_path)[:4])
    assert not survivors(tmp_path)


SLOW_AND_WATCHED = """
import json, os, time
from pathlib import Path
from hotspa_jax import Trainer, load_config
from hotspa_jax.data import cache, corpus
from hotspa_jax.distributed import startup
from hotspa_jax.step.update import EvenUpdate

startup.HEARTBEAT_SECONDS = 6
me, numbers = os.environ["HOTSPA_PROCESS_ID"], []
write, read, compile = cache.write_store, corpus.Corpus.read, EvenUpdate.compile
EvenUpdate.compile = lambda self: (time.sleep(35 * int(me)), compile(self))  # longer than Gloo waits
cache.write_store = lambda *arguments: (Path(f"built-{me}").touch(), time.sleep(8), write(*arguments))
corpus.Corpus.read = lambda self, own: numbers.append(list(map(int, own))) or read(self, own)
Trainer(load_config("config.yaml", ["steps=1"])).fit()
Path(f"read-{me}").write_text(json.dumps(numbers[0]))
time.sleep(8 * int(me))
"""


@pytest.mark.slow
def test_slow_is_no_failure_and_each_process_reads_its_own_documents(tmp_path):
    write_config(tmp_path, 1, [{"max_len": 256}])
    result = run(*supervised(SLOW_AND_WATCHED, 2))
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("built-*"))) == 1
    first, second = (json.loads(Path(f"read-{n}").read_text()) for n in range(2))
    assert first and second and sorted(first + second) == list(range(16))
