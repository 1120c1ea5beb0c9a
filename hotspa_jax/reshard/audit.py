"""Reads the collectives out of a compiled program, to see what XLA really made of it."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)\}", re.MULTILINE)
_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(-start)?\((.*)")


class Collective(NamedTuple):
    kind: str
    bytes_received: int  # from other devices, over all devices, padding included, each time it runs
    times: int  # a loop whose count of turns is a run-time value counts as one turn


def find_collectives(program: jax.stages.Compiled, devices: int) -> list[Collective]:
    computations = {entry or name: body for entry, name, body in _COMPUTATION.findall(program.as_text() or "")}

    def walk(name: str, times: int) -> Iterator[Collective]:
        for line in computations.get(name, "").splitlines():
            if found := _COLLECTIVE.search(line):
                yield Collective(found[2], _bytes_received(devices, *found.groups()), times)
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for called in re.findall(r"(?:body|calls|to_apply|_computations?)=(\{.*?\}|%[\w.-]+)", line):
                for callee in re.findall(r"%([\w.-]+)", called):
                    yield from walk(callee, times * int(turns[1]) if turns else times)

    return list(walk("ENTRY ", 1))


def _bytes_received(devices: int, result: str, kind: str, start: str | None, attributes: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]+)\]", result)
    sizes = [math.prod(map(int, dims.split(","))) * int(bits or 8) // 8 for bits, dims in arrays]
    # An asynchronous form lists its operands before its results.
    size = sum(sizes[len(sizes) // 2 :] if start and kind != "all-reduce" else sizes)
    if kind == "collective-permute":
        pairs = re.findall(r"\{(\d+),(\d+)\}", attributes.partition("source_target_pairs=")[2].partition("}}")[0] + "}")
        return size * sum(sender != receiver for sender, receiver in pairs)
    group = _group_size(attributes.partition("replica_groups=")[2]) or devices
    copies = {"reduce-scatter": group, "all-reduce": 2}.get(kind, 1)
    return devices * size * copies * (group - 1) // group


def _group_size(groups: str) -> int | None:
    """XLA writes groups as a list, as a reshaped range, or as axes of a mesh."""
    if found := re.match(r"\{\{([\d,]+)\}", groups):
        return found[1].count(",") + 1
    if found := re.match(r"\[\d+,(\d+)\]", groups):
        return int(found[1])
    if found := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
        return math.prod(int(size) for axis, size in re.findall(r"('\w+')=(\d+)", found[1]) if axis in found[2])
    return None
