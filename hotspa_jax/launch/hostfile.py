"""Reads MPI-style hostfiles: a line `ADDRESS slots=8` for each host, which may also say `spare`."""

import dataclasses
import re
from pathlib import Path

from hotspa_jax.distributed.addresses import HOST
from hotspa_jax.errors import InputError

SPARE = "spare"
_SETTING = re.compile(r"(slots|max[_-]slots)=([1-9]\d{0,3})", re.A)


@dataclasses.dataclass(frozen=True)
class Host:
    address: str
    slots: int | None = None  # processes, of one GPU each; None is one process with all of the host's GPUs
    user: str | None = None
    is_spare: bool = False  # it runs only in the place of one that does not answer


def read_hostfile(path: Path) -> list[Host]:
    """The hosts in the order of their first lines. As in MPI, a host named again gets more slots."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: a hostfile should be UTF-8 text, and this is not") from None
    hosts: dict[str, Host] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        words = re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
        if words:
            host = _parse(words, f"{path}, line {number} ({line.strip()!r})")
            if earlier := hosts.get(host.address):
                if earlier.is_spare != host.is_spare:
                    raise InputError(f"{path}, line {number}: {host.address} is a spare on only some of its lines")
                host = dataclasses.replace(earlier, slots=(earlier.slots or 1) + (host.slots or 1))
            hosts[host.address] = host
    if not hosts:
        raise InputError(f"{path}: names no host; a line looks like `10.0.0.1 slots=8`")
    if all(host.is_spare for host in hosts.values()):
        raise InputError(f"{path}: names only spares; a spare runs in the place of another host")
    return list(hosts.values())


def _parse(words: list[str], where: str) -> Host:
    name, *rest = words
    host = HOST.fullmatch(name)
    if not host:
        raise InputError(f"{where}: {name!r} is not a host name or address; a line looks like `10.0.0.1 slots=8`")
    settings: dict[str, int] = {}
    for word in (word for word in rest if word != SPARE):
        setting = _SETTING.fullmatch(word)
        if not setting:
            expected = "after the host comes slots=N, with N from 1 to 9999, or spare"
            raise InputError(f"{where}: cannot use {word!r}; {expected}")
        key, value = setting.groups()
        if key in settings:
            raise InputError(f"{where}: gives {key} twice")
        settings[key] = int(value)
    # As in MPI, max_slots stands in where there is no slots.
    slots = settings.get("slots") or min(settings.values(), default=None)
    return Host(host["address"], slots, host["user"], is_spare=SPARE in rest)
