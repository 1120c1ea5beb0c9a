"""Bytes and time of every switch between the rig's dp x tp x pp layouts, beside JAX's own two ways.

Run as root: python benchmarks/switch.py
"""

import argparse
import ast
import itertools
import json
import os
import statistics
from collections.abc import Callable

import jax
import numpy as np
import rig
import timing
from jax import NamedSharding, P
from jax.sharding import Mesh

from hotspa_jax.meshes.layouts import ROLES, WeightSpec
from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.reshard import plan, reshard
from hotspa_jax.reshard.audit import find_collectives
from hotspa_jax.reshard.trees import programs

LAYOUTS = [degrees for degrees in itertools.product((4, 2, 1), repeat=3) if np.prod(degrees) == rig.PROCESSES]
WEIGHTS = weight_specs(resolve_architecture(rig.MODEL))


def shardings(dp: int, tp: int, pp: int, weights: dict[str, WeightSpec] = WEIGHTS) -> dict[str, NamedSharding]:
    """The mesh that a JAX user would write: one device order, with tensor shards innermost."""
    mesh = Mesh(np.reshape(jax.devices(), (pp, dp, tp)), ("pp", "dp", "tp"))
    axes = {name: role for name, role in ROLES.items() if role in mesh.axis_names}
    return {name: NamedSharding(mesh, P(*map(axes.get, weight.axes))) for name, weight in weights.items()}


def on_link(move: Callable[[], object]) -> int:
    timing.barrier()
    before = rig.link_bytes()
    jax.block_until_ready(move())
    timing.barrier()
    return rig.link_bytes() - before


def measure(source: tuple[int, ...], target: tuple[int, ...], repeats: int) -> dict:
    random, here, there = np.random.default_rng(0), shardings(*source), shardings(*target)
    whole = {name: random.random(weight.shape, np.float32) for name, weight in WEIGHTS.items()}
    tree = {name: jax.make_array_from_callback(x.shape, here[name], x.__getitem__) for name, x in whole.items()}
    identity = jax.jit(lambda tree: tree, out_shardings=there)
    contenders = {
        "ours": lambda: reshard(tree, there),
        "device_put": lambda: jax.device_put(tree, there),
        "jit": lambda: identity(tree),
    }
    for move in contenders.values():
        for name, array in move().items():
            [shard] = array.addressable_shards
            np.testing.assert_array_equal(shard.data, whole[name][shard.index])
    seconds, planned = timing.interleaved(contenders, repeats), plan(tree, there)
    collectives = [c for program in programs(tree, there) for c in find_collectives(program, rig.PROCESSES)]
    return {
        "source": source,
        "target": target,
        "planned_bytes": planned.bytes_received,
        "compiled_bytes": sum(c.bytes_received * c.times for c in collectives),
        "planned_between_hosts": planned.bytes_between_hosts,
        "link_bytes": {name: on_link(move) for name, move in contenders.items()},
        "ms": {name: 1e3 * float(np.median(times)) for name, times in seconds.items()},
        "spread_ms": {name: 1e3 * timing.spread(times) for name, times in seconds.items()},
    }


def report(rows: list[dict]) -> None:
    print(
        "| dp,tp,pp | MB planned | between hosts | on the link: ours, device_put, jit | ours, ms | device_put | jit |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    slower = []
    for row in rows:
        name = " to ".join(",".join(map(str, row[end])) for end in ("source", "target"))
        link = ", ".join(f"{n / 1e6:.1f}" for n in row["link_bytes"].values())
        times = [f"{ms:.1f} ± {row['spread_ms'][key]:.1f}" for key, ms in row["ms"].items()]
        planned = [f"{row[key] / 1e6:.1f}" for key in ("planned_bytes", "planned_between_hosts")]
        print("|", " | ".join([name, *planned, link, *times]), "|")
        best = min(("device_put", "jit"), key=row["ms"].get)
        row["speedup"] = row["ms"][best] / row["ms"]["ours"]
        if row["ms"]["ours"] - row["ms"][best] > row["spread_ms"]["ours"] + row["spread_ms"][best]:
            slower.append(name)
    crossing = [row for row in rows if row["planned_between_hosts"]]
    summary = {
        "geometric_mean_speedup": statistics.geometric_mean(row["speedup"] for row in rows),
        "slower_beyond_noise": slower,
        "worst_compiled_over_planned": max(r["compiled_bytes"] / max(r["planned_bytes"], 1) for r in rows),
        "worst_link_over_planned": max(
            (r["link_bytes"]["ours"] / r["planned_between_hosts"] for r in crossing), default=1
        ),
    }
    print(json.dumps({"switches": rows, **summary}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument("--pair", nargs=2, action="append", type=ast.literal_eval, metavar="DP,TP,PP", help="only this")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns at length about each of its own detours
    if rig.enter():
        pairs = arguments.pair or itertools.permutations(LAYOUTS, 2)
        rows = [measure(source, target, arguments.repeats) for source, target in pairs]
        if jax.process_index() == 0:
            report(rows)


if __name__ == "__main__":
    main()
