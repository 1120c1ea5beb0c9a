"""What a run allocates and frees on a device, in order. It follows `hot_step`, and a test holds the two together."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from hotspa_jax.costs.allocator import Launch
from hotspa_jax.meshes.route import HOME, Edge, Leg
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.reshard.switch import temporaries_of
from hotspa_jax.step.compiled import CompiledStep, Runner
from hotspa_jax.step.footprint import device_bytes, footprint
from hotspa_jax.step.spec import Program
from hotspa_jax.step.update import Update

ADDRESS_BYTES = 8  # a program also allocates a table of its outputs


def every_series(step: CompiledStep, update: Update, device: int = 0) -> Iterator[list[Launch]]:
    """Yield the launches of start-up and one step, for each set of buckets that a batch can fill; then of evaluation.

    A step updates the state in place and frees all else, so each leaves the pool as start-up did. These therefore cover
    a run of any length, with its batches in any order.
    """
    start = start_up(update, device)
    for count in range(1, len(step.training) + 1):
        for path in itertools.combinations(step.spec.route.placements, count):
            either = [(False, True) if bucket in step.edges else (False,) for bucket in (path[0], path[-1])]
            for gathers, reduces in itertools.product(*either):
                yield start + training_step(step, update, path, gathers, reduces, device)
    for bucket in step.evaluation:
        yield start + evaluation(step, [bucket], device)


def start_up(update: Update, device: int = 0) -> list[Launch]:
    """List start-up's one launch: drawn, loaded or restored, the weights and optimizer state end up side by side."""
    return [Launch({("state", number): size for number, size in enumerate(update.resident(device))})]


def training_step(
    step: CompiledStep,
    update: Update,
    path: Sequence[Bucket],
    gathers: bool = False,
    reduces: bool = False,
    device: int = 0,
) -> list[Launch]:
    """List a step's launches. `path` is the buckets that have rows, in order. One call of each stands for all."""
    log = _Log(step, device)
    programs = step.spec.programs
    held = {bucket: footprint(programs[bucket], step.training[bucket], device) for bucket in path}
    cast = log.cast()
    log.switch((HOME, Edge(path[0]) if gathers else path[0]))
    if gathers:
        log.run(step.stacks[path[0]], {("weight", name): like for name, like in step.stacks[path[0]].out_info.items()})
    log.zeros({("gradient", name): size for name, size in held[path[0]].gradient.items()} | {"loss": 4})
    for bucket, following in itertools.pairwise([*path, HOME]):
        assert bucket is not None
        residuals = {("residual", number): size for number, size in enumerate(held[bucket].residuals)}
        log.zeros(residuals)
        closes = reduces and following is HOME
        if gathers and bucket == path[0]:
            log.call(programs[bucket], step.edges[bucket])
        log.call(programs[bucket], step.training[bucket])
        if closes:
            log.call(programs[bucket], step.edges[bucket])
        log.drop(residuals)
        if following is HOME:
            log.drop(("weight", name) for name in step.spec.home)
        log.switch((Edge(bucket) if closes else bucket, following))
    log.drop(cast)
    for program in update.programs(device):
        scalars = [like for like in jax.tree.leaves(program.out_info) if not like.shape]
        log.run(program, {(program, number): like for number, like in enumerate(scalars)})
    log.drop(list(log.held))
    return log.launches


def evaluation(step: CompiledStep, buckets: Sequence[Bucket], device: int = 0) -> list[Launch]:
    log = _Log(step, device)
    cast = log.cast()
    log.allocate({"loss": 4})
    for bucket in buckets:
        log.switch((HOME, bucket))
        runner = step.evaluation[bucket]
        held = footprint(step.spec.scoring[bucket], runner, device)
        scores = {("scores", number): size for number, size in enumerate(held.residuals)}
        log.zeros(scores)
        log.call(step.spec.scoring[bucket], runner)
        log.drop(scores)
        log.drop(("weight", name) for name in step.spec.home)
    log.drop(["loss", *cast])
    return log.launches


class _Log:
    """Stands in for the step's dictionary of arrays. A buffer is freed when its name is dropped or given to another."""

    def __init__(self, step: CompiledStep, device: int) -> None:
        self._step = step
        self._device = device
        self.launches: list[Launch] = []
        self.held: dict[Hashable, Hashable] = {}  # each name's buffer; master weights outlive the step and have none

    def allocate(self, sizes: Mapping[Any, int], temporaries: Sequence[int] = ()) -> None:
        buffers = {name: (len(self.launches), name) for name in sizes}
        replaced = [self.held[name] for name in sizes if name in self.held]
        self.launches.append(Launch({buffers[name]: size for name, size in sizes.items()}, temporaries, replaced))
        self.held |= buffers

    def drop(self, names: Iterable[Hashable]) -> None:
        self.launches.append(Launch({}, frees=[self.held.pop(name) for name in names if name in self.held]))

    def run(self, program: jax.stages.Compiled, outputs: Mapping[Any, jax.ShapeDtypeStruct]) -> None:
        """Record a program's launch. `outputs` leaves out those that take over a donated argument."""
        sizes = dict(zip(outputs, device_bytes(list(outputs.values())), strict=True))
        self.allocate(sizes, temporaries_of(program, sum(sizes.values())))

    def cast(self) -> list[Hashable]:
        """Record the cast under `compress`, and return the names of its results."""
        if (program := self._step.cast.program_on(self._device)) is None:
            return []
        results: dict[Hashable, Any] = {("cast", name): like for name, like in program.out_info.items()}
        self.run(program, results)
        return list(results)

    def zeros(self, sizes: Mapping[Any, int]) -> None:
        self.allocate(sizes, [ADDRESS_BYTES * len(sizes)])

    def switch(self, leg: Leg) -> None:
        for part in self._step.switches[leg].allocations(self._device):
            self.allocate(part.targets, part.temporaries)

    def call(self, program: Program, runner: Runner) -> None:
        own = footprint(program, runner, self._device)
        uploads = {("upload", number): size for number, size in enumerate(own.uploads)}
        self.allocate(uploads)
        self.allocate({}, own.temporaries)
        self.drop(uploads)
