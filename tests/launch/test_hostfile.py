"""Hostfiles, and the commands that reach their hosts."""

import os
import socket
from pathlib import Path

import pytest

from hotspa_jax.errors import InputError
from hotspa_jax.launch.hostfile import Host, read_hostfile
from hotspa_jax.launch.sites import Ssh, host_sites
from tests.launch.jobs import run


@pytest.fixture(autouse=True)
def _names_resolve_without_a_server(monkeypatch):
    resolve, names = socket.getaddrinfo, {"me.lab": "127.0.1.1", "other.lab": "192.0.2.1"}

    def look_up(host, port, **options):
        return resolve(names.get(host, host), port, **options, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


def read(content):
    Path("hosts").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_hostfile(Path("hosts"))


def test_the_forms_that_people_write_are_read():
    text = "\ufeff10.0.0.1 slots=8\r\n\r\n# spare\r\n  me@gpu-2.lab\tslots = 4 max_slots=8 # old\r\nfd00::3\r\nd\nd"
    assert read(text) == [Host("10.0.0.1", 8), Host("gpu-2.lab", 4, "me"), Host("fd00::3"), Host("d", 2)]


@pytest.mark.parametrize(
    "line", ["b lots=8", "b slots=0", "b slots=", "b 8", "b slots=1 slots=2", "slots=8", "b:8", "-v", "b;c", "$HOME"]
)
def test_a_bad_line_is_named(line):
    with pytest.raises(InputError) as error:
        read(f"a slots=8\n\n{line}\n")
    assert f"hosts, line 3 ({line!r})" in str(error.value)


@pytest.mark.parametrize(("content", "message"), [("# none\n", "names no host"), ("a".encode("utf-16"), "UTF-8")])
def test_a_file_without_hosts_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_paths_reach_the_remote_shell_as_they_are(tmp_path, monkeypatch):
    folder = tmp_path / "it's a $(folder); & more"
    folder.mkdir()
    python = folder / "my python"
    python.write_text('#!/bin/sh\npwd; echo "$PYTHONPATH"\n')
    python.chmod(0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONPATH", "a b:`c`")
    *ssh, remote = Ssh(2222, ["ConnectTimeout=3"], str(python)).command(Host("gpu1", user="me"))
    monkeypatch.chdir(tmp_path)
    assert run("sh", "-c", remote, PYTHONPATH="").stdout.splitlines() == [str(folder), "a b:`c`"]
    assert ssh[:8] == ["ssh", "-T", "-p", "2222", "-l", "me", "-o", "ConnectTimeout=3"]
    assert ssh[-2:] == ["--", "gpu1"]


def test_workers_get_the_variables_that_matter_but_not_on_a_command_line(monkeypatch):
    given = {"HF_TOKEN": "private", "NCCL_DEBUG": "WARN", "MINE": "1", "OTHER": "2", "CUDA_VISIBLE_DEVICES": "3"}
    stores = dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), "mine")
    monkeypatch.setattr(os, "environ", given | stores)
    by_gpu, whole = host_sites([Host("a", 8), Host("b")], Ssh(variables=["MINE"]))
    assert whole.processes == 1
    assert whole.variables == {"HF_TOKEN": "private", "NCCL_DEBUG": "WARN", "MINE": "1", **stores}
    assert (by_gpu.processes, by_gpu.variables) == (8, whole.variables | {"HOTSPA_GPUS": "1"})
    assert "private" not in " ".join(whole.command)
    with pytest.raises(InputError, match="--env MISSING"):
        host_sites([Host("a")], Ssh(variables=["MISSING"]))


def test_this_machine_needs_no_ssh_and_is_known_to_others_by_its_name():
    here, there = host_sites([Host("localhost", 2), Host("b", 2)], Ssh())
    assert "ssh" not in here.command and there.command[0] == "ssh"
    assert here.address == socket.gethostname()
    assert host_sites([Host("b", 2)], Ssh())[0].address == "127.0.0.1"


def test_any_name_of_this_machine_needs_no_ssh():
    sites = host_sites([Host("me.lab"), Host("other.lab"), Host("alias"), Host("me.lab", user="you")], Ssh())
    assert [site.command[0] == "ssh" for site in sites] == [False, True, True, True]
    assert sites[0].address == "me.lab"
