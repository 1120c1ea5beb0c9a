"""The `compress` section: training under rounding, pruning or both."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from hotspa_jax.config.schema import BadKey, Section

Bits = Annotated[int, Field(ge=2, le=8)]


class CompressConfig(Section):
    bits: Bits | None = None
    group: int | Literal["row"] | None = None  # the weights that share a scale; by default the model's shapes decide
    sparsity: Literal["2:4"] | float | None = None
    ramp_steps: NonNegativeInt | None = None  # over which a share of zeros rises; by default half of the run
    activation_bits: Bits | None = None

    @property
    def changes_weights(self) -> bool:
        return bool(self.bits or self.sparsity)

    def share_after(self, done: int, steps: int) -> float:
        """The share of each matrix that is pruned by magnitude after `done` steps: Zhu and Gupta's cubic schedule."""
        if not isinstance(self.sparsity, float):
            return 0.0
        ramp = steps // 2 if self.ramp_steps is None else self.ramp_steps
        return self.sparsity if done >= ramp else self.sparsity * (1 - (1 - done / ramp) ** 3)

    @field_validator("group", mode="before")
    @classmethod
    def _group_is_a_count_or_a_row(cls, group: Any) -> Any:
        if group not in (None, "row") and not (type(group) is int and group > 0):
            raise ValueError(f"should be a count of weights, such as 128, or row, got {group!r}")
        return group

    @field_validator("sparsity", mode="before")
    @classmethod
    def _sparsity_is_a_pattern_or_a_share(cls, sparsity: Any) -> Any:
        if sparsity not in (None, "2:4") and not (type(sparsity) is float and 0 < sparsity < 1):
            raise ValueError(f'should be "2:4" or a share between 0 and 1, such as 0.5, got {sparsity!r}')
        return sparsity

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.group and not self.bits:
            raise BadKey("group", "is for rounding, so it needs bits")
        if self.ramp_steps is not None and not isinstance(self.sparsity, float):
            raise BadKey("ramp_steps", "is for a share of zeros, so it needs a sparsity such as 0.5")
        if not (self.changes_weights or self.activation_bits):
            raise ValueError("give bits, sparsity or activation_bits (compress=null turns it off)")
        return self
