"""Bytes a step for HotSPa's ten settings, ours beside HotSPa's scheme. Planned at full size, with no devices.

HotSPa switches weights K times round its strategies and gradients K-1 times, and reduces under each strategy.
It is charged generously here: its switches send only what a device lacks, from inside the host where they can,
and in the order that costs it least; its reductions and its gather of the updated weights run in two levels,
as ours do. It does not forward, so a slice that several devices of a host lack crosses for each of them.
"""

import itertools
import json
import time
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from hotspa_jax import load_config
from hotspa_jax.config import BucketConfig
from hotspa_jax.meshes.layouts import WeightSpec, working_layout
from hotspa_jax.meshes.placement import Placement
from hotspa_jax.meshes.route import Route, choose_route
from hotspa_jax.meshes.strategy import Bucket, resolve_buckets
from hotspa_jax.model.decoder import weight_specs
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.reshard.plans import Move, Plan
from hotspa_jax.reshard.transfers import Hosts, Leg, find_transfers

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
SETTINGS = {"llama2-7b": (8, 16), "llama2-13b": (8, 16), "hotspa-32b": (32,)}
BF16 = np.dtype(jnp.bfloat16)


def split(plans: Sequence[Plan]) -> np.ndarray:
    """Bytes [within hosts, between hosts]."""
    return np.sum([[plan.bytes_within_hosts, plan.bytes_between_hosts] for plan in plans], axis=0)


def unforwarded(weights: dict[str, WeightSpec], here: Placement, there: Placement, hosts: Hosts) -> np.ndarray:
    """Elements [within hosts, between hosts] of a switch in which every device fetches for itself."""
    elements = np.zeros(2, np.int64)
    for weight in weights.values():
        [source], [target] = working_layout(weight, here).parts, working_layout(weight, there).parts
        legs = {leg: t.shapes.prod(axis=1).sum() for leg, t in find_transfers(source, target, hosts).items()}
        elements += [legs[Leg.WITHIN], legs[Leg.CROSS] + legs[Leg.FORWARD]]
    return elements


def hotspa_scheme(weights: dict[str, WeightSpec], statics: Sequence[Route], hosts: Hosts) -> np.ndarray:
    """`statics` are the strategies as static training places them, longest bucket first; that one updates."""
    stops = [next(iter(route.stops.values())) for route in statics]
    reductions = [split([Plan.of(list(r.reduce(s).values()), hosts)]) for r, s in zip(statics, stops, strict=True)]
    gather = split(statics[0].plans()[:1])

    def switches(order: Sequence[int]) -> np.ndarray:
        ring = itertools.pairwise([0, *order, 0])
        total = sum(unforwarded(weights, stops[a], stops[b], hosts) for a, b in ring) * BF16.itemsize
        # A gradient has been reduced, so it moves between shards that have no copies.
        for a, b in itertools.pairwise([*order, 0]):
            sources, targets = statics[a].reduce(stops[a]), statics[b].reduce(stops[b])
            moves = [Move(sources[key].target, targets[key].target, np.dtype(np.float32)) for key in sources]
            total += split([Plan.of(moves, hosts)])
        return total

    return gather + sum(reductions) + min(map(switches, itertools.permutations(range(1, len(stops)))), key=sum)


def compare(name: str, gpus: int, with_8k: bool) -> dict:
    config = load_config(CONFIGS / f"{name}-{gpus}gpu.yaml")
    model, hosts = resolve_architecture(config.model), tuple(gpu // 8 for gpu in range(gpus))
    weights = weight_specs(model)
    buckets = [bucket for bucket in resolve_buckets(config.buckets, gpus, model) if with_8k or bucket.max_len != 8192]
    statics = [choose_route(weights, BF16, [bucket], hosts) for bucket in reversed(buckets)]
    static = split(statics[-1].plans())
    ours, theirs = split(choose_route(weights, BF16, buckets, hosts).plans()), hotspa_scheme(weights, statics, hosts)
    return {
        "setting": f"{name}, {gpus} GPUs" + ("" if with_8k else ", no 8K"),
        "static": static.tolist(),
        "ours": ours.tolist(),
        "hotspa": theirs.tolist(),
        "our_extra": int(sum(ours - static)),
        "hotspa_extra": int(sum(theirs - static)),
    }


def planning_seconds(gpus: int) -> float:
    """To choose 32b's route and plan each of its switches, with nothing cached."""
    config = load_config(CONFIGS / "hotspa-32b-32gpu.yaml")
    model = resolve_architecture(config.model)
    wanted = [BucketConfig(max_len=b.max_len, tp=b.tp, pp=b.pp) for b in config.buckets]
    weights, start = weight_specs(model), time.perf_counter()
    buckets: Sequence[Bucket] = resolve_buckets(wanted, gpus, model)
    choose_route(weights, BF16, buckets, tuple(gpu // 8 for gpu in range(gpus))).plans()
    return time.perf_counter() - start


def main() -> None:
    seconds = {gpus: round(planning_seconds(gpus), 2) for gpus in (32, 1024)}
    rows = [compare(name, n, with_8k) for name, sizes in SETTINGS.items() for n in sizes for with_8k in (True, False)]
    print("GB a step, within + between hosts\n")
    print("| setting | static | ours | HotSPa | our extra | HotSPa's extra |\n|---|--:|--:|--:|--:|--:|")
    for row in rows:
        pairs = [" + ".join(f"{n / 1e9:.0f}" for n in row[key]) for key in ("static", "ours", "hotspa")]
        extras = [f"{row[key] / 1e9:.0f}" for key in ("our_extra", "hotspa_extra")]
        print("|", " | ".join([row["setting"], *pairs, *extras]), "|")
    print(json.dumps({"settings": rows, "planning_seconds": seconds}))


if __name__ == "__main__":
    main()
