"""What hot switching gains on the rig, over static training and over PyTorch, under one memory cap.

Run as root: python benchmarks/hot_switch.py [--lengths FILE] [--plot FILE] [--search]
"""

import argparse
import functools
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import jax
import lengths
import numpy as np
import rig
import timing
from contenders import CONTEXT, OPTIMIZER, Buckets, Documents, Ours, first_weights, layouts

SCALE = 16
CAP = 1.05  # times the peak of hand_picked

CONTENDERS: dict[str, Buckets] = {
    "hot": [{"max_len": 256}, {"max_len": 1024, "tp": 2}, {"max_len": CONTEXT, "tp": 2, "cp": 2, "remat": "selective"}],
    "hand_picked": [{"max_len": 256}, {"max_len": 1024, "tp": 2}, {"max_len": CONTEXT, "tp": 4}],
    "recompute_only": [
        {"max_len": 1024, "tp": 2, "cp": 2},
        {"max_len": CONTEXT, "tp": 2, "cp": 2, "remat": "selective"},
    ],
    # The winners of --search. Two tie for best_static, so both run and the faster counts.
    "static": [{"max_len": CONTEXT, "tp": 4}],
    "static_pp": [{"max_len": CONTEXT, "tp": 2, "pp": 2, "remat": "full"}],
    "static_cp": [{"max_len": CONTEXT, "tp": 2, "cp": 2, "remat": "selective"}],
}
FINALISTS = {"static_pp", "static_cp"}


def draw_batches(count: int, documents: int, path: Path | None) -> list[Documents]:
    sizes = np.clip(-(-lengths.draw(count * documents, documents, path) // SCALE), 2, CONTEXT)
    random = np.random.default_rng(0)
    return [[random.integers(0, 256, n, np.int32) for n in batch] for batch in sizes.reshape(count, documents)]


def race(contenders: dict[str, Any], batches: list[Documents]) -> dict[str, Any]:
    """All start from the same weights and take the same batches, so they must also see the same losses."""
    weights, losses, steps = first_weights(), {name: [] for name in contenders}, {}

    def step(name: str, works: Any) -> None:
        losses[name].append(contenders[name].step(next(works)))

    for name, contender in contenders.items():
        contender.start(weights)
        steps[name] = functools.partial(step, name, iter([contender.prepare(batch) for batch in batches]))
    seconds = timing.interleaved(steps, len(batches))
    first = next(iter(contenders))
    for name in contenders:
        np.testing.assert_allclose(losses[name], losses[first], rtol=1e-3, err_msg=f"{name} trains something else")
    # Batches differ far more than runs do, so ratios are taken batch by batch.
    ratios = {name: seconds[name] / seconds[first] for name in contenders if name != first}
    if ratios.keys() >= FINALISTS:
        best = min(FINALISTS, key=lambda name: float(np.median(ratios[name])))
        seconds["best_static"], ratios["best_static"] = seconds[best], ratios[best]
    return {
        "seconds": {name: float(np.median(times)) for name, times in seconds.items()},
        "mean_seconds": {name: float(times.mean()) for name, times in seconds.items()},
        "seconds_spread": {name: timing.spread(times) for name, times in seconds.items()},
        "speedup": {name: float(np.median(ratio)) for name, ratio in ratios.items()},
        "speedup_spread": {name: timing.spread(ratio) for name, ratio in ratios.items()},
    }


def warm_up(contenders: dict[str, Any]) -> None:
    """One document for each bucket, so that every group of processes has met before the clock starts."""
    race(contenders, [[np.ones(n, np.int32) for n in (256, 256, 256, 256, 512, 512, 1024, 1024, CONTEXT)]])


def show(title: str, result: dict[str, Any], peaks: dict[str, int]) -> None:
    if jax.process_index() == 0:
        print(f"\n{title}\n| contender | seconds a step | over the first | peak, MB |\n|---|--:|--:|--:|")
        for name, seconds in result["seconds"].items():
            ratio = f"{result['speedup'].get(name, 1):.2f} ± {result['speedup_spread'].get(name, 0):.2f}"
            peak = f"{peaks[name] / 1e6:.1f}" if name in peaks else ""
            print(f"| {name} | {seconds:.2f} ± {result['seconds_spread'][name]:.2f} | {ratio} | {peak} |", flush=True)


def compare(options: argparse.Namespace) -> dict[str, Any]:
    ours = {name: Ours(b, "by_length" if name == "hand_picked" else "by_cost") for name, b in CONTENDERS.items()}
    peaks = {name: contender.peak_bytes for name, contender in ours.items()}
    cap = CAP * peaks["hand_picked"]
    if over := [name for name in peaks if peaks[name] > cap]:
        raise SystemExit(f"{over} pass the memory cap of {cap:.0f} bytes: {peaks}")
    contenders: dict[str, Any] = dict(ours)
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        from torch_llama import Fsdp

        # PyTorch has no compiled program to hold against the cap, so it runs both ways.
        contenders["pytorch"] = Fsdp(jax.process_index(), OPTIMIZER, recompute=True)
        contenders["pytorch_no_recompute"] = Fsdp(jax.process_index(), OPTIMIZER, recompute=False)
    warm_up(contenders)

    batches = draw_batches(options.repeats, 256, options.lengths)
    show("256 documents", result := race(contenders, batches), peaks)
    show("64 documents", small := race(contenders, draw_batches(options.repeats, 64, options.lengths)), peaks)
    # Without a pipeline's bubble, static_cp is the faster on so few rows. Many turns, since the gap is small.
    few, alike = {"hot": ours["hot"], "best_static": ours["static_cp"]}, [np.ones(CONTEXT, np.int32)] * 2
    show(f"2 documents of {CONTEXT}", one_length := race(few, [alike] * 4 * options.repeats), peaks)

    typical = sorted(batches, key=lambda batch: sum(map(len, batch)))[len(batches) // 2]
    parts = {name: contender.parts(contender.prepare(typical)) for name, contender in ours.items()}
    shares = {name: seconds / sum(parts["hot"].values()) for name, seconds in parts["hot"].items()}
    return {
        **result,
        "switch_share": shares["switches"],
        "home_share": shares["from and to home"],
        "documents_64": small,
        "one_length": one_length,
        "parts": parts,
        "peak_bytes": peaks,
        "cap_bytes": int(cap),
    }


def screen() -> list[dict[str, Any]]:
    """Each single strategy that fits the cap, with the least recompute that lets it. This needs no rig."""
    jax.config.update("jax_num_cpu_devices", rig.PROCESSES)
    cap, fitting = CAP * Ours(CONTENDERS["hand_picked"]).peak_bytes, []
    for layout in layouts():
        least = None
        for remat in ("full", "selective", "none"):
            bucket = {"max_len": CONTEXT, **layout, "remat": remat}
            peak = Ours([bucket]).peak_bytes
            print(f"{bucket}: {peak / cap:.2f} of the cap", flush=True)
            if peak > cap:
                break
            least = bucket
        fitting += [least] if least else []
    return fitting


def search(fitting: list[dict[str, Any]], options: argparse.Namespace) -> dict[str, Any]:
    contenders = {" ".join(f"{k} {v}" for k, v in list(bucket.items())[1:]): Ours([bucket]) for bucket in fitting}
    warm_up(contenders)
    result = race(contenders, draw_batches(options.repeats, 256, options.lengths))
    show("single strategies that fit", result, {name: c.peak_bytes for name, c in contenders.items()})
    return result


def plot(parts: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = {name for seconds in parts.values() for name in seconds}
    buckets = sorted((name for name in names if name.startswith("to ")), key=lambda name: int(name[3:]))
    colors = dict(zip(buckets[::-1], ["#08306b", "#2171b5", "#6baed6", "#c6dbef", "#eef5fc"], strict=False))
    colors |= {"switches": "#d7301f", "from and to home": "#fdae6b", "update": "#969696"}
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, left = figure.subplots(), np.zeros(len(parts))
    for name in [*buckets, "switches", "from and to home", "update"]:
        widths = [seconds.get(name, 0) for seconds in parts.values()]
        axes.barh(
            list(parts), widths, left=left, color=colors[name], label=f"bucket {name}" if name in buckets else name
        )
        left = left + widths
    axes.set(xlabel="seconds of one step of 256 documents, measured on the CPU rig", xlim=(0, 1.02 * left.max()))
    axes.invert_yaxis()
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=Path, help="a document's token count on each line (default: Wikipedia's)")
    parser.add_argument("--repeats", type=int, default=5, help="batches that each contender takes")
    parser.add_argument("--plot", type=Path, default=Path("runs/hot_switch.png"), help="time by bucket and switch")
    parser.add_argument("--search", action="store_true", help="instead, time every single strategy that fits")
    options = parser.parse_args()
    try:
        draw_batches(1, 1, options.lengths)
    except (OSError, ValueError) as error:
        parser.error(f"--lengths {options.lengths}: {error}")
    if options.search and "FITTING" not in os.environ:
        os.environ["FITTING"] = json.dumps(screen())
    if rig.enter():
        result = search(json.loads(os.environ["FITTING"]), options) if options.search else compare(options)
        if jax.process_index() == 0:
            if not options.search:
                plot(result["parts"], options.plot)
            print(json.dumps(result))


if __name__ == "__main__":
    main()
