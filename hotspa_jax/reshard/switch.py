"""A switch: moves grouped into chunks that run one after another and free their sources as they go."""

import sys
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

import jax
from jax.sharding import Mesh

from hotspa_jax.reshard.plans import Move, Plan
from hotspa_jax.reshard.program import compile_moves
from hotspa_jax.reshard.transfers import Hosts

MESSAGE_BYTES = 64 * 2**20  # large enough for a link's full bandwidth
CHUNKS = 16  # a chunk of small tensors holds at most this share of a layout

Key = TypeVar("Key", bound=Hashable)


class Switch(Generic[Key]):
    """Compiled moves over named buffers.

    Beyond the larger layout, a switch needs memory for the smaller side of one chunk and for its messages.
    Each chunk is a program to compile and launch, so none is cut below `min_chunk_bytes`; with None, for
    sources that outlive the switch anyway, there is one chunk.
    """

    def __init__(self, moves: Mapping[Key, Move], mesh: Mesh, hosts: Hosts, min_chunk_bytes: int | None) -> None:
        self.moves = dict(moves)
        self.plan = Plan.of(list(moves.values()), hosts)
        layout_bytes = max(sum(m.source_bytes for m in moves.values()), sum(m.target_bytes for m in moves.values()))
        floor = min_chunk_bytes or sys.maxsize
        chunk_bytes = max(layout_bytes // CHUNKS, floor)
        message_bytes = min(max(chunk_bytes // 8, floor), MESSAGE_BYTES)
        self.chunks = [
            (keys, compile_moves(tuple(moves[key] for key in keys), mesh, hosts, message_bytes))
            for keys in _chunk(moves, chunk_bytes)
        ]
        # A GPU frees and allocates in the order of its stream. A CPU allocates whatever has been launched.
        self._waits = mesh.devices.flat[0].platform == "cpu"

    def __call__(self, buffers: dict[Key, jax.Array]) -> None:
        """Replace each buffer with its target. A source is freed once nothing else refers to it."""
        for number, (keys, program) in enumerate(self.chunks):
            if number and self._waits:
                jax.block_until_ready(buffers)
            copied = [buffers.pop(key) for key in keys if not self.moves[key].summed]
            summed = [buffers.pop(key) for key in keys if self.moves[key].summed]
            buffers.update(zip(keys, program(copied, summed)[0], strict=True))
            del copied, summed


def _chunk(moves: Mapping[Key, Move], limit: int) -> list[list[Key]]:
    def urgency(key: Key) -> tuple[int, int]:
        # Tensors that shrink go first, so the largest of all are in flight while memory is emptiest.
        move = moves[key]
        return (0, move.target_bytes) if move.target_bytes < move.source_bytes else (1, -move.source_bytes)

    chunks: list[list[Key]] = []
    room = 0
    for key in sorted((key for key, move in moves.items() if not move.changes_nothing), key=urgency):
        size = max(moves[key].source_bytes, moves[key].target_bytes)
        if size > room or not chunks:
            chunks.append([])
            room = limit
        chunks[-1].append(key)
        room -= size
    return chunks
