"""Planning a config that trains here."""

import collections
import functools
import itertools
import logging
import math
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from hotspa_jax.config import Config, overridden
from hotspa_jax.console import TextConsole
from hotspa_jax.costs.calibration import as_profiled
from hotspa_jax.costs.cluster import Cluster, read_cluster
from hotspa_jax.costs.machines import CPU
from hotspa_jax.costs.memory import Memory
from hotspa_jax.costs.network import Network
from hotspa_jax.costs.shape import useful_flops
from hotspa_jax.data.batches import Batches
from hotspa_jax.data.corpus import corpus_for
from hotspa_jax.data.mixture import Mixture
from hotspa_jax.errors import InputError
from hotspa_jax.meshes.buckets import resolve_buckets, settings_of
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.settings import check_context
from hotspa_jax.planner.job import Job, read_lengths
from hotspa_jax.planner.rentals import in_runs, orders
from hotspa_jax.planner.shortfall import nothing_fits
from hotspa_jax.planner.training_search import WORTH_A_BUCKET, TrainingPlan, TrainingSearch, complexity, is_static
from hotspa_jax.tools.new_model import model_of, with_its_tokenizer
from hotspa_jax.tools.plan.command import Line, Request, Throughput, table

ALL_ORDERS = 6  # each order of the nodes is a search of its own
MOST_CPU_DEVICES = 256  # that a config takes

log = logging.getLogger("hotspa_jax")


class TrainingTask:
    def __init__(self, values: dict[str, Any], request: Request) -> None:
        # The config's own buckets are replaced, so they need not reach its `data.max_len`.
        self._values = values
        config = Config.parse(values | {"buckets": "auto"}, request.config)
        own = Config.parse({"buckets": "auto"} | overridden(values, {"data.max_len": None}), request.config)
        if config.epochs and request.lengths:
            raise InputError("epochs: --lengths may be a sample, so it cannot count steps; set epochs=null steps=N")
        given = {name: path for name in ("cluster", "profile") if (path := getattr(request, name))}
        planner = config.planner.model_copy(update=given)
        if planner.cluster is None:
            raise InputError("--cluster FILE is required, unless the config has planner.cluster")
        cluster = read_cluster(planner.cluster)
        if config.objective.name != "next_token":
            log.warning("times and prices leave out the scoring and sampling of objective %s", config.objective.name)
        self._model = model_of(config)
        longest = own.max_len if own.buckets else self._model.context
        config = with_its_tokenizer(config).model_copy(update={"planner": planner}).for_context(longest)
        check_context(self._model, config.max_len)
        self._config = config
        self._own = own.buckets if longest >= config.max_len else ()
        self.cluster: Cluster = {as_profiled(node, config, self._model): count for node, count in cluster.items()}
        self._lengths = request.lengths
        self.inputs: Sequence[Path | None] = Path(request.config), planner.cluster, planner.profile, request.lengths

    @functools.cached_property
    def _data(self) -> tuple[np.ndarray, Mixture | None]:
        if self._lengths:
            return read_lengths(self._lengths, self._config), None
        corpus = corpus_for(self._config, self._model.vocab_size, TextConsole(stderr=True))
        return corpus.lengths, corpus.mixture

    @functools.cached_property
    def _job(self) -> Job:
        return Job.of(self._config, self._model, *self._data)

    @functools.cached_property
    def steps(self) -> int:
        config = self._config
        lengths, mixture = self._data
        data = config.step_data if config.objective.records == "pairs" else config.data  # a pair has two lengths
        batches = Batches(lengths, data, seed=config.seed, epochs=config.epochs, mixture=mixture)
        return config.steps or batches.count()

    def search_on(self, cluster: Cluster) -> TrainingSearch:
        return TrainingSearch(self._job, orders(cluster, ALL_ORDERS))

    def nothing_fits(self) -> InputError:
        search = self.search_on(self.cluster)
        return nothing_fits(self._job, search.orders[0], search.room)

    def name(self, plan: TrainingPlan) -> str:
        return chain_text(plan.buckets)

    def throughput(self, plan: TrainingPlan) -> Throughput:
        lengths = np.concatenate(self._job.batches)
        seconds = plan.seconds * len(self._job.batches)
        tokens_per_second = int(lengths.sum()) / seconds
        if any(node.gpu.name == CPU.gpu.name for node in plan.nodes):  # its speed is the rig's, and no peak
            return Throughput(tokens_per_second)
        peak = sum(node.gpus * node.gpu.flops for node in plan.nodes)
        return Throughput(tokens_per_second, useful_flops(self._model, lengths) / seconds / peak)

    def show(self, console: Console, search: TrainingSearch, plan: TrainingPlan) -> None:
        distinct = {self.name(other): other for other in reversed(search.ranked())}
        named = list(zip(["best", "2nd", "3rd"], sorted(distinct.values(), key=lambda p: p.merit), strict=False))
        if static := [other for other in search.ranked() if is_static(other.buckets)]:
            named.append(("static", min(static, key=lambda other: other.seconds)))
        if own := self._own_buckets(search):
            named.append(("config's", search.plan(plan.nodes, own)))
        lines = []
        for label, other in named:
            peak = max(memory.peak for memory in other.memory.values())
            tokens_per_second, mfu = self.throughput(other)
            line = {"plan": label, "buckets": self.name(other).replace(" | ", "\n")}
            if len(search.orders) > 1:
                line["nodes"] = in_runs(other.nodes)
            line["s a step"] = f"{other.seconds:.3f}"
            line["over best"] = f"{other.seconds / plan.seconds:.2f}"
            line["tokens/s"] = f"{tokens_per_second:,.0f}"
            if mfu is not None:
                line["MFU"] = f"{mfu:.1%}"
            line["peak"] = _size(peak, search) + ("" if search.has_room_for(other) else " (too much)")
            lines.append(line)
        console.print(table(lines, left=("plan", "buckets", "nodes")))
        if reason := why_not_the_fastest(plan, search.ranked()):
            console.print(reason, soft_wrap=True)
        with_stages = [bucket for bucket in plan.buckets if bucket.strategy.pipelines]
        whose = "its fullest GPU" if with_stages else f"a GPU, of {_size(search.room, search)} to fill"
        console.print(f"The best plan's seconds, and its memory on {whose}:")
        console.print(table(_parts(plan, search), left=("part",)))
        for bucket in with_stages:
            console.print(f"Its stages to {bucket.max_len}, with the {_unit(search)[0]} on a GPU of each:")
            console.print(table(_stages(plan, bucket, search), left=("GPUs", "degrees", "remat")))
        kinds = collections.Counter(plan.nodes)
        if len(kinds) > 1:
            slowest = min(kinds, key=lambda node: node.gpu.flops * node.gpu.products)
            del kinds[slowest]
            rest = self.search_on(kinds).quick()
            if rest and rest.seconds < plan.seconds:
                hint = f"Without its {slowest.name} nodes the cluster is faster: {rest.seconds:.3g} s a step or less."
                console.print(hint, "--sweep weighs every part of it.", soft_wrap=True)

    def candidates(self, search: TrainingSearch) -> list[Line]:
        def line(nodes: str, buckets: Sequence[Bucket], seconds: float, how: str, peak: float) -> Line:
            return {
                "buckets": chain_text(buckets),
                "nodes": nodes,
                "step_seconds": seconds,
                "by": how,
                "peak_bytes": int(peak),
            }

        lines = []
        for plan in search.ranked():
            lines.append(line(in_runs(plan.nodes), plan.buckets, plan.seconds, "simulation", max(plan.peaks.values())))
        for nodes, chain in search.candidates:
            if (nodes, *chain.buckets) not in search.predicted:
                peak = max(part.option.peak for part in chain.parts)
                lines.append(line(in_runs(nodes), chain.buckets, chain.seconds, "estimate", peak))
        return lines

    def document(self, plan: TrainingPlan) -> tuple[str, dict[str, Any]]:
        values = {key: value for key, value in self._values.items() if key != "buckets"}
        values["data"] = values["data"] | {"max_len": self._config.max_len}
        values["planner"] = self._config.planner.model_dump(mode="json", exclude_none=True)
        if self._config.cpu_devices:
            values["cpu_devices"] = self._cpu_devices(plan)
        return "Written by hotspa plan.", values | {"buckets": [settings_of(bucket) for bucket in plan.buckets]}

    def advice(self, plan: TrainingPlan, config: Path, hostfile: Path) -> str:
        command = ["train"] if len(plan.nodes) == 1 else ["launch", "--hostfile", str(hostfile)]
        if self._config.cpu_devices:
            processes = sum(node.gpus for node in plan.nodes) // self._cpu_devices(plan)
            command = ["train"] if processes == 1 else ["launch", "--processes", str(processes)]
        where = " on CPUs, until you take out cpu_devices" if self._config.cpu_devices else ""
        return f"Train it{where}: {shlex.join(['hotspa', *command, '--config', str(config)])}"

    def _cpu_devices(self, plan: TrainingPlan) -> int:
        """Choose the plan's `cpu_devices`: the config's, if whole processes of that many make the plan's devices."""
        given = self._config.cpu_devices or 1
        devices = sum(node.gpus for node in plan.nodes)
        return devices if devices % given and devices <= MOST_CPU_DEVICES else math.gcd(given, devices)

    def _own_buckets(self, search: TrainingSearch) -> tuple[Bucket, ...]:
        try:
            return resolve_buckets(self._own, search.memory.devices, self._model)
        except InputError:  # they are for another count of GPUs
            return ()


def why_not_the_fastest(best: TrainingPlan, ranked: Sequence[TrainingPlan]) -> str | None:
    """Explain the ranking, if a less simple plan is faster than the best."""
    fastest = min(ranked, key=lambda other: other.seconds)
    if fastest.seconds >= best.seconds or complexity(fastest.buckets) <= complexity(best.buckets):
        return None
    gain = 100 * (best.seconds / fastest.seconds - 1)
    return (
        f"A less simple plan is {gain:.2g}% faster than the best. Each further bucket, min_cp, overlap_home or use of "
        f"stages takes time to compile, so it must gain {WORTH_A_BUCKET - 1:.0%}. "
        f"The faster plan is {chain_text(fastest.buckets)}."
    )


def chain_text(buckets: Iterable[Bucket]) -> str:
    def text(bucket: Bucket) -> str:
        settings = settings_of(bucket)
        bound = settings.pop("max_len")
        if settings.pop("stages", None):
            stages = bucket.strategy.stages
            settings["stages"] = _folded([f"[{stage.strategy}]" for stage in stages])
            settings["layers"] = bucket.strategy.layers_per_stage
            if bucket.strategy.remat != "none":
                settings["remat"] = _folded([stage.strategy.remat for stage in stages])
        shown = {key: _folded([f"{n:g}" for n in x]) if isinstance(x, list) else x for key, x in settings.items()}
        return f"to {bound}: " + ", ".join(f"{key} {value}" for key, value in shown.items())

    return " | ".join(map(text, buckets))


def _folded(values: Sequence[str]) -> str:
    """Write a list with its long runs folded, as in `4 (x7) 3`."""
    runs = [(value, len(list(run))) for value, run in itertools.groupby(values)]
    return " ".join(f"{value} (x{count})" if count > 2 else " ".join([value] * count) for value, count in runs)


def _parts(plan: TrainingPlan, search: TrainingSearch) -> list[Line]:
    """Tabulate the time and memory of each part of a step: its buckets, its switches and its update."""
    prediction = plan.prediction
    lines = []
    tokens = sum(part.tokens for part in prediction.buckets.values())
    for bucket in plan.buckets:
        part = prediction.buckets[bucket]
        seconds = {"seconds": part.seconds, "collectives": part.collectives, "idle": part.idle}
        line = {"part": f"to {bucket.max_len}", "tokens": f"{part.tokens / tokens:.0%}", "rows": f"{part.rows:.1f}"}
        line |= {name: f"{value:.3f}" for name, value in seconds.items()}
        lines.append(line | _sizes(plan.memory[bucket], search))
    others = {"switches and home": prediction.switches, "update": prediction.update}
    return lines + [{"part": name, "seconds": f"{value:.3f}"} for name, value in others.items()]


def _stages(plan: TrainingPlan, bucket: Bucket, search: TrainingSearch) -> list[Line]:
    """Tabulate the stages that have their own programs."""
    hosts = Network(plan.nodes).hosts
    busy = plan.prediction.buckets[bucket].busy
    _, size = _unit(search)
    lines = []
    for number, stage in enumerate(bucket.strategy.stages):
        node = plan.nodes[hosts[stage.devices[0]]]
        line = {"stage": str(number), "GPUs": f"{len(stage.devices)} {node.name}", "layers": str(stage.layers)}
        line |= {"degrees": str(stage.strategy), "remat": stage.strategy.remat, "busy, s": f"{busy[number]:.3f}"}
        line["to fill"] = f"{search.rooms[node.gpu] / size:.1f}"
        lines.append(line | _sizes(plan.programs[bucket][number].memory, search))
    return lines


def _sizes(memory: Memory, search: TrainingSearch) -> Line:
    _, size = _unit(search)
    sizes = {"peak": memory.peak, "optimizer": memory.resident, "weights, grads": memory.working}
    sizes["activations"] = memory.kept + memory.passing
    return {name: f"{value / size:.1f}" for name, value in sizes.items()}


def _unit(search: TrainingSearch) -> tuple[str, int]:
    return ("GiB", 2**30) if search.room > 2**31 else ("MiB", 2**20)


def _size(count: float, search: TrainingSearch) -> str:
    name, size = _unit(search)
    return f"{count / size:.1f} {name}"
