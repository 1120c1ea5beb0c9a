"""The config's `watch` section."""

from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from hotspa_jax.schema import Section


class WatchConfig(Section):
    time_every: PositiveInt | None = 20  # steps, of which one waits after each bucket and switch to time it
    tensorboard: bool = True
    wandb_project: Annotated[str, Field(min_length=1, max_length=128, coerce_numbers_to_str=True)] | None = None

    @field_validator("wandb_project")
    @classmethod
    def _a_name_that_wandb_takes(cls, name: str | None) -> str | None:
        if name and set(name) & set("/\\#?%:"):
            raise ValueError(f"{name!r} cannot hold any of / \\ # ? % : (WANDB_ENTITY names the team)")
        return name
