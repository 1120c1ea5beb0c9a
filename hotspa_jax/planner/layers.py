"""What a model's layers cost on one GPU, from its datasheet: arithmetic, memory traffic and collectives."""

import dataclasses
from typing import NamedTuple

import numpy as np

from hotspa_jax.planner.machines import Gpu
from hotspa_jax.planner.network import Cell

BLOCK = 128  # the attention kernels skip whole blocks only, which costs each token about this many more keys
LOGIT_BYTES = 18  # of memory traffic for each logit: fp32, read for the maximum, the sum and the gradient


class Shape(NamedTuple):
    """The sizes that costs depend on."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # hidden units
    mlp_inputs: int  # matrices into them: 2 where the MLP is gated
    vocab: int
    tied: bool = False
    window: int | None = None
    norm_inputs: int = 2  # that a layer keeps: 1 where attention and the MLP run side by side
    adapters: int = 0  # LoRA weights in a layer; with any, no other weight is trained

    def values(self, tp: int = 1) -> tuple[float, float]:
        """For a token, what one tensor shard's matrices give and take in attention, and in the MLP."""
        heads = self.heads / tp + max(self.kv_heads / tp, 1)
        return 2 * heads * self.head_size, (self.mlp_inputs + 1) * self.mlp / tp

    def matrices(self, tp: int = 1) -> float:
        """One tensor shard's weights in a layer."""
        return self.hidden * sum(self.values(tp)) + self.adapters / tp

    def trained(self, tp: int = 1) -> float:
        return self.adapters / tp or self.matrices(tp)

    @property
    def table(self) -> int:
        return self.vocab * self.hidden

    @property
    def weights(self) -> float:
        return self.layers * self.matrices() + (2 - self.tied) * self.table

    @property
    def trained_weights(self) -> float:
        return self.layers * self.adapters or self.weights

    def pairs(self, lengths: np.ndarray) -> np.ndarray:
        """For each document, its queries times the keys that they see: half its square, less what the window hides."""
        lengths = lengths.astype(np.float64)
        return (lengths**2 - np.maximum(lengths - (self.window or np.inf), 0) ** 2) / 2


class Recipe(NamedTuple):
    """A trainer's habits: above all, what its backward pass does besides its own products."""

    redone: tuple[float, float]  # the shares of attention's and the MLP's forward products that it runs again
    attention: float  # its attention products, where the forward pass has 2
    collectives: float  # over the tensor shards, for each of the forward pass's
    splits_tokens: bool = True  # whether tensor shards share out the norms and residuals (sequence parallelism)
    pads_heads: bool = True  # to a power of two, as Triton needs
    sums_apart: bool = True  # each row's gradient is written and then added to the fp32 sum, not added by its product


# The attention kernels' backward pass always computes the scores again, and tokens are always gathered again.
RECIPES = {"none": Recipe((0, 0), 5, 1.5), "selective": Recipe((0, 2 / 3), 5, 1.5), "full": Recipe((1, 2 / 3), 7, 1.75)}


@dataclasses.dataclass(frozen=True)
class Layers:
    """A model under one strategy. Each method gives [2]: the seconds of a row's forward and backward pass."""

    shape: Shape
    itemsize: int
    recipe: Recipe = RECIPES["none"]
    tp: int = 1
    cp: int = 1
    context_traffic: float = 0.0  # heads that a context shard receives for each token of the row

    def layer(self, cell: Cell, tokens: float, pairs: float) -> np.ndarray:
        shape, size, own = self.shape, self.itemsize, tokens / self.cp
        values, matrices, trained = shape.values(self.tp), shape.matrices(self.tp), shape.trained(self.tp)
        redone = shape.hidden * (self.recipe.redone[0] * values[0] + self.recipe.redone[1] * values[1])
        products = 2 * own * np.array([matrices, matrices + trained + redone])
        width = 1 << (shape.head_size - 1).bit_length() if self.recipe.pads_heads else shape.head_size
        scores = 2 * (pairs + tokens * BLOCK) * shape.heads * width / (self.tp * self.cp)
        attention = scores * np.array([2, self.recipe.attention])
        # Wide values are written, changed and read. Norms and residuals pass over a shard's own tokens only.
        moved = size * own * (3 * sum(values) + shape.hidden * (4 + 10 / (self.tp if self.recipe.splits_tokens else 1)))
        streamed = np.array([moved + size * matrices, (2.5 + redone / matrices) * moved + size * matrices])
        streamed[1] += (2 * size + 8) * trained * self.recipe.sums_apart

        tensor = 4 * cell.tp.seconds(own * shape.hidden * size)  # a gather and a scatter, in attention and the MLP
        seconds = tensor * np.array([1, self.recipe.collectives]) + self._sharding(cell, matrices, trained)
        if self.cp > 1:
            gathered = self.context_traffic * tokens * shape.head_size * size * self.cp / (self.cp - 1)
            seconds += cell.cp.seconds(gathered / 4) * np.array([2, 2 + 2 * self.recipe.redone[0]])
        return np.max(
            [
                np.maximum(self._work(gpu, products, streamed, attention) + seconds, (gpu.launch, 2 * gpu.launch))
                for gpu in cell.gpus
            ],
            axis=0,
        )

    def embedding(self, cell: Cell, tokens: float) -> np.ndarray:
        table, values = self.shape.table / self.tp, tokens / self.cp * self.shape.hidden
        streamed = values * np.array([2 * self.itemsize, 12])
        seconds = np.max([self._work(gpu, 0 * streamed, streamed) for gpu in cell.gpus], axis=0)
        return seconds + cell.tp.seconds(values * self.itemsize) + self._sharding(cell, table, self._trained(table))

    def head(self, cell: Cell, tokens: float) -> np.ndarray:
        """With the loss."""
        table, own = self.shape.table / self.tp, tokens / self.cp
        products = 2 * own * np.array([table, table + self._trained(table)])
        logits = LOGIT_BYTES * own * table / self.shape.hidden
        streamed = logits / 2 + self.itemsize * table + np.array([0, 12 * self._trained(table)])
        seconds = np.max([self._work(gpu, products, streamed) for gpu in cell.gpus], axis=0)
        tensor = cell.tp.seconds(own * self.shape.hidden * self.itemsize)
        return seconds + tensor + self._sharding(cell, table, self._trained(table))

    def _trained(self, table: float) -> float:
        return 0 if self.shape.adapters else table

    def _work(self, gpu: Gpu, products: np.ndarray, streamed: np.ndarray, scores: np.ndarray | float = 0) -> np.ndarray:
        peak = gpu.fp32_flops if self.itemsize == 4 else gpu.flops
        return (products / gpu.products + scores / gpu.attention) / peak + streamed / (gpu.bandwidth * gpu.streaming)

    def _sharding(self, cell: Cell, weights: float, trained: float) -> np.ndarray:
        """Under fsdp each pass gathers its weights, and the backward pass scatters their gradient."""
        gather = cell.fsdp.seconds(weights * self.itemsize)
        return np.array([gather, gather + cell.fsdp.seconds(4 * trained)])
