import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import rig

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def last_line(script, *arguments):
    done = subprocess.run(
        [sys.executable, BENCHMARKS / script, *arguments], check=True, stdout=subprocess.PIPE, text=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def namespaces():
    return subprocess.run(["ip", "netns", "list"], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def needs_rig():
    try:
        with rig.build():
            pass
    except (SystemExit, subprocess.CalledProcessError):
        pytest.skip("needs root, iproute2 and network namespaces")


@pytest.mark.slow
def test_one_gpu_runs_at_toy_size():
    assert last_line("one_gpu.py", "--toy")["hotspa"]["tokens_per_second"] > 0


@pytest.mark.slow
def test_the_link_carries_what_the_plan_says(needs_rig):
    [switch] = last_line("switch.py", "--repeats", "1", "--pair", "1,4,1", "4,1,1")["switches"]
    assert switch["compiled_bytes"] == switch["planned_bytes"]
    assert switch["link_bytes"]["ours"] == pytest.approx(switch["planned_between_hosts"], rel=0.05)


def test_the_rig_is_removed_after_a_failure(needs_rig):
    with pytest.raises(SystemExit, match="failed on the rig"), rig.build() as built:
        built.run_job(["sh", "-c", 'test "$RIG_RANK" != 3 && exec sleep 60'])
    assert not any(name in namespaces() for name in built.namespaces)
    assert all(process.poll() is not None for process in built.processes)
