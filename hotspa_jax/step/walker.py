"""The host's walk of a timetable: it launches this process's passes and exchanges in order, and waits for no GPU."""

import collections
import dataclasses
import heapq
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from hotspa_jax.meshes.timetable import BACKWARD, FORWARD
from hotspa_jax.meshes.walk import Entry, Exchange, Handover, StagePass, walk
from hotspa_jax.reshard.buffers import abstract_buffers, by_device, flat_mesh, joined, keep_in_order
from hotspa_jax.reshard.parts import from_parts, parts_of
from hotspa_jax.step.bucket import MicroBatches, trace_zeros
from hotspa_jax.step.exchange import Link, compile_exchange
from hotspa_jax.step.hardware import Hardware
from hotspa_jax.step.stage_program import Kept, StageProgram
from hotspa_jax.step.tallies import Scales

Box = dict[jax.Device, Array]  # a stage's activations or their gradient, on each of its devices in this process
Form = tuple[int, Handover, bool, bool]  # an exchange's stage and handover, and whether it sends forward and backward


@dataclasses.dataclass
class Held:
    """What a stage has during a call."""

    weights: dict[str, Array]
    gradient: dict[str, Array]
    kept: Kept
    losses: Box  # each device has one buffer, whatever stages it is in
    rows: MicroBatches


class PipelineWalker:
    """One pipeline's compiled programs, as far as this process takes part in them. A call has at most `rounds`."""

    def __init__(
        self,
        stages: Sequence[StageProgram],
        widths: tuple[int, ...],
        hardware: Hardware,
        lockstep: int,
        schedule: str,
        rounds: int,
    ) -> None:
        self.stages = stages
        self._widths = widths
        self._schedule = schedule
        own = {n: stage for n, stage in enumerate(stages) if hardware.runs(stage.placed.devices)}
        self._own = set(own)
        self._links = {n: Link(*pair) for n, pair in enumerate(itertools.pairwise(stages)) if {n, n + 1} & self._own}
        self._blanks = {n: trace_zeros(stage.box_like, stage.mesh).lower().compile() for n, stage in own.items()}
        self._losses_like = {n: stage.sums_like[1] for n, stage in own.items()}
        self._boxes_like = {}
        for n, link in self._links.items():
            mesh = flat_mesh([hardware.devices[device] for device in link.devices])
            box = stages[n].box_tokens, stages[n].model.hidden_size
            self._boxes_like[n] = abstract_buffers(box, stages[n].dtype, mesh)

        def exchange(stage: int, handover: Handover, forward: bool, backward: bool) -> jax.stages.Compiled:
            link = self._links[stage]
            down = link.sends(handover, lockstep)
            sends = list(down) if forward else []
            if backward:
                sends += [send.reversed() for send in down]
            return compile_exchange(tuple(sends), link.block, link.devices, self._boxes_like[stage])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            passes = {(n, way): pool.submit(own[n].compile_pass, way) for n in own for way in own[n].directions}
            exchanges = {form: pool.submit(exchange, *form) for form in self._forms(rounds)}
        self.passes = {key: future.result() for key, future in passes.items()}
        self.exchanges = {form: future.result() for form, future in exchanges.items()}
        self._is_connected = False

    def entries(self, rounds: int) -> list[tuple[float, Entry]]:
        """This process's entries for so many rounds, each with its place in the whole walk, from 0 to 1."""
        every = walk(self._widths, rounds, self._schedule)
        own: list[tuple[float, Entry]] = []
        for number, entry in enumerate(every):
            if entry.stage in (self._links if isinstance(entry, Exchange) else self._own):
                own += [(number / len(every), part) for part in self._one_way_if_need_be(entry)]
        return own

    def programs_of(self, stage: int) -> list[jax.stages.Compiled]:
        """A stage's passes, and the exchanges that it takes part in."""
        passes = [program for (own, _), program in self.passes.items() if own == stage]
        return passes + [program for form, program in self.exchanges.items() if stage - form[0] in (0, 1)]

    def most_boxes(self, stage: int) -> int:
        """How many boxes a stage can hold: a blank one, and those to and from one pass of each neighbour."""
        neighbours = [width for n, width in enumerate(self._widths) if abs(n - stage) == 1]
        return 1 + sum(2 * -(-width // self._widths[stage]) for width in neighbours)

    def launches(self, held: Sequence[Held | None], rounds: int, scales: Scales) -> Iterator[float]:
        """Yield each entry's place in the walk, and then launch it."""
        entries = self.entries(rounds)
        blanks = {n: by_device(zeros()) for n, zeros in self._blanks.items()}
        self._connect(blanks)
        # By the pass that made or that takes them. An outbox is dropped with its last exchange.
        outboxes: dict[StagePass, Box] = {}
        inboxes: dict[StagePass, Box] = {}
        uses = collections.Counter(sender for _, entry in entries for sender, _ in _ends(entry))
        for place, entry in entries:
            yield place
            if isinstance(entry, StagePass):
                box = self._run_pass(entry, held, inboxes.pop(entry, blanks[entry.stage]), scales)
                if uses[entry]:
                    outboxes[entry] = box
                elif box:  # the last stage's forward pass has gone on through the loss
                    inboxes[entry._replace(direction=BACKWARD)] = box
                continue
            sent = blanks.get(entry.stage, {}) | blanks.get(entry.stage + 1, {})
            so_far = dict(sent)
            for sender, receiver in _ends(entry):
                uses[sender] -= 1
                sent |= outboxes.get(sender, {}) if uses[sender] else outboxes.pop(sender, {})
                so_far |= inboxes.pop(receiver, {})
            arrived = self._exchange(_form(entry), sent, so_far)
            for _, receiver in _ends(entry):
                inboxes[receiver] = {device: arrived[device] for device in blanks.get(receiver.stage, ())}

    def _run_pass(self, entry: StagePass, held: Sequence[Held | None], inbox: Box, scales: Scales) -> Box:
        own = held[entry.stage]
        assert own
        box = joined(inbox, self.stages[entry.stage].box_like)
        program = self.passes[entry.stage, entry.direction]
        sums = own.gradient, own.kept, joined(own.losses, self._losses_like[entry.stage])
        own.gradient, own.kept, loss, out = program(own.weights, *sums, own.rows, box, np.int32(entry.turn), scales)
        keep_in_order(loss)
        own.losses.update(by_device(loss))
        return by_device(out)

    def _exchange(self, form: Form, outboxes: Box, inboxes: Box) -> Box:
        like = self._boxes_like[form[0]]
        arrived = self.exchanges[form](joined(outboxes, like), joined(inboxes, like))
        keep_in_order(arrived)
        return by_device(arrived)

    def _connect(self, blanks: dict[int, Box]) -> None:
        """Run each exchange once before any pass. Gloo waits only 30 s for a first one, and a pipeline fills slowly."""
        if not self._is_connected:
            self._is_connected = True
            for form in self.exchanges:
                both = blanks.get(form[0], {}) | blanks.get(form[0] + 1, {})
                self._exchange(form, both, both)

    def _forms(self, rounds: int) -> list[Form]:
        """Every exchange that up to so many rounds can need. With fewer, one of two directions may be missing."""
        forms = {_form(entry) for _, entry in self.entries(rounds) if isinstance(entry, Exchange)}
        forward_only = {(stage, handover, True, False) for stage, handover, forward, _ in forms if forward}
        backward_only = {(stage, handover, False, True) for stage, handover, _, backward in forms if backward}
        return sorted(forms | forward_only | backward_only)

    def _one_way_if_need_be(self, entry: Entry) -> list[Entry]:
        if isinstance(entry, Exchange) and entry.forward and entry.backward and self._links[entry.stage].shares_devices:
            return [entry._replace(backward=None), entry._replace(forward=None)]
        return [entry]


class Walker:
    """All of a bucket's pipelines. It is called as a bucket's one compiled program is."""

    def __init__(self, pipelines: Sequence[PipelineWalker]) -> None:
        self.pipelines = pipelines
        self._stages = [stage for pipeline in pipelines for stage in pipeline.stages]

    def __call__(
        self,
        weights: dict[str, Any],
        gradient: dict[str, Any],
        residuals: list[Kept | None],
        loss: Array,
        rows: Any,
        counts: Any,
        scales: Scales,
    ) -> tuple[dict[str, Any], list[Kept | None], Array]:
        """`rows` and `counts` are as `StagedProgram.upload` gives them."""
        keep_in_order((weights, gradient, loss))
        loss_like = jax.ShapeDtypeStruct(loss.shape, loss.dtype, sharding=loss.sharding)
        losses = by_device(loss)
        held: list[Held | None] = []
        for number, (stage, own_rows) in enumerate(zip(self._stages, rows, strict=True)):
            if own_rows is None:
                held.append(None)
                continue
            gradient_like, _ = stage.sums_like
            own_weights = {name: parts_of(weights[name])[number] for name in stage.specs}
            own_gradient = {name: parts_of(gradient[name])[number] for name in gradient_like}
            kept = residuals[number] if residuals else None
            held.append(Held(own_weights, own_gradient, kept or Kept([], []), losses, own_rows))

        # A process with devices in several pipelines keeps them abreast, since a device queues only so many launches.
        each = iter(held)
        walks = [
            pipeline.launches([next(each) for _ in pipeline.stages], rounds, scales)
            for pipeline, rounds in zip(self.pipelines, counts.tolist(), strict=True)
        ]
        for _ in heapq.merge(*walks):  # taking a walk's next place launches its entry
            pass

        sums = {name: from_parts([own.gradient.get(name) if own else None for own in held]) for name in gradient}
        return sums, [own.kept if own else None for own in held], joined(losses, loss_like)


def _form(entry: Exchange) -> Form:
    return entry.stage, entry.handover, entry.forward is not None, entry.backward is not None


def _ends(entry: Entry) -> list[tuple[StagePass, StagePass]]:
    """For each direction of an exchange, the pass that made what it sends and the pass that takes it."""
    if isinstance(entry, StagePass):
        return []
    upper = entry.stage
    lower = entry.stage + 1
    ends = []
    if turns := entry.forward:
        ends.append((StagePass(upper, FORWARD, turns[0]), StagePass(lower, FORWARD, turns[1])))
    if turns := entry.backward:
        ends.append((StagePass(lower, BACKWARD, turns[1]), StagePass(upper, BACKWARD, turns[0])))
    return ends
