"""`hotspa check`: compiles a config's whole step for GPUs that are not there, and says whether it fits."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax

from hotspa_jax.config import Config
from hotspa_jax.costs.edges import home_link
from hotspa_jax.costs.gpus import datasheet_named, pool_share
from hotspa_jax.costs.stages import StageCosts
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.route import HOME, Edge
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.settings import check_context
from hotspa_jax.pallas.support import kernel_for
from hotspa_jax.reshard.audit import find_collectives
from hotspa_jax.step.bucket import BucketProgram
from hotspa_jax.step.compiled import CompiledStep, Progress
from hotspa_jax.step.footprint import unlike_devices
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.memory import Peaks, peaks_on, remedies
from hotspa_jax.step.optimizer import build_update
from hotspa_jax.step.spec import DTYPES, StepSpec
from hotspa_jax.step.walker import Walker
from hotspa_jax.tools.absent import absent_gpus
from hotspa_jax.tools.audit import Audit, Overlap, link_speeds
from hotspa_jax.tools.new_model import model_of


def check(
    config: Config, gpu: str, gpus: int, hosts: int | None = None, progress: Progress = lambda *_: None
) -> dict[str, Any]:
    """Compile the step, reading no data or weights, and report its memory and collectives.

    Without `hosts`, each host has as many GPUs as is usual for `gpu`.
    """
    if not config.buckets:
        raise InputError("buckets: is auto, so there is nothing to check yet; hotspa plan writes a config with buckets")
    sheet = datasheet_named(gpu)
    offered = int(sheet.memory_bytes * pool_share())
    hosts = hosts or -(-gpus // sheet.gpus)
    if gpus % hosts:
        raise InputError(f"--gpus {gpus} cannot be shared equally among {hosts} hosts; set --hosts")
    model = model_of(config)
    check_context(model, config.max_len)
    dtype = DTYPES[config.precision]
    buckets = resolve_buckets(config.buckets, gpus, model)
    jax.config.update("jax_platforms", "cpu")
    devices = absent_gpus(gpu, hosts, gpus // hosts)
    kernel = kernel_for(config.attention, sheet.capability, dtype, model.head_size)

    hardware = Hardware.of(config, model, devices, tuple(n * hosts // gpus for n in range(gpus)))
    step = CompiledStep(
        StepSpec(model, dtype, kernel, buckets, config.step_data, hardware, config.reduce_between_hosts)
    )
    update = build_update(config.optimizer, config.steps or 1, step.spec)
    try:
        update.compile()
        step.compile(evaluation=bool(config.eval.files), progress=progress)
    except jax.errors.JaxRuntimeError as error:
        raise RunError(f"XLA cannot compile this config for the {sheet.name}: {error}") from error

    of_devices = {device: peaks_on(step, update, device) for device in unlike_devices(step.spec)}
    peaks = max(of_devices.values(), key=lambda own: own.pool)
    too_large = [bucket for own in of_devices.values() for bucket in own.too_large(offered)]
    return {
        "fits": peaks.pool <= offered,
        "gpu": devices[0].device_kind,
        "attention": kernel,
        "pool_bytes": peaks.pool,
        "offered_bytes": offered,
        "peak_bytes": peaks.overall,
        "resident_bytes": peaks.resident,
        "switch_peak_bytes": peaks.switches,
        "update_peak_bytes": peaks.update,
        "buckets": [
            {
                "max_len": bucket.max_len,
                "strategy": str(bucket.strategy),
                "remat": bucket.strategy.remat,
                "peak_bytes": max(own.buckets[bucket] for own in of_devices.values()),
                **(_stages(step, bucket, of_devices, offered) if bucket.strategy.pipelines else _shared(step, bucket)),
                "remedies": remedies(bucket) if bucket in too_large else None,
            }
            for bucket in buckets
        ],
        "switches": [
            {
                "from": "home" if here is HOME else here.max_len,
                "to": "home" if there is HOME else there.max_len,
                "bytes": switch.plan.bytes_received,
                "collectives": _count(switch.programs, gpus),
            }
            for (here, there), switch in step.switches.items()
            if not isinstance(here, Edge) and not isinstance(there, Edge)
        ],
    }


def _shared(step: CompiledStep, bucket: Bucket) -> dict[str, Any]:
    """Report on a bucket's one program."""
    program = step.spec.programs[bucket]
    compiled = step.training[bucket]
    assert isinstance(program, BucketProgram) and not isinstance(compiled, Walker)
    costs = step.spec.costs.stages[bucket]
    report = _audit(program, [compiled], costs)
    if bucket in step.edges:
        home = home_link(program.placement, step.spec.hardware.network)
        speeds = link_speeds(costs.replicas[0], bucket.strategy, home)
        audit = Audit(step.edges[bucket].as_text() or "", bucket.strategy)
        report["overlap"]["home"] = _in_bytes([audit.home_overlap(_flops(costs), speeds)])
    return report


def _stages(step: CompiledStep, bucket: Bucket, of_devices: Mapping[int, Peaks], offered: int) -> dict[str, Any]:
    """Report on each stage's own programs. The bucket's collectives are those of the stage that moves the most."""
    walker = step.training[bucket]
    assert isinstance(walker, Walker)
    stages = []
    audits = []
    for pipeline, costs in zip(walker.pipelines, step.spec.costs.pipelines[bucket], strict=True):
        for number, stage in enumerate(pipeline.stages):
            placed = stage.placed
            peaks = [own for device, own in of_devices.items() if device in placed.devices]
            passes = [pipeline.passes[number, direction] for direction in stage.directions]
            # No arithmetic runs beside an exchange.
            strategy = stage.bucket.strategy
            box = bucket.row_tokens // (strategy.tp * strategy.cp) * stage.model.hidden_size * stage.dtype.itemsize
            audits.append(_audit(stage, passes, costs.stages[number], exchanged=box * (2 - len(placed.ends))))
            memory = {
                "devices": list(placed.devices),
                "first_layer": placed.first_layer,
                "layers": placed.layers,
                "strategy": str(strategy),
                "remat": strategy.remat,
                "peak_bytes": max(own.buckets[bucket] for own in peaks),
                "resident_bytes": max(own.resident for own in peaks),
                "pool_bytes": max(own.pool for own in peaks),
                "fits": all(own.pool <= offered for own in peaks),
            }
            stages.append(memory | audits[-1])
    return max(audits, key=lambda own: own["overlapped_bytes"] + own["exposed_bytes"]) | {"stages": stages}


def _audit(
    program: BucketProgram, compiled: Sequence[jax.stages.Compiled], costs: StageCosts, exchanged: int = 0
) -> dict[str, Any]:
    """Report a row's collectives, with products and links at the speeds that the planner takes for this GPU."""
    strategy = program.bucket.strategy
    audits = [Audit(own.as_text() or "", strategy) for own in compiled]
    roles = collections.defaultdict(list)
    for audit in audits:
        for role, overlap in audit.overlap(_flops(costs), link_speeds(costs.replicas[0], strategy)).items():
            roles[role].append(overlap)
    if exchanged:
        roles["pp"].append(Overlap(0, exchanged))
    return {
        "collectives": _count(compiled, strategy.devices),
        **_in_bytes([overlap for own in roles.values() for overlap in own]),
        "overlap": {role: _in_bytes(own) for role, own in roles.items()},
        "layer_traffic_bytes": sum(sum(audit.layer_traffic()) for audit in audits),
    }


def _flops(costs: StageCosts) -> float:
    [gpu] = costs.replicas[0].stages[0].gpus
    return gpu.products * (gpu.fp32_flops if costs.layers.itemsize == 4 else gpu.flops)


def _in_bytes(overlaps: Sequence[Overlap]) -> dict[str, int]:
    return {
        "overlapped_bytes": sum(own.overlapped for own in overlaps),
        "exposed_bytes": sum(own.exposed for own in overlaps),
    }


def _count(programs: Iterable[jax.stages.Compiled], gpus: int) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for program in programs:
        for collective in find_collectives(program, gpus):
            counts[collective.kind] += collective.times
    return dict(sorted(counts.items()))
