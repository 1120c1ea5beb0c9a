"""`hotspa profile`: times a model's embedding, one layer and the head on the present devices, as training runs them."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from hotspa_jax.config import BucketConfig, Config
from hotspa_jax.costs.calibration import KINDS, profile_name
from hotspa_jax.costs.machines import gpu_name
from hotspa_jax.costs.profiles import Measurement
from hotspa_jax.costs.shape import shape_of
from hotspa_jax.dispatch.packing import write_row
from hotspa_jax.distributed.peers import exchange
from hotspa_jax.meshes.buckets import resolve_buckets
from hotspa_jax.meshes.placement import device_factors, factor_mesh, placements
from hotspa_jax.meshes.strategy import Bucket, tensor_degrees
from hotspa_jax.model.decoder import Architecture, Weights
from hotspa_jax.reshard.transfers import Hosts
from hotspa_jax.step.bucket import BucketProgram, Call, MicroBatches
from hotspa_jax.step.kernel import kernel_of_job
from hotspa_jax.step.memory import explaining_out_of_memory
from hotspa_jax.step.spec import DTYPES
from hotspa_jax.step.stage import Pass, State, when
from hotspa_jax.step.tallies import Scales

TOKENS_A_SHARD = 8192  # in the longest row that is timed
SECONDS = 0.3  # of each timing
TRIALS = 3
MOST_REPEATS = 64
# The parts are the stages of a pipeline. The empty one times the probe's own loop, which is then taken off.
EMBEDDING, LAYER, NOTHING, HEAD = range(4)
PARTS = ((0, 1, 0, 0),)  # their layers


class _Probe(BucketProgram):
    """Repeats one part of a one-layer model. Its `counts` are the part, the repeats, and whether to go backward too."""

    @property
    def counts_like(self) -> jax.ShapeDtypeStruct:
        return super().counts_like.update(shape=(3,))

    def _run(
        self,
        weights: Weights,
        gradient: Weights,
        residuals: list[Array],
        loss: Array,
        rows: MicroBatches,
        counts: Array,
        scales: Scales | None,
    ) -> tuple[Weights, list[Array], Array]:
        part, repeats, backward = counts
        lane, _ = self.lane(weights, rows, scales, index=part)
        first = lane.start(gradient, residuals, loss)
        x = jax.random.normal(jax.random.key(0), first.x.shape, first.x.dtype)

        def once(_: Array, state: State) -> State:
            state = lane.forward(Pass(0), state._replace(x=x))
            return when(backward > 0, lambda state: lane.backward(Pass(0), state), state)

        state = lax.fori_loop(0, repeats, once, first)
        return state.gradient, state.residuals, state.loss + state.x.sum(dtype=np.float32)

    def arguments(self) -> list[Any]:
        """Random weights, since a GPU multiplies zeros faster; then the donated arrays and the scales."""
        like = self._buffers(self.dtype)

        def random(x: jax.ShapeDtypeStruct) -> Array:
            if np.issubdtype(x.dtype, np.integer):  # a quantized matrix's codes
                return jax.random.bits(jax.random.key(0), x.shape, np.uint8).astype(x.dtype)
            return 0.02 * jax.random.normal(jax.random.key(0), x.shape, x.dtype)

        def weights() -> Weights:
            return {name: random(x) for name, x in like.items()}

        made = jax.jit(weights, out_shardings={name: x.sharding for name, x in like.items()})()
        gradient, loss = self.compile_zeros()()
        residuals = self.compile_residuals()()
        return [made, gradient, residuals, loss, self.any_scales]


def _in_parts(bucket: Bucket) -> Bucket:
    strategy = dataclasses.replace(bucket.strategy, pp=len(PARTS[0]), virtual_stages=PARTS)
    return dataclasses.replace(bucket, strategy=strategy)


def measure(config: Config, model: Architecture, devices: Sequence[jax.Device], hosts: Hosts) -> Iterator[Measurement]:
    """Time each part at each tensor degree up to two hosts, on rows of three sizes with one document or eight."""
    dtype = DTYPES[config.precision]
    factors = device_factors(hosts)
    kernel = kernel_of_job(config.attention, devices, dtype, model)
    mesh = factor_mesh(devices, factors)
    single = model.model_copy(update={"num_hidden_layers": 1})
    gloo = hosts if devices[0].platform == "cpu" else None
    name = profile_name(shape_of(model))
    gpu = gpu_name(devices[0].platform, devices[0].device_kind)
    widest = sum(np.bincount(hosts)[:2].tolist())
    for tp in (tp for tp in tensor_degrees(model) if tp <= widest and len(devices) % tp == 0):
        longest = min(config.max_len, TOKENS_A_SHARD * tp)
        unit = 16 * tp
        for tokens in sorted({math.ceil(max(longest // divisor, 1) / unit) * unit for divisor in (8, 2, 1)}):
            [bucket] = resolve_buckets([BucketConfig(max_len=tokens, tp=tp)], len(devices), single)
            probe = _Probe(
                single, dtype, kernel, _in_parts(bucket), placements(factors, bucket.strategy)[0], mesh, gloo, 1
            )
            with explaining_out_of_memory(bucket):
                timer = _Timer(probe)
                idle = timer.seconds(NOTHING, 1)
                for part, documents in (EMBEDDING, 1), (LAYER, 1), (LAYER, 8), (HEAD, 1):
                    forward, both = np.maximum(timer.seconds(part, documents) - idle, 0)
                    index = min(part, len(KINDS) - 1)
                    yield Measurement(
                        model=name,
                        gpu=gpu,
                        tp=tp,
                        layer_index=index,
                        layer_kind=KINDS[index],
                        precision=config.precision,
                        tokens=tokens // documents,
                        micro_batch_size=documents,
                        forward_seconds=float(f"{forward:.4g}"),
                        backward_seconds=float(f"{max(both - forward, 0):.4g}"),
                    )


class _Timer:
    def __init__(self, probe: _Probe) -> None:
        self._probe = probe
        self._program = probe.compile()
        self._arguments = probe.arguments()

    def seconds(self, part: int, documents: int) -> np.ndarray:
        """Time a part's forward pass, and both of its passes together."""
        probe = self._probe
        ids = np.random.default_rng(0).integers(0, probe.model.vocab_size, probe.bucket.row_tokens)
        stacked = dict.fromkeys(probe.local_lanes, probe.micro_batches([write_row(np.split(ids, documents), len(ids))]))

        def run(repeats: int, backward: int) -> float:
            weights, *sums, scale = self._arguments
            rows = jax.block_until_ready(probe.upload(Call(stacked, np.array([part, repeats, backward], np.int32))))
            exchange()
            start = time.perf_counter()
            self._arguments[1:4] = jax.block_until_ready(self._program(weights, *sums, *rows, scale))
            return max(exchange(time.perf_counter() - start).values())

        def each(backward: int) -> float:
            repeats = 1
            start = min(run(0, backward) for _ in range(2))
            seconds = run(repeats, backward) - start
            while seconds < SECONDS / 4 and repeats < MOST_REPEATS:
                repeats *= 4
                seconds = run(repeats, backward) - start
            repeats = min(math.ceil(repeats * SECONDS / max(seconds, SECONDS / 4)), MOST_REPEATS)
            return statistics.median(run(repeats, backward) - start for _ in range(TRIALS)) / repeats

        return np.array([each(backward=0), each(backward=1)])
