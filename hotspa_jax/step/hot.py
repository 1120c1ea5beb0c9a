"""The hot switch: one batch's gradient, with each bucket run under its own strategy."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from hotspa_jax.config import DataConfig
from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.errors import RunError
from hotspa_jax.meshes.layouts import home_spec
from hotspa_jax.meshes.placement import factor_mesh
from hotspa_jax.meshes.route import FP32, Moves, choose_route
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.decoder import Architecture, Weights, weight_specs
from hotspa_jax.planner.costs import CostModel
from hotspa_jax.planner.machines import machine_for
from hotspa_jax.reshard.buffers import flat_mesh
from hotspa_jax.reshard.switch import Switch
from hotspa_jax.reshard.transfers import Hosts
from hotspa_jax.run import peers
from hotspa_jax.step.bucket import BucketProgram, Call
from hotspa_jax.step.feed import Work, capacity, prepare

MIN_CHUNK_BYTES = 64 * 2**20  # below this, memory is no reason to compile a switch in several parts
HOME = None
DTYPES = {"fp32": FP32, "bf16": np.dtype(jnp.bfloat16)}

Buffers = dict[tuple[str, str], Array]
Watch = Callable[[Bucket | None, Buffers], object]  # told when a bucket, or with None a switch, has been launched


class Sums(NamedTuple):
    """Over all of a batch's targets."""

    gradient: Weights  # in the home layout
    loss: Array  # [devices], still to be added up
    state_bytes: int


class HotStep:
    def __init__(
        self,
        model: Architecture,
        dtype: np.dtype,
        kernel: str,
        buckets: Sequence[Bucket],
        data: DataConfig,
        devices: Sequence[jax.Device],
        hosts: Hosts,
    ) -> None:
        specs = weight_specs(model)
        self.route = route = choose_route(specs, dtype, buckets, hosts)
        self.mesh, self._flat_mesh = factor_mesh(devices, route.home.factors), flat_mesh(devices)
        self.home = {
            name: jax.ShapeDtypeStruct(w.shape, FP32, sharding=NamedSharding(self.mesh, home_spec(w, route.home)))
            for name, w in specs.items()
        }
        gloo = hosts if devices[0].platform == "cpu" else None
        self.costs = CostModel(model, route, machine_for(devices[0].platform, devices[0].device_kind))
        self.programs = {
            bucket: BucketProgram(model, dtype, kernel, bucket, placement, self.mesh, gloo, capacity(bucket, data))
            for bucket, placement in route.stops.items()
        }
        self.switches: dict[tuple[Bucket | None, Bucket | None], Switch[tuple[str, str]]] = {}
        legs = itertools.product(route.stops, [*route.stops, HOME])
        self._unmet = set(legs) if gloo and jax.process_count() > 1 else set()
        self.steps: dict[Bucket, jax.stages.Compiled] = {}
        self._zeros: dict[Bucket, jax.stages.Compiled] = {}

    def compile(self) -> None:
        """Every program that any batch can need, whichever of its buckets are empty."""
        route, stops = self.route, self.route.stops
        moves: dict[tuple[Bucket | None, Bucket | None], Moves] = {
            (HOME, HOME): self._at_home(route.spread(), "target")
        }
        moves |= {(HOME, bucket): self._at_home(route.enter(stops[bucket]), "source") for bucket in stops}
        moves |= {(a, b): route.switch(stops[a], stops[b]) for a, b in itertools.combinations(stops, 2)}
        moves |= {(bucket, HOME): route.reduce(stops[bucket]) for bucket in stops}
        # XLA compiles without the interpreter's lock, so threads do help.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            steps = {bucket: pool.submit(program.compile) for bucket, program in self.programs.items()}
            switch = functools.partial(Switch, mesh=self._flat_mesh, hosts=route.hosts, min_chunk_bytes=MIN_CHUNK_BYTES)
            self.switches = dict(zip(moves, pool.map(switch, moves.values()), strict=True))
            self._zeros = {bucket: program.trace_zeros().lower().compile() for bucket, program in self.programs.items()}
            self.steps = {bucket: step.result() for bucket, step in steps.items()}
        peers.exchange()  # another process may compile for longer than a first collective waits

    def prepare(self, batch: Batch, corpus: Corpus, policy: str) -> Work:
        """The host's part of a step, which runs while the devices are busy with the one before."""
        return prepare(batch, corpus, policy, self.costs, self.programs)

    def __call__(self, master: Weights, calls: Mapping[Bucket, Sequence[Call]], watch: Watch = lambda *_: None) -> Sums:
        """Only `buffers` refers to the working weights and the gradient, so each switch frees them as it goes."""
        path = [bucket for bucket in self.route.stops if bucket in calls]
        buffers = _tag("weight", master)
        with _blaming(path[0]):
            self.switches[HOME, path[0]](buffers)
            loss = self._start_sums(path[0], buffers)
        for bucket, following in zip(path, [*path[1:], HOME], strict=True):
            with _blaming(bucket):
                watch(None, buffers)
                for call in calls[bucket]:
                    loss = self._run(bucket, call, buffers, loss)
                watch(bucket, buffers)
            if following is HOME:
                buffers = _tag("gradient", _untag("gradient", buffers))
            self._meet((bucket, following), buffers)
            with _blaming(following or bucket):
                self.switches[bucket, following](buffers)
        self.switches[HOME, HOME](buffers)
        watch(None, buffers)
        legs = itertools.pairwise([HOME, *path, HOME, HOME])
        return Sums(_untag("gradient", buffers), loss, sum(self.switches[leg].plan.bytes_received for leg in legs))

    def _at_home(self, moves: Moves, end: str) -> Moves:
        """At home, weights and gradients are ordinary global arrays."""
        shardings: dict[str, Any] = {name: like.sharding for name, like in self.home.items()}
        return {key: dataclasses.replace(m, **{f"{end}_sharding": shardings[key[1]]}) for key, m in moves.items()}

    def _meet(self, leg: tuple[Bucket, Bucket | None], buffers: Buffers) -> None:
        """Gloo waits only 30 s for a group's first meeting, and a replica with more rows can be later than that."""
        if leg in self._unmet:
            self._unmet.remove(leg)
            jax.block_until_ready(buffers)
            peers.exchange()

    def _start_sums(self, bucket: Bucket, buffers: Buffers) -> Array:
        gradient, loss = self._zeros[bucket]()
        buffers |= _tag("gradient", gradient)
        return loss

    def _run(self, bucket: Bucket, call: Call, buffers: Buffers, loss: Array) -> Array:
        rows = self.programs[bucket].upload(call)
        gradient, loss = self.steps[bucket](_untag("weight", buffers), _untag("gradient", buffers), loss, *rows)
        buffers |= _tag("gradient", gradient)
        return loss


def remedies(bucket: Bucket) -> str:
    """What would make a bucket need less memory."""
    strategy = bucket.strategy
    more = {"none": "set remat to selective or full", "selective": "set remat to full"}.get(strategy.remat)
    options = [more] if more else []
    options += ["lower row_tokens"] * (bucket.row_tokens >= 2 * bucket.max_len)
    options += ["move devices from dp to fsdp, tp, cp or pp" if strategy.dp > 1 else "use more devices"]
    return ", ".join([*options, "or lower max_len"])


def out_of_memory(bucket: Bucket, problem: str) -> RunError:
    return RunError(f"the bucket of max_len {bucket.max_len} ({bucket.strategy}) {problem}; {remedies(bucket)}")


@contextlib.contextmanager
def _blaming(bucket: Bucket) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise out_of_memory(bucket, f"ran out of memory ({str(error).splitlines()[0]})") from error


def _tag(kind: str, arrays: Weights) -> Buffers:
    return {(kind, name): array for name, array in arrays.items()}


def _untag(kind: str, buffers: Buffers) -> Weights:
    return {name: array for (tag, name), array in buffers.items() if tag == kind}
