"""The sizes of a model that its costs depend on."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hotspa_jax.model.decoder import EMBEDDING, Architecture, weight_specs
from hotspa_jax.model.lora import FACTORS


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # the hidden units that a token goes through, in all of its experts
    mlp_inputs: int  # matrices into them: 2 where the MLP is gated
    vocab: int
    tied: bool = False
    window: int | None = None
    norm_inputs: int = 2  # that a layer keeps: 1 where attention and the MLP run side by side
    adapters: int = 0  # LoRA weights in a layer
    experts: int = 0
    per_token: int = 0  # of those
    windowed: float = 1  # the share of the layers that have the window
    frozen: float = 0  # the share of a layer's matrices, outside any experts
    frozen_experts: float = 0  # and the share of theirs
    trains_embedding: bool = True
    trains_head: bool = True
    quantized_bytes: float = 0  # for each weight of a layer's matrices, with its share of a scale
    compressed: bool = False  # whether a cast at home makes a copy of those

    def values(self, tp: int = 1) -> tuple[float, float]:
        """For a token, what one tensor shard's matrices give and take in attention, and in the MLP."""
        heads = self.heads / tp + max(self.kv_heads / tp, 1)
        return 2 * heads * self.head_size, (self.mlp_inputs + 1) * self.mlp / tp

    def active(self, tp: int = 1) -> float:
        """Of one tensor shard's weights in a layer, those that a token is multiplied by."""
        return self.hidden * sum(self.values(tp)) + (self.adapters + self.experts * self.hidden) / tp

    def active_trained(self, tp: int = 1) -> float:
        in_experts = self.hidden * self.values(tp)[1] if self.experts else 0
        others = self.active(tp) - self.adapters / tp - in_experts
        return self.adapters / tp + (1 - self.frozen) * others + (1 - self.frozen_experts) * in_experts

    def of_experts(self, tp: int = 1, ep: int = 1) -> float:
        """The weights of one device's experts in a layer."""
        return self.hidden * self.values(tp)[1] * self.experts / (ep * self.per_token) if self.experts else 0

    def matrices(self, tp: int = 1, ep: int = 1) -> float:
        """One device's weights in a layer, or those that it gathers under fsdp."""
        return self.active(tp) + (self.of_experts(tp, ep) - self.hidden * self.values(tp)[1] if self.experts else 0)

    def trained(self, tp: int = 1, ep: int = 1) -> float:
        others = self.matrices(tp, ep) - self.adapters / tp - self.of_experts(tp, ep)
        return self.adapters / tp + (1 - self.frozen) * others + self.trained_experts(tp, ep)

    def trained_experts(self, tp: int = 1, ep: int = 1) -> float:
        return (1 - self.frozen_experts) * self.of_experts(tp, ep)

    def matrix_itemsize(self, itemsize: int) -> float:
        """The bytes of a weight in a layer's matrices, where the run's precision has `itemsize`."""
        return self.quantized_bytes or itemsize

    def layer_bytes(self, itemsize: int, tp: int = 1, ep: int = 1) -> float:
        """Of those working weights."""
        adapters = self.adapters / tp
        return itemsize * adapters + self.matrix_itemsize(itemsize) * (self.matrices(tp, ep) - adapters)

    @property
    def table(self) -> int:
        return self.vocab * self.hidden

    @property
    def tables(self) -> int:
        """The embedding and the head."""
        return 1 if self.tied else 2

    @property
    def weights(self) -> float:
        return self.layers * self.matrices() + self.tables * self.table

    @property
    def trained_weights(self) -> float:
        return self.trained_by(self.layers, True, True)

    def trained_by(self, layers: int, is_first: bool, is_last: bool) -> float:
        """The master weights of a stage that is home to its own."""
        tables = (is_first and self.trains_embedding) + (is_last and self.trains_head and not self.tied)
        return layers * self.trained() + tables * self.table

    def frozen_bytes(self, itemsize: int, layers: int, is_first: bool, is_last: bool) -> float:
        """Of that stage's other weights."""
        tables = (is_first and not self.trains_embedding) + (is_last and not self.trains_head and not self.tied)
        return layers * (self.layer_bytes(itemsize) - itemsize * self.trained()) + itemsize * tables * self.table

    def pairs(self, lengths: np.ndarray) -> np.ndarray:
        """For each document, its queries times the keys that they see: half its square, less what the window hides.

        It is the mean over the layers.
        """
        lengths = lengths.astype(np.float64)
        return (lengths**2 - self.windowed * np.maximum(lengths - (self.window or np.inf), 0) ** 2) / 2


@functools.cache
def shape_of(model: Architecture) -> Shape:
    specs = weight_specs(model)
    matrices = {name: weight for name, weight in weight_specs(model.as_merged).items() if len(weight.shape) >= 3}
    sizes = {name: math.prod(weight.shape) for name, weight in matrices.items()}
    of_experts = [name for name in matrices if "experts" in matrices[name].axes]

    def frozen_share(names: Collection[str]) -> float:
        frozen = [name for name in names if name not in specs or not specs[name].trained]
        return sum(sizes[name] for name in frozen) / max(sum(sizes[name] for name in names), 1)

    quantized = sum(
        math.prod(weight.shape) * weight.dtype.itemsize for weight in specs.values() if weight.dtype is not None
    )
    windows = [window for n in range(model.num_hidden_layers) if (window := model.of_layer(n).sliding_window)]
    experts = model.expert_sizes
    return Shape(
        layers=model.num_hidden_layers,
        hidden=model.hidden_size,
        heads=model.num_attention_heads,
        kv_heads=model.kv_heads,
        head_size=model.head_size,
        mlp=experts.per_token * experts.width if experts else model.intermediate_size,
        mlp_inputs=sum(weight.axes[-2:] == ("mlp", "embed") for weight in matrices.values()),
        vocab=model.vocab_size,
        tied=model.tie_word_embeddings,
        window=max(windows, default=None),
        norm_inputs=1 if getattr(model, "use_parallel_residual", False) else 2,
        adapters=sum(math.prod(weight.shape[1:]) for name, weight in specs.items() if name.endswith(FACTORS)),
        experts=experts.number if experts else 0,
        per_token=experts.per_token if experts else 0,
        windowed=len(windows) / model.num_hidden_layers if windows else 1,
        frozen=frozen_share(matrices.keys() - of_experts),
        frozen_experts=frozen_share(of_experts),
        trains_embedding=specs[EMBEDDING].trained,
        trains_head=specs[model.head].trained,
        quantized_bytes=quantized and quantized / sum(sizes.values()),
        compressed=any(weight.compressed for weight in specs.values()),
    )


def useful_flops(model: Architecture, lengths: np.ndarray) -> float:
    """What MFU counts: no padding, attention inside documents only, and no recomputation."""
    shape = shape_of(model)
    head = (6 if shape.trains_head else 4) * shape.table
    token = shape.layers * (4 * shape.active() + 2 * shape.active_trained()) + head
    pair = 12 * shape.layers * shape.heads * shape.head_size
    return float(lengths.sum()) * token + float(shape.pairs(lengths).sum()) * pair
