"""The hostfile path, against a real sshd on each of the rig's hosts."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks import rig as the_rig
from tests.launch.jobs import HOTSPA, survivors, wait_for
from tests.oracle import assert_matches, read_metrics, write_config

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
PORT = 2222

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not (SSHD and shutil.which("tc")), reason="needs root, sshd and iproute2"),
]


@pytest.fixture
def built():
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(the_rig.build())
        except subprocess.CalledProcessError as error:  # root in a container may lack the right
            pytest.skip(f"cannot make network namespaces here: `{' '.join(error.cmd)}` failed")
        yield hosts


@pytest.fixture
def rig(built, tmp_path):
    key = tmp_path / "key"  # serves as the hosts' and as the user's
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("known").write_text(f"* {Path('key.pub').read_text()}")
    Path("hosts").write_text("".join(f"{address} slots=1\r\n" for address in the_rig.ADDRESSES))
    Path("/run/sshd").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("/")  # so that sshd does not count among a job's survivors
        for host, address in enumerate(the_rig.ADDRESSES):
            config = tmp_path / f"sshd-{host}"
            config.write_text(
                f"ListenAddress {address}:{PORT}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nPidFile {config}.pid\n"
                "StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            )
            built.start(host, [SSHD, "-D", "-f", str(config)])
            wait_for(Path(f"{config}.pid").exists)
    return built


def ssh_options():
    options = [f"IdentityFile={Path('key').resolve()}", "IdentityAgent=none", "UserKnownHostsFile=known"]
    return [f"--ssh-port={PORT}", *(f"--ssh-option={option}" for option in options)]


def launch(rig, config, *more):
    """On the first host, which it too reaches over SSH."""
    return rig.start(0, [*HOTSPA, "launch", "--hostfile=hosts", *ssh_options(), f"--config={config}", *more])


def test_the_oracle_case_holds_and_a_cut_link_ends_the_job(rig, tmp_path, capfd):
    job = launch(rig, write_config(tmp_path, 1, [{"max_len": 256}], steps=10**6))
    log = tmp_path / "run/metrics.jsonl"
    wait_for(lambda: job.poll() is not None or (log.exists() and log.read_text().count("\n") >= 4), 600)
    assert job.poll() is None
    rig.cut_link()
    wait_for(lambda: not survivors(tmp_path), 60)
    assert job.wait() != 0
    output = capfd.readouterr()
    assert "2 x cpu on 2 hosts" in output.out
    # The launcher and the watchdog both notice, and whichever is first ends the job.
    cut_off = the_rig.ADDRESSES[1]
    assert "which ends the job" in output.err or f"no answer from process 1 on {cut_off}," in output.err
    assert_matches(read_metrics(tmp_path)[:4])


def test_a_host_without_the_python_is_named(rig, tmp_path, capfd):
    assert launch(rig, write_config(tmp_path, 1, [{"max_len": 256}]), "--python=/no such/python").wait(120) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("error: cannot start on 10.77.0.") and "/no such/python" in line
    wait_for(lambda: not survivors(tmp_path))
