"""Every program that any batch can need, compiled ahead of the first step."""

import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

import jax
from jax.stages import Compiled

from hotspa_jax.distributed import peers
from hotspa_jax.meshes.route import Leg
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.reshard.buffers import flat_mesh
from hotspa_jax.reshard.parted_switch import PartedSwitch, switch_for
from hotspa_jax.reshard.switch import Switch
from hotspa_jax.step.bucket import Call
from hotspa_jax.step.cast import Cast
from hotspa_jax.step.feed import warm_up_calls
from hotspa_jax.step.process_sum import ProcessSum
from hotspa_jax.step.spec import Program, StepSpec
from hotspa_jax.step.tallies import Tallies
from hotspa_jax.step.walker import Walker

MIN_PART_BYTES = 64 * 2**20  # below this, memory is no reason to compile a switch in several parts

Runner = Compiled | Walker  # of a bucket's rows
Progress = Callable[[int, int], object]  # told how many programs are compiled, and of how many


class CompiledStep:
    def __init__(self, spec: StepSpec) -> None:
        self.spec = spec
        self.switches: dict[Leg, Switch[tuple[str, str]] | PartedSwitch[tuple[str, str]]] = {}
        self.training: dict[Bucket, Runner] = {}
        self.evaluation: dict[Bucket, Runner] = {}
        self.edges: dict[Bucket, Compiled] = {}
        # These make a training program's donated arguments.
        self.stacks: dict[Bucket, Compiled] = {}
        self.zeros: dict[Bucket, Callable[[], Any]] = {}
        self.residuals: dict[Bucket, Callable[[], Any]] = {}
        self.scores: dict[Bucket, Callable[[], Any]] = {}  # and this an evaluation's
        self.process_sum = ProcessSum(flat_mesh(spec.hardware.devices))
        self.cast = Cast(spec)
        self.tallies = Tallies(spec.model, flat_mesh(spec.hardware.devices))
        self._legs_taken: set[Hashable] = set()
        self._warmed: set[Runner] = set()

    def compile(self, training: bool = True, evaluation: bool = False, progress: Progress = lambda *_: None) -> None:
        """Compile the buckets' programs and the switches that are not compiled yet."""
        spec = self.spec
        to_train = spec.programs if training and not self.training else {}
        to_evaluate = spec.scoring if evaluation and not self.evaluation else {}
        legs = spec.legs_from_home()
        if to_train:
            legs |= spec.onward_legs()
        pool = ThreadPoolExecutor(os.cpu_count())  # XLA compiles without the interpreter's lock, so threads do help
        try:
            trained: dict[Bucket, Future[Any]] = {b: pool.submit(program.compile) for b, program in to_train.items()}
            edges = {bucket: pool.submit(edge.compile) for bucket, edge in spec.edges.items() if to_train}
            evaluated: dict[Bucket, Future[Any]] = {b: pool.submit(own.compile) for b, own in to_evaluate.items()}
            switches = {
                leg: pool.submit(switch_for, moves, spec.hardware.devices, spec.hardware.hosts, MIN_PART_BYTES)
                for leg, moves in legs.items()
                if leg not in self.switches
            }
            _wait_for([*trained.values(), *edges.values(), *evaluated.values(), *switches.values()], progress)
        finally:
            pool.shutdown(cancel_futures=True)  # an error or Ctrl-C need not wait for those not yet begun
        for bucket, program in to_train.items():
            self.zeros[bucket] = program.compile_zeros()
            self.residuals[bucket] = program.compile_residuals()
        self.cast.compile()
        if to_train:
            self.tallies.compile()
        for bucket, program in to_evaluate.items():
            self.scores[bucket] = program.compile_residuals()
        if to_evaluate:
            self.process_sum.compile()
        for bucket, future in edges.items():
            self.stacks[bucket] = spec.edges[bucket].trace_stacks().lower().compile()
            self.edges[bucket] = future.result()
        self.switches |= {leg: future.result() for leg, future in switches.items()}
        self.training |= {bucket: future.result() for bucket, future in trained.items()}
        self.evaluation |= {bucket: future.result() for bucket, future in evaluated.items()}
        peers.exchange()  # another process may compile for longer than a first collective waits

    def after_warm_up(self, program: Program, runner: Runner, calls: Sequence[Call]) -> Sequence[Call]:
        """Put the bucket's warm-up, which adds nothing to any sum, before a program's first calls."""
        if runner in self._warmed or not calls:
            return calls
        self._warmed.add(runner)
        return [*warm_up_calls(program), *calls]

    def barrier_if_first(self, leg: Hashable, pending: Any) -> None:
        """Wait for all processes before the first run of a switch, or of an edge round, on CPUs.

        Gloo waits only 30 s for a group's first collective, and a replica with more rows can be later than that.
        """
        if self.spec.hardware.platform == "cpu" and jax.process_count() > 1 and leg not in self._legs_taken:
            self._legs_taken.add(leg)
            jax.block_until_ready(pending)
            peers.exchange()


def _wait_for(futures: Sequence[Future[Any]], progress: Progress) -> None:
    progress(0, len(futures))
    for done, future in enumerate(as_completed(futures), start=1):
        future.result()
        progress(done, len(futures))
