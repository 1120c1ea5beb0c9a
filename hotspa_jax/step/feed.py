"""Prepares a batch on the host, ahead of its step: dispatches it, and reads this process's documents."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hotspa_jax.costs.shape import useful_flops
from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.dispatch.assignment import Assignment, Dispatch, PlacedRow
from hotspa_jax.dispatch.packing import write_row
from hotspa_jax.dispatch.policies import POLICIES
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.model.packed import PLACE, PackedRow
from hotspa_jax.step.bucket import Call, Calls
from hotspa_jax.step.spec import Program, StepSpec

Extras = Mapping[str, np.ndarray]  # of a document: each one number, or one for each token but the first


@dataclasses.dataclass(frozen=True)
class Work:
    """A batch, ready to run."""

    end: int  # the data position after it
    tokens: int
    targets: int
    counted: int  # the tokens that another of their document follows
    flops: float  # the useful ones
    assignments: Dispatch
    calls: Calls


def prepare(batch: Batch, corpus: Corpus, policy: str, spec: StepSpec, extras: Sequence[Extras] = ()) -> Work:
    """For training. `extras` has each document's, in the batch's order."""
    return _prepare(batch, corpus, policy, spec, spec.programs, lambda index: extras[index] if extras else {})


def prepare_scoring(batch: Batch, corpus: Corpus, policy: str, spec: StepSpec) -> Work:
    """For forward passes alone. The places number all tokens but each document's first, in the batch's order."""
    counts = corpus.lengths[batch.numbers] - 1
    stops = 1 + np.cumsum(counts)

    def places(index: int) -> Extras:
        return {PLACE: np.arange(stops[index] - counts[index], stops[index], dtype=np.int32)}

    return _prepare(batch, corpus, policy, spec, spec.scoring, places)


def _prepare(
    batch: Batch,
    corpus: Corpus,
    policy: str,
    spec: StepSpec,
    programs: Mapping[Bucket, Program],
    extras_of: Callable[[int], Extras],
) -> Work:
    lengths = corpus.lengths[batch.numbers].astype(np.int64)
    assignments = POLICIES[policy](lengths, spec.costs)
    in_local_lanes = (
        index
        for bucket, assignment in assignments.items()
        for lane in programs[bucket].local_lanes
        for row in assignment.lanes[lane]
        for index in row.documents
    )
    own = list(dict.fromkeys(in_local_lanes))
    documents = dict(zip(own, corpus.read(batch.numbers[own]), strict=True))
    trained = dict(zip(own, corpus.trained(batch.numbers[own]), strict=True))

    def write(row: PlacedRow) -> PackedRow:
        ids = [documents[n] for n in row.documents]
        masks = [trained[n] for n in row.documents]
        return write_row(ids, row.shape.tokens, masks, [extras_of(n) for n in row.documents])

    return Work(
        end=batch.end,
        tokens=int(lengths.sum()),
        targets=int(corpus.targets[batch.numbers].sum()),
        counted=int(lengths.sum()) - len(lengths),
        flops=useful_flops(spec.costs.cost_model.model, lengths),
        assignments=assignments,
        calls={bucket: _calls(programs[bucket], assignments[bucket], write) for bucket in assignments},
    )


def warm_up_calls(program: Program) -> list[Call]:
    """Calls in which all lanes run an empty row of each degree together, where groups will later run apart.

    XLA guards a collective only against a first call that meets other work, and Gloo connects a group only then.
    """
    wide = [shape for shape in program.shapes if shape.degree > 1] if program.bucket.strategy.has_groups else []
    counts = np.ones(program.bucket.strategy.lanes, np.int32)
    empty_rows = (program.micro_batches([write_row([], shape.tokens)]) for shape in wide)
    return [Call(dict.fromkeys(program.local_lanes, rows), counts) for rows in empty_rows]


def _calls(program: Program, assignment: Assignment, write: Callable[[PlacedRow], PackedRow]) -> list[Call]:
    """Split the lanes' rows into as many calls of the bucket's program as they need.

    All lanes are cut at the same count of rows, so that a group's row stays in one call.
    """
    room = program.rows_per_call * program.bucket.row_tokens
    most_rows = program.micro_batches_per_call

    def fitting(rows: list[PlacedRow]) -> int:
        ends = list(itertools.accumulate(row.shape.tokens for row in rows[:most_rows]))
        return bisect.bisect_right(ends, room) if ends and ends[-1] > room else most_rows

    def call(lanes: list[list[PlacedRow]]) -> Call:
        laid = {lane: program.micro_batches(list(map(write, lanes[lane]))) for lane in program.local_lanes}
        return Call(laid, np.array(list(map(len, lanes)), np.int32))

    calls = []
    left = [rows[assignment.gathers : len(rows) - assignment.reduces] for rows in assignment.lanes]
    while any(left):
        count = min(map(fitting, left))
        calls.append(call([rows[:count] for rows in left]))
        left = [rows[count:] for rows in left]
    if assignment.gathers:
        calls.insert(0, call([rows[:1] for rows in assignment.lanes])._replace(gathers=True))
    if assignment.reduces:
        is_the_same_round = assignment.gathers and max(map(len, assignment.lanes)) == 1
        last = calls.pop() if is_the_same_round else call([rows[-1:] for rows in assignment.lanes])
        calls.append(last._replace(reduces=True))
    return calls
