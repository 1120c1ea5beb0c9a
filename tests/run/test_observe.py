from types import SimpleNamespace

import pytest

from hotspa_jax.run.observe import usage


def device(kind, peak, process=0):
    return SimpleNamespace(
        device_kind=kind, process_index=process, memory_stats=lambda: peak and {"peak_bytes_in_use": peak}
    )


def test_mfu_counts_every_device_and_memory_only_this_processs():
    devices = [device("NVIDIA H100 80GB HBM3", peak, process) for peak, process in [(5, 0), (7, 0), (9, 1), (9, 1)]]
    assert usage(devices, flops=2 * 989e12, seconds=2) == {"mfu": pytest.approx(0.25), "peak_memory_bytes": 7}


@pytest.mark.parametrize(("kind", "peak"), [("cpu", None), ("NVIDIA L4", 3)])
def test_what_a_device_does_not_tell_is_none(kind, peak):
    assert usage([device(kind, peak)], flops=1e12, seconds=1) == {"mfu": None, "peak_memory_bytes": peak}
