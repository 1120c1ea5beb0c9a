"""Prepares a batch on the host, ahead of its step: dispatches it, and reads this process's documents."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotspa_jax.data.batches import Batch
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.data.dispatch import POLICIES, Assignment, Dispatch
from hotspa_jax.data.packing import write_row
from hotspa_jax.meshes.strategy import Bucket
from hotspa_jax.planner.costs import CostModel, useful_flops
from hotspa_jax.step.bucket import BucketProgram, Call


@dataclasses.dataclass(frozen=True)
class Work:
    """A batch, ready to run."""

    end: int  # the data position after it
    tokens: int
    targets: int
    flops: float  # the useful ones
    assignments: Dispatch
    calls: dict[Bucket, list[Call]]

    def metrics(self) -> dict[str, Any]:
        parts = self.assignments.items()
        return {
            "tokens": self.tokens,
            "targets": self.targets,
            "padding": 1 - self.tokens / sum(part.rows * bucket.row_tokens for bucket, part in parts),
            "buckets": [{"max_len": b.max_len, "documents": part.documents, "rows": part.rows} for b, part in parts],
        }


def prepare(
    batch: Batch, corpus: Corpus, policy: str, costs: CostModel, programs: Mapping[Bucket, BucketProgram]
) -> Work:
    lengths = corpus.lengths[batch.numbers].astype(np.int64)
    assignments = POLICIES[policy](lengths, costs)
    own = [
        index
        for bucket, part in assignments.items()
        for replica in programs[bucket].local_replicas
        for row in part.replicas[replica]
        for index in row
    ]
    documents = dict(zip(own, corpus.read(batch.numbers[own]), strict=True))
    trained = dict(zip(own, corpus.trained(batch.numbers[own]), strict=True))
    calls = {bucket: _calls(programs[bucket], part, documents, trained) for bucket, part in assignments.items()}
    flops = useful_flops(costs.model, lengths)
    return Work(batch.end, int(lengths.sum()), int(corpus.targets[batch.numbers].sum()), flops, assignments, calls)


def _calls(
    program: BucketProgram,
    part: Assignment,
    documents: Mapping[int, np.ndarray],
    trained: Mapping[int, np.ndarray | None],
) -> list[Call]:
    calls = []
    for start in range(0, max(map(len, part.replicas)), program.capacity):
        turn = [rows[start : start + program.capacity] for rows in part.replicas]
        blocks = {replica: np.zeros(program.rows_like.shape[1:], np.int32) for replica in program.local_replicas}
        for replica, block in blocks.items():
            for place, row in enumerate(turn[replica]):
                masks = [trained[index] for index in row]
                block[place] = write_row([documents[index] for index in row], program.bucket.row_tokens, masks)
        calls.append(Call(blocks, np.array([len(rows) for rows in turn], np.int32)))
    return calls
