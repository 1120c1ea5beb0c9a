"""What a model's layers cost on one GPU, from its datasheet: arithmetic, memory traffic and collectives."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hotspa_jax.costs.machines import Gpu
from hotspa_jax.costs.network import StageGpus
from hotspa_jax.costs.shape import Shape
from hotspa_jax.model.expert_parallel import FIRST_ROUND

BLOCK = 128  # the attention kernels skip whole blocks only, which costs each token about this many more keys
LOGIT_BYTES = 18  # of memory traffic for each logit: fp32, read for the maximum, the sum and the gradient
# What the programs compiled for H100s show, rounded down. tests/step/test_compiled.py holds these against them.
# The most of each kind's time that is hidden, in the forward and the backward pass: a layer starts and ends with some.
HIDDEN = {"tp": np.array([0.7, 0.8]), "cp": np.array([0.9, 0.9]), "fsdp": np.array([0.95, 0.95]), "ep": np.zeros(2)}
EXPERT_TILES = 1.1  # the rows of the tiles that the experts multiply, over their own
COVER = 0.6  # the share of a pass's matrix products that can have collectives beside them


class Recipe(NamedTuple):
    """A trainer's habits: above all, what its backward pass does besides its own products."""

    redone: tuple[float, float]  # the shares of attention's and the MLP's forward products that it runs again
    attention: float  # its attention products, where the forward pass has 2
    collectives: float  # over the tensor shards, for each of the forward pass's
    splits_tokens: bool = True  # whether tensor shards share out the norms and residuals (sequence parallelism)
    pads_heads: bool = True  # to a power of two, as Triton needs
    sums_apart: bool = True  # each row's gradient is written and then added to the fp32 sum, not added by its product
    overlaps: bool = False  # whether it is our step for GPUs: rows in halves, and collectives beside matrix products


# The attention kernels' backward pass always computes the scores again, and tokens are always gathered again.
RECIPES = {"none": Recipe((0, 0), 5, 1.5), "selective": Recipe((0, 2 / 3), 5, 1.5), "full": Recipe((1, 2 / 3), 7, 1.75)}


def recipe_for(remat: str, gpus: Iterable[Gpu]) -> Recipe:
    """This trainer's, on these devices."""
    if not all(gpu.overlaps for gpu in gpus):
        return RECIPES[remat]
    return RECIPES[remat]._replace(sums_apart=False, overlaps=True)


@dataclasses.dataclass(frozen=True)
class LayerCosts:
    """A model under one strategy. Each method gives [2]: the seconds of a row's forward and backward pass."""

    shape: Shape
    itemsize: int
    recipe: Recipe = RECIPES["none"]
    tp: int = 1
    cp: int = 1
    context_traffic: float = 0.0  # heads that a context shard receives for each token of the row
    in_pipeline: bool = False
    fsdp: int = 1
    regathers: bool = True  # under fsdp, in the backward pass; an edge round has kept the matrices
    puts_off: bool = False  # whether the products for the weights' gradients make a pass of their own, W
    ep: int = 1
    expert_fsdp: int = 1  # the fsdp devices that have the same experts

    def layer(self, stage: StageGpus, tokens: float, pairs: float) -> np.ndarray:
        shape = self.shape
        size = self.itemsize
        own = tokens / self.cp
        values = shape.values(self.tp)
        matrices = shape.active(self.tp)
        trained = shape.active_trained(self.tp)
        redone = shape.hidden * (self.recipe.redone[0] * values[0] + self.recipe.redone[1] * values[1])
        products = 2 * own * np.array([matrices, matrices + trained + redone])
        width = 1 << (shape.head_size - 1).bit_length() if self.recipe.pads_heads else shape.head_size
        scores = 2 * (pairs + tokens * BLOCK) * shape.heads * width / (self.tp * self.cp)
        attention = scores * np.array([2, self.recipe.attention])
        moved = self.kernel_traffic(tokens) if self.recipe.overlaps else self._plain_traffic(own, redone / matrices)
        streamed = moved + size * matrices
        if shape.quantized_bytes:  # each pass reads the codes, and writes the matrices that its products read
            streamed += (shape.quantized_bytes + size) * shape.matrices(self.tp, self.ep)
        if shape.experts:
            products = products + (EXPERT_TILES - 1) * 2 * own * shape.hidden * values[1] * np.array([1, 2])
            streamed += self._expert_traffic(own)
        if self.recipe.sums_apart:
            streamed[1] += (2 * size + 8) * trained

        covering = products.copy()  # that collectives can run beside
        if self.puts_off:  # what those products take is written to a stash
            covering[1] -= 2 * own * trained
            streamed[1] += 2 * size * own * (4 * shape.hidden / self.tp + sum(values))

        collectives = self.collectives(stage, tokens)
        times = []
        for gpu in stage.gpus:
            seconds = self._work(gpu, products, streamed, attention) + sum(collectives.values())
            if self.recipe.overlaps:
                seconds -= self.hidden(gpu, collectives, covering)
                seconds[1] += self._accumulation(gpu, own)
            times.append(np.maximum(seconds, (gpu.launch, 2 * gpu.launch)))
        return np.max(times, axis=0)

    def weight_gradients(self, stage: StageGpus, tokens: float) -> float:
        """Of the seconds of a layer's backward pass, those of W."""
        if not self.puts_off:
            return 0
        trained = self.shape.active_trained(self.tp)
        own = tokens / self.cp
        streamed = (2 * self.itemsize + 8) * trained if self.recipe.sums_apart else 0
        times = []
        for gpu in stage.gpus:
            seconds = float(self._work(gpu, np.array(2 * own * trained), np.array(streamed)))
            times.append(seconds + (self._accumulation(gpu, own) if self.recipe.overlaps else 0))
        return max(times)

    def kernel_traffic(self, tokens: float) -> np.ndarray:
        """Bytes that our step's other kernels move on a GPU while no product runs, as the compiled programs have it."""
        shape = self.shape
        redoes_attention, redoes_mlp = (share > 0 for share in self.recipe.redone)
        # For a token: a shard's part of the residual stream, its queries and keys, and the MLP's wide values.
        stream = shape.hidden / self.tp
        attention, mlp = shape.values(self.tp)
        rotated = attention / 2
        forward = 4 * stream + 2 * rotated + mlp  # norms, RoPE and the activation function
        backward = 24 * stream + 6 * rotated + 2 * mlp
        kept = stream
        if redoes_attention:
            backward += forward
        else:
            kept += stream + attention
        if not redoes_mlp:
            kept += mlp - shape.mlp / self.tp
        # Residuals are copied into their stacks beside the products, but only in the plainest programs.
        if self._halves > 1 or self.in_pipeline or shape.adapters:
            forward += 2 * kept
        values = np.array([forward, backward])
        if self._halves > 1:
            values += 8 * stream  # sums that collectives part from their products
        shards = 0.0 * values
        if self.fsdp > 1:  # each is copied out to be gathered, and each gradient's is added to the sum
            gathered, trained = self._sharded
            shards += 2 * gathered + np.array([0, 12 * trained])
        return self.itemsize * tokens / self.cp * values + shards / self.fsdp

    def _expert_traffic(self, own: float) -> np.ndarray:
        """Each of a token's choices is copied on its way, and each of the device's experts is read, for each half.

        The experts' gradient is written in fp32, and then added to the sum.
        """
        shape = self.shape
        copies = 4 if self.ep == 1 else 8 * FIRST_ROUND
        choices = copies * shape.per_token * own * shape.hidden * self.itemsize * np.array([1, 2])
        for_each_weight = self.itemsize + np.array([0, 16 * (1 - shape.frozen_experts)])
        return choices + self._halves * shape.of_experts(self.tp, self.ep) * for_each_weight

    @property
    def _sharded(self) -> tuple[float, float]:
        """The bytes of a layer that fsdp gathers, and the trained weights among them."""
        shape = self.shape
        whole = shape.of_experts(self.tp, self.ep) if self.expert_fsdp == 1 else 0
        gathered = shape.layer_bytes(self.itemsize, self.tp, self.ep) - shape.matrix_itemsize(self.itemsize) * whole
        return gathered, shape.trained(self.tp, self.ep) - (1 - shape.frozen_experts) * whole

    def _plain_traffic(self, own: float, redone: float) -> np.ndarray:
        """Wide values are written, changed and read. Norms and residuals pass over a shard's own tokens only."""
        stream = self.shape.hidden * (4 + 10 / (self.tp if self.recipe.splits_tokens else 1))
        return self.itemsize * own * (3 * sum(self.shape.values(self.tp)) + stream) * np.array([1, 2.5 + redone])

    def collectives(self, stage: StageGpus, tokens: float) -> dict[str, np.ndarray]:
        """The seconds that a layer's collectives keep the links busy, by kind."""
        shape = self.shape
        size = self.itemsize
        halves = self._halves
        # A gather and a scatter, in attention and in the MLP.
        tensor = 4 * halves * stage.tp.seconds(tokens / self.cp / halves * shape.hidden * size)
        context = 0.0
        if self.cp > 1:
            gathered = self.context_traffic * tokens * shape.head_size * size * self.cp / (self.cp - 1)
            context = halves * stage.cp.seconds(gathered / 4 / halves)
        # Under fsdp each pass gathers each matrix, and the backward pass scatters its gradient.
        count = 5 + shape.mlp_inputs
        gathered, trained = self._sharded
        gather = count * stage.fsdp.seconds(gathered / count)
        scatter = count * stage.fsdp.seconds(4 * trained / count)
        # Tokens go to their experts and back. The backward pass sends them again, and their gradients both ways.
        choices = FIRST_ROUND * shape.per_token * tokens / self.cp
        experts = halves * stage.ep.seconds(choices / halves * shape.hidden * size) if self.ep > 1 else 0
        return {
            "tp": tensor * np.array([1, self.recipe.collectives]),
            "cp": context * np.array([2, 2 + 2 * self.recipe.redone[0]]),
            "fsdp": np.array([gather, self.regathers * gather + scatter]),
            "ep": experts * np.array([2, 3]),
        }

    def hidden(self, gpu: Gpu, collectives: dict[str, np.ndarray], products: np.ndarray) -> np.ndarray:
        """Of those seconds, the ones that pass beside products of this many FLOPs."""
        most = sum(HIDDEN[kind] * seconds for kind, seconds in collectives.items())
        return np.minimum(most, COVER * self._work(gpu, products, 0 * products))

    def embedding(self, stage: StageGpus, tokens: float) -> np.ndarray:
        values = tokens / self.cp * self.shape.hidden
        streamed = values * np.array([2 * self.itemsize, 12])
        seconds = np.max([self._work(gpu, 0 * streamed, streamed) for gpu in stage.gpus], axis=0)
        return seconds + stage.tp.seconds(values * self.itemsize)

    def head(self, stage: StageGpus, tokens: float) -> np.ndarray:
        """With the loss."""
        table = self.shape.table / self.tp
        own = tokens / self.cp
        trained = table if self.shape.trains_head else 0
        products = 2 * own * np.array([table, table + trained])
        logits = LOGIT_BYTES * own * table / self.shape.hidden
        streamed = logits / 2 + self.itemsize * table + np.array([0, 12 * trained])
        seconds = np.max([self._work(gpu, products, streamed) for gpu in stage.gpus], axis=0)
        tensor = stage.tp.seconds(own * self.shape.hidden * self.itemsize)
        return seconds + tensor

    def _work(self, gpu: Gpu, products: np.ndarray, streamed: np.ndarray, scores: np.ndarray | float = 0) -> np.ndarray:
        peak = gpu.fp32_flops if self.itemsize == 4 else gpu.flops
        return (products / gpu.products + scores / gpu.attention) / peak + streamed / (gpu.bandwidth * gpu.streaming)

    def _accumulation(self, gpu: Gpu, own: float) -> float:
        """A weight's product reads and writes its fp32 sum as it goes, which only a short row's must wait for."""
        trained = self.shape.active_trained(self.tp)
        product = self._work(gpu, np.array(2 * own * trained), np.array(0))
        return max(float(self._work(gpu, np.array(0), np.array(8 * trained * self._halves)) - product), 0)

    @property
    def _halves(self) -> int:
        return 2 if self.recipe.overlaps and self.tp * self.cp > 1 else 1
