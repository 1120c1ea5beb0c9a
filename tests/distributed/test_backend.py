import os
import subprocess
import sys

import jax
import pytest

from hotspa_jax.distributed import backend
from hotspa_jax.distributed.backend import backend_variables, configure_backend


def test_the_installed_xla_knows_every_flag():
    """One that it does not know aborts the process."""
    variables = backend_variables({}, several_processes=True, pool_share=0.9) | {"JAX_PLATFORMS": "cpu"}
    variables["XLA_FLAGS"] += "".join(f" --{name}={value}" for name, value in backend.MIXED_GPUS_FLAGS.items())
    script = "import jax; print(jax.jit(lambda x: x + 1)(1))"
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert result.stdout == "2\n", result.stderr


def test_only_a_job_of_several_processes_gives_up_autotuning(monkeypatch):
    monkeypatch.setattr(backend, "join_job", lambda: None)
    for processes, tunes in (("1", True), ("2", False)):
        job = {"HOTSPA_PROCESSES": processes, "HOTSPA_PROCESS_ID": "0", "HOTSPA_COORDINATOR": "127.0.0.1:1"}
        monkeypatch.setattr(os, "environ", job)
        configure_backend(None, 0.9)
        assert ("--xla_gpu_autotune_level=0" not in job["XLA_FLAGS"]) == tunes


@pytest.mark.parametrize(("other", "schedules"), [("NVIDIA A10", True), ("NVIDIA H100 PCIe", False)])
def test_only_a_job_of_unlike_gpus_gives_up_the_scheduler(monkeypatch, other, schedules):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(backend, "join_job", lambda: None)
    monkeypatch.setattr(backend, "backend_has_started", lambda: False)
    monkeypatch.setattr(backend.peers, "count", lambda: 2)
    monkeypatch.setattr(backend.peers, "exchange", lambda *_, **__: {0: ["NVIDIA A10"] * 2, 1: [other]})
    configure_backend(None, 0.9)
    assert ("--xla_gpu_enable_latency_hiding_scheduler=false" not in os.environ["XLA_FLAGS"]) == schedules


def test_the_users_settings_win_and_a_second_call_adds_nothing():
    theirs = {
        "XLA_FLAGS": "--xla_gpu_autotune_level=4 --xla_gpu_executable_terminate_timeout=60",
        "NCCL_NCHANNELS_PER_NET_PEER": "2",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5",
    }
    ours = backend_variables(theirs, several_processes=True, pool_share=0.9)
    assert list(ours) == ["XLA_FLAGS"] and ours["XLA_FLAGS"].endswith(theirs["XLA_FLAGS"])
    names = [flag.partition("=")[0] for flag in ours["XLA_FLAGS"].split()]
    assert len(names) == len(set(names))
    assert backend_variables(theirs | ours, several_processes=True, pool_share=0.9) == {}


def test_flags_that_come_too_late_for_gpus_are_reported(monkeypatch, caplog):
    jax.devices()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    configure_backend(None, 0.9)
    configure_backend(None, 0.9)
    (warning,) = caplog.records
    assert "--xla_gpu_first_collective_call_terminate_timeout_seconds=" in warning.message


@pytest.mark.parametrize(("given", "taken"), [("cuda", "cuda,cpu"), ("cpu,cuda", "cpu,cuda"), ("", "")])
def test_the_cpu_stays_available_for_quantizing(monkeypatch, given, taken):
    before = jax.config.jax_platforms
    monkeypatch.setattr(backend, "backend_has_started", lambda: False)
    jax.config.update("jax_platforms", given)
    try:
        backend.include_cpu_backend()
        assert jax.config.jax_platforms == taken
    finally:
        jax.config.update("jax_platforms", before)
