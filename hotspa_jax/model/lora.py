"""LoRA: the model stays as it is, and each chosen matrix learns a low-rank change, `scale * B @ A`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from flax import nnx
from pydantic import Field, PositiveFloat, field_validator

from hotspa_jax.config.schema import Section
from hotspa_jax.errors import InputError
from hotspa_jax.model.parallel import Linear, Matrix

FACTORS = ("lora_A", "lora_B")  # how the names of adapters end


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    alpha: PositiveFloat | None = None  # twice the rank
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # every matrix of a layer
    train: tuple[Literal["embed_tokens", "lm_head"], ...] = ()  # whole, beside the adapters

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank

    def adapt(self, layer: nnx.Module, rngs: nnx.Rngs) -> None:
        """Add an adapter to each of the layer's matrices that `targets` names."""
        matrices = [(matrix_name(path), node) for path, node in nnx.iter_graph(layer) if isinstance(node, Matrix)]
        linears = [(name, node) for name, node in matrices if isinstance(node, Linear)]
        names = sorted({name for name, _ in linears})
        for target in self.targets or ():
            if target in names:
                continue
            if target in dict(matrices):
                problem = f"{target!r} is a matrix of the experts, which take no adapters; choose among"
            else:
                problem = f"a layer has no matrix {target!r}, only"
            raise InputError(f"model.lora.targets: {problem} {', '.join(names)}")
        for name, linear in linears:
            if name in (self.targets or names):
                linear.adapt(self.rank, self.scale, rngs)

    @field_validator("targets", "train", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @field_validator("targets", "train")
    @classmethod
    def _order_does_not_matter(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and tuple(sorted(set(names)))


def matrix_name(path: Sequence[Any]) -> str:
    """A matrix's own name. Those in a list go by the list's."""
    return next(key for key in reversed(path) if isinstance(key, str))
