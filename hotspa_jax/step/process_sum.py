"""Adds up an array that every process holds on its host. It goes through the devices, as it may be large."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from hotspa_jax.distributed import peers
from hotspa_jax.reshard.buffers import abstract_buffers

PIECE = 2**16  # values at a time, so that one program serves every size


class ProcessSum:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._like = abstract_buffers((1, PIECE), np.float32, mesh)
        self._program: jax.stages.Compiled | None = None

    def compile(self) -> None:
        if peers.count() > 1:
            add = jax.jit(lambda pieces: pieces.sum(axis=0), out_shardings=NamedSharding(self._mesh, P()))
            self._program = add.lower(self._like).compile()

    def __call__(self, own: np.ndarray) -> np.ndarray:
        """own: [values] of fp32, as many in every process"""
        if self._program is None:
            return own
        peers.exchange()  # a process with more rows may be later than a first collective waits
        sums = []
        for piece in np.pad(own, (0, PIECE - len(own) % PIECE)).reshape(-1, PIECE):
            pieces = np.zeros((len(self._mesh.local_devices), PIECE), np.float32)
            pieces[0] = piece
            arrays = [
                jax.device_put(row[None], device) for row, device in zip(pieces, self._mesh.local_devices, strict=True)
            ]
            spread = jax.make_array_from_single_device_arrays(self._like.shape, self._like.sharding, arrays)
            sums.append(np.asarray(self._program(spread)))
        return np.concatenate(sums)[: len(own)]
