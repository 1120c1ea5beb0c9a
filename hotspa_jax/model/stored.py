"""How a model's weights lie in the tensors of a Hugging Face checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotspa_jax.errors import InputError
from hotspa_jax.meshes.layouts import WeightSpec


class Stored(NamedTuple):
    """The place of one matrix or vector: of one layer's, and in a mixture of one expert's."""

    name: str  # of the tensor
    transposed: bool = False  # it is [inputs, outputs]
    part: int = 0  # of a fused tensor, whose outputs are those of `parts` like weights, end to end
    parts: int = 1
    expert: int | None = None  # in a tensor of all experts, on its first axis

    def shape(self, shape: tuple[int, ...], experts: int) -> tuple[int, ...]:
        """The tensor's, given the weight's."""
        if self.parts > 1:
            shape = (self.parts * shape[0], *shape[1:])
        shape = shape[::-1] if self.transposed else shape
        return shape if self.expert is None else (experts, *shape)

    def read(self, tensor: Any, shape: tuple[int, ...], box: Sequence[slice]) -> np.ndarray:
        """Read one box of a weight of that shape, and no more of the tensor."""
        if self.parts > 1:
            start, stop, _ = box[0].indices(shape[0])
            offset = self.part * shape[0]
            box = (slice(offset + start, offset + stop), *box[1:])
        box = tuple(box[::-1] if self.transposed else box)
        values = tensor[box] if self.expert is None else tensor[(slice(self.expert, self.expert + 1), *box)][0]
        return values.T if self.transposed else values

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Make a new tensor from all its parts."""
        fused = np.concatenate(parts) if self.parts > 1 else parts[0]
        return np.array(fused.T if self.transposed else fused, order="C")


def numbered_paths(name: str, weight: WeightSpec) -> np.ndarray:
    """The paths in a weight's stack, such as "layers.3.mlp.experts.5.up_proj.weight".

    -> [], [layers] or [layers, experts]
    """
    if not name.startswith("layers."):
        return np.array(name, object)
    paths = [name.replace(".", f".{layer}.", 1) for layer in range(weight.shape[0])]
    if weight.axes[1:2] != ("experts",) or ".experts." not in name:
        return np.array(paths, object)
    experts = range(weight.shape[1])
    return np.array([[path.replace(".experts.", f".experts.{n}.") for n in experts] for path in paths], object)


def as_tensors(
    stored_as: Callable[[str], list[Stored]], weights: Iterable[tuple[str, np.ndarray]]
) -> Iterator[tuple[str, np.ndarray]]:
    """Make a checkpoint's tensors from weights by numbered path. The parts of a fused one wait for the last of them."""
    waiting: dict[str, dict[int, np.ndarray]] = {}
    for path, weight in weights:
        stored = stored_as(path)[0]
        waiting.setdefault(stored.name, {})[stored.part] = weight
        del weight  # a view, which would keep its whole stack while the next is read
        if len(waiting[stored.name]) == stored.parts:
            yield stored.name, stored.join([part for _, part in sorted(waiting.pop(stored.name).items())])


def open_tensors(path: Path) -> dict[str, Any]:
    """A file's tensors. Each reads the slices that it is asked for."""
    from safetensors import SafetensorError, safe_open

    try:
        file = safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: is not a whole safetensors file: {error}") from None
    return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a mapping)
