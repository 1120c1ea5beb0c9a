"""The planner's prediction of a bucket's memory against the peak that `hotspa check` compiles for H100s.

With --shipped, the table of docs/gpus.md instead. Needs the `check` extra, and no GPU. Each bucket takes about half a
minute.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from hotspa_jax import load_config
from hotspa_jax.config import Config
from hotspa_jax.costs.memory import MemoryModel
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.costs.stage_memory import memory_by_program
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.stages import StagedPlacement
from hotspa_jax.step.spec import DTYPES
from hotspa_jax.tools.check import check
from hotspa_jax.tools.new_model import model_of

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
SHIPPED = {
    "llama2-7b-8gpu": 8,
    "llama2-7b-16gpu": 16,
    "llama2-13b-8gpu": 8,
    "llama2-13b-16gpu": 16,
    "hotspa-32b-32gpu": 32,
    "pythia-6.9b-warpdrive": 8,
    "llama3-8b-qlora-1gpu": 1,
    "llama3-70b-qlora-1gpu": 1,
}
GPUS = 8
LLAMA3 = {"preset": "llama3-8b", "max_position_embeddings": 65536}
NEOX = {"model": {"preset": "pythia-6.9b"}}
ONE_KV_HEAD = {"model": LLAMA3 | {"num_key_value_heads": 1}}
GATHERING = {"max_len": 65536, "cp": 8, "remat": "full"}
UNEQUAL = [
    {"devices": 2, "layers": 4, "tp": 2, "remat": "selective"},
    {"devices": 2, "layers": 6, "cp": 2},
    {"devices": 4, "layers": 22, "fsdp": 4, "remat": "full"},
]
SPLIT = [{"devices": 2, "layers": 6}, {"devices": 2, "layers": 10}, {"devices": 4, "layers": 16, "tp": 2}]
# The buckets, and what else differs from llama2-7b-8gpu.yaml.
CASES: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
    "neox": ([{"max_len": 2048, "row_tokens": 8192, "pp": 4}], NEOX),
    "neox-tp": ([{"max_len": 2048, "row_tokens": 16384, "tp": 4, "remat": "selective"}], NEOX),
    "lora": ([{"max_len": 4096}], {"model.lora": {"rank": 16}}),
    "lora-fsdp": ([{"max_len": 8192, "fsdp": 8, "remat": "full"}], {"model": LLAMA3 | {"lora": {"rank": 16}}}),
    "qlora-tp": ([{"max_len": 8192, "tp": 4, "fsdp": 2}], {"model.lora": {"rank": 16}, "model.quantize": "nf4"}),
    "compress": ([{"max_len": 8192, "tp": 4}], {"compress": {"bits": 4, "sparsity": "2:4"}}),
    "adamw8bit": ([{"max_len": 8192, "tp": 2, "remat": "selective"}], {"optimizer.name": "adamw8bit"}),
    "tied": ([{"max_len": 8192, "pp": 2}], {"model": LLAMA3 | {"tie_word_embeddings": True}}),
    "fp32": ([{"max_len": 4096, "tp": 4}], {"precision": "fp32"}),
    "uneven": ([{"max_len": 8192, "pp": 4, "layers_per_stage": [7, 10, 9, 6]}], {}),
    "interleaved": ([{"max_len": 8192, "tp": 2, "pp": 4, "interleave": 2}], {}),
    "fsdp-tp": ([{"max_len": 16384, "fsdp": 4, "tp": 2}], {}),
    "cp-gathers": ([GATHERING], ONE_KV_HEAD),
    "switching": ([{"max_len": 4096, "tp": 2, "remat": "full"}, GATHERING], ONE_KV_HEAD),
    "resharding": ([{"max_len": 1024, "tp": 2, "remat": "full"}, {"max_len": 2048, "pp": 2, "remat": "full"}], {}),
    "stages": ([{"max_len": 16384, "stages": UNEQUAL}], {}),
    "zero-bubble": ([{"max_len": 4096, "stages": SPLIT, "schedule": "zero_bubble"}], {}),
}


def compare(name: str, config: Config, gpus: int) -> dict[str, dict[str, float]]:
    model, itemsize = model_of(config), np.dtype(DTYPES[config.precision]).itemsize
    memory = MemoryModel(shape_of(model), itemsize, config.optimizer.name, config.data, gpus)
    buckets, report = resolve_buckets(config.buckets, gpus, model), check(config, "h100", gpus)
    peaks = {}
    for bucket, compiled in zip(buckets, report["buckets"], strict=True):
        if bucket.strategy.pipelines:
            stages = memory_by_program(memory, bucket, StagedPlacement.of(bucket.strategy))
            for number, (stage, own) in enumerate(zip(stages, compiled["stages"], strict=True)):
                peaks[f"{name}, stage {number}, {own['strategy']}"] = stage.memory.peak, own["peak_bytes"]
        else:
            predicted = memory.of(bucket, is_home=len(buckets) == 1).peak
            peaks[f"{name}, {bucket.max_len}, {bucket.strategy}"] = predicted, compiled["peak_bytes"]
    most, compiled = np.max(list(peaks.values()), axis=0)
    if len(buckets) > 1:
        peaks[f"{name}, whole step"] = most, report["peak_bytes"]
    results = {}
    for label, both in peaks.items():
        predicted, compiled = np.divide(both, 2**30).tolist()
        results[label] = {"predicted_gib": predicted, "compiled_gib": compiled, "error": predicted / compiled - 1}
        print(f"{label}: {predicted:.2f} GiB for {compiled:.2f}, {predicted / compiled - 1:+.1%}", flush=True)
    print(f"{name}: the allocator needs {report['pool_bytes'] / report['peak_bytes'] - 1:+.1%} more", flush=True)
    return results


def print_shipped() -> bool:
    """A row for each config. Returns whether all fit."""
    print("| `configs/` | each bucket's peak, shortest first | switches | pool needed | `tp` overlapped |")
    print("|---|---|--:|--:|---|", flush=True)
    fits = True
    for name, gpus in SHIPPED.items():
        report = check(load_config(CONFIGS / f"{name}.yaml"), "h100", gpus)
        buckets = sorted(report["buckets"], key=lambda bucket: bucket["max_len"])
        peaks = ", ".join(f"{bucket['peak_bytes'] / 2**30:.1f}" for bucket in buckets)
        switches = f"{report['switch_peak_bytes'] / 2**30:.1f}"
        pool = f"{report['pool_bytes'] / 2**30:.1f}" + ("" if report["fits"] else " (too much)")
        tensor = [bucket["overlap"]["tp"] for bucket in buckets if "tp" in bucket["overlap"]]
        shares = ", ".join(f"{own['overlapped_bytes'] / sum(own.values()):.0%}" for own in tensor)
        print(f"| `{name}.yaml` | {peaks} | {switches} | {pool} | {shares} |", flush=True)
        fits &= report["fits"]
    return fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="these cases")
    parser.add_argument("--all", action="store_true", help="also the buckets of the shipped configs")
    parser.add_argument("--shipped", action="store_true", help="only print what the shipped configs need, in GiB")
    arguments, results = parser.parse_args(), {}
    if arguments.shipped:
        sys.exit(0 if print_shipped() else "not every shipped config fits")
    for name in arguments.only:
        buckets, others = CASES[name]
        results |= compare(name, load_config(CONFIGS / "llama2-7b-8gpu.yaml", others | {"buckets": buckets}), GPUS)
    for name, gpus in SHIPPED.items() if arguments.all else ():
        results |= compare(name, load_config(CONFIGS / f"{name}.yaml"), gpus)
    print(json.dumps({"worst_error": max(abs(result["error"]) for result in results.values()), "buckets": results}))


if __name__ == "__main__":
    main()
