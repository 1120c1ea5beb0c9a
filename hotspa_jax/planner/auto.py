"""`buckets: auto`: plans for the present devices, compiles the plan to see that it fits, and keeps it for resumes."""

import collections
import dataclasses
import functools
import itertools
import json
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from hotspa_jax import storage
from hotspa_jax.config import BucketConfig, Config
from hotspa_jax.config.units import show_bytes
from hotspa_jax.costs.gpus import POOL
from hotspa_jax.costs.machines import Gpu
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.distributed import peers, restarts
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.meshes.buckets import resolve_buckets, settings_of
from hotspa_jax.meshes.devices import memory_pool
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.decoder import Architecture
from hotspa_jax.model.of_run import with_new_fields
from hotspa_jax.planner.job import Job
from hotspa_jax.planner.shortfall import nothing_fits
from hotspa_jax.planner.stage_options import Rooms
from hotspa_jax.planner.training_search import TrainingSearch
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.memory import Peaks

log = logging.getLogger("hotspa_jax")
KEPT = "plan.json"
FORMAT = 1
TRIES = 6
NEAR_MISS = 1.1

Buckets = tuple[BucketConfig, ...]


class _Miss(NamedTuple):
    """A process's compiled plan that is too large for its own devices."""

    peak: float
    pool: float
    buckets: list[int]  # the `max_len` of those that are too large

    @classmethod
    def of(cls, peaks: Peaks, pool: float) -> "_Miss | None":
        if peaks.pool <= pool:
            return None
        return cls(peaks.pool, pool, [bucket.max_len for bucket in peaks.too_large(pool)])


@dataclasses.dataclass(frozen=True)
class Auto:
    """Every process makes the same calls. Process 0 plans, and the others take its answer."""

    config: Config
    model: Architecture
    corpus: Corpus
    hardware: Hardware

    def choose(self, compile_peaks: Callable[[Buckets], Peaks]) -> None:
        """The last buckets given to `compile_peaks` are the choice. The config's own are kept if they fit."""
        if not self.config.buckets:
            self._plan(compile_peaks)
        elif misfit := self._misfit(compile_peaks):
            log.warning("planning for the devices that are left, which the config's buckets do not fit: %s", misfit)
            dataclasses.replace(self, config=self.config.with_buckets(()))._plan(compile_peaks)

    def _misfit(self, compile_peaks: Callable[[Buckets], Peaks]) -> str | None:
        try:
            resolve_buckets(self.config.buckets, len(self.hardware.devices), self.model)
        except InputError as error:
            return str(error)
        for peak, pool, _ in peers.exchange(_Miss.of(compile_peaks(self.config.buckets), self._pool())).values():
            return f"they compile to {show_bytes(peak)}, over the {show_bytes(pool)} at hand"
        return None

    def _plan(self, compile_peaks: Callable[[Buckets], Peaks]) -> None:
        pool = self._pool()
        runs = itertools.groupby(f"{node.gpus} {node.gpu.name}" for node in self.hardware.network.nodes)
        made_for = {
            "cluster": " + ".join(f"{len(list(run))} x {node}" for node, run in runs),
            "model": self.model.model_dump(mode="json"),
            **self.config.model_dump(mode="json", include={"precision", "reduce_between_hosts", "dispatch", "planner"}),
            "data": self.config.data.model_dump(include={"max_len", "batch_documents", "batch_tokens"}),
            "digest": self.corpus.digest,
        }
        # No margin, since the plan is compiled before it is trusted.
        rooms: Rooms = {gpu: min(pools) for gpu, pools in self._by_gpu(pool).items()}
        too_large: list[Bucket] = []
        plan = peers.from_process_0(lambda: self._kept(made_for) or self._search(rooms, too_large))
        for tries in range(TRIES):
            buckets = tuple(BucketConfig.parse(bucket, str(self._path), ("buckets",)) for bucket in plan["buckets"])
            peaks = compile_peaks(buckets)
            missed = list(peers.exchange(_Miss.of(peaks, pool)).values())
            if not missed:
                peers.from_process_0(functools.partial(self._keep, {"format": FORMAT, "made_for": made_for} | plan))
                return
            worst = max(map(_Miss._make, missed), key=lambda miss: miss.peak / miss.pool)
            sizes = map(show_bytes, (worst.peak, worst.pool))
            log.warning("a plan compiled to %s, over the %s at hand; planning again", *sizes)
            resolved = resolve_buckets(buckets, len(self.hardware.devices), self.model)
            over = [bucket for bucket in resolved if bucket.max_len in worst.buckets]
            is_shared = over and not any(bucket.strategy.pipelines for bucket in over)
            if is_shared and worst.peak < NEAR_MISS * worst.pool and tries < TRIES // 2:
                too_large += over
            else:  # the predictions are off as a whole
                rooms = self._smaller(rooms, plan, peaks.pool / pool)
            plan = peers.from_process_0(functools.partial(self._search, rooms, too_large))
        raise RunError(f"buckets: auto made {TRIES} plans, and each compiled to more than fits; give the buckets")

    @property
    def _path(self) -> storage.Location:
        return self.config.output_dir / KEPT

    def _pool(self) -> float:
        """What this process's devices offer, or less if the cluster file says so. CPUs share a machine's memory."""
        own = [n for n, device in enumerate(self.hardware.devices) if device.process_index == jax.process_index()]
        described = POOL * min(gpu.memory for gpu in self.hardware.network.gpus_of(own))
        shared = (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / max(n.gpus for n in self.hardware.network.nodes)
        )
        offered = memory_pool(self.hardware.devices) or POOL * shared
        return min(offered, described) if self.config.planner.cluster else offered

    def _by_gpu(self, own: float) -> dict[Gpu, list[float]]:
        """Exchange a number with the other processes. For each kind of GPU, list those of its processes."""
        numbers = peers.exchange(own)
        network = self.hardware.network
        listed = collections.defaultdict(list)
        for device, host in zip(self.hardware.devices, network.hosts, strict=True):
            listed[network.nodes[host].gpu].append(numbers[device.process_index])
        return listed

    def _smaller(self, rooms: Rooms, plan: dict[str, Any], filled: float) -> Rooms:
        """Rooms that allow for what the plan's predictions missed, where it `filled` more than all of a pool."""
        predicted = plan.get("predicted_bytes_by_gpu") or [plan["predicted_bytes"]] * len(rooms)
        smaller = dict(rooms)
        for (gpu, shares), peak in zip(self._by_gpu(filled).items(), predicted, strict=False):
            if max(shares) > 1:
                smaller[gpu] = min(rooms[gpu], peak) * min(1 / max(shares), 0.99)
        return smaller

    def _search(self, rooms: Rooms, too_large: Sequence[Bucket]) -> dict[str, Any]:
        job = Job.of(self.config, self.model, self.corpus.lengths, self.corpus.mixture)
        if (plan := TrainingSearch(job, [self.hardware.network.nodes], rooms, too_large).best()) is None:
            error = nothing_fits(job, self.hardware.network.nodes, min(rooms.values()))
            if restarts.has_other_hosts() and restarts.earlier_failures():  # a host that reboots will be back
                raise RunError(f"on the hosts that answer, {error}")
            raise error
        return {
            "buckets": [settings_of(bucket) for bucket in plan.buckets],
            "predicted_seconds": plan.seconds,
            "predicted_bytes": max(plan.peaks.values()),
            "predicted_bytes_by_gpu": [plan.peaks[gpu] for gpu in rooms],
        }

    def _kept(self, made_for: dict[str, Any]) -> dict[str, Any] | None:
        try:
            plan = json.loads(self._path.read_bytes())
            storage.check_format(plan["format"], FORMAT, self._path)
            if "crc32" in plan and not storage.is_intact(plan):  # older versions stored none
                log.warning("planning again, because %s has changed since it was written", self._path)
                return None
            was_for = {"reduce_between_hosts": "fp32"} | plan["made_for"]  # older versions had no such key
            was_for["model"] = with_new_fields(was_for["model"])
            if change := next(peers.differences(was_for, json.loads(json.dumps(made_for))), None):
                log.warning("planning again, because %s was %s and is now %s", *change)
                return None
            kept = {"buckets": list(plan["buckets"])}
            kept |= {key: float(plan[key]) for key in ("predicted_seconds", "predicted_bytes")}  # type: ignore[misc]
        except FileNotFoundError:
            return None
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{self._path}: is not a plan that can be read; delete it to plan again") from None
        try:
            config = Config.parse({**dict(self.config), "buckets": kept["buckets"]}, "its buckets")
            resolve_buckets(config.buckets, len(self.hardware.devices), self.model)
        except InputError as error:
            log.warning("planning again, because %s is damaged: %s", self._path, error)
            return None
        return kept

    def _keep(self, plan: dict[str, Any]) -> None:
        try:
            storage.replace_file(self._path, storage.sealed(plan))
        except OSError as error:
            raise InputError(f"cannot write {self._path}: {error.strerror}") from None
