"""The config's `checkpoint` section."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt, field_validator

from hotspa_jax.config.schema import Section
from hotspa_jax.config.units import parse_bytes, parse_duration


class CheckpointConfig(Section):
    every: int | str = 100  # steps, or a time such as 30min
    keep: PositiveInt = 3
    keep_best: NonNegativeInt = 0  # by held-out loss, beside the newest
    host_memory: str = "16 GiB"  # of a process's shards, the most that waits on the host to be written

    @property
    def every_seconds(self) -> float:
        return parse_duration(str(self.every))

    @property
    def host_bytes(self) -> float:
        return parse_bytes(self.host_memory)

    @field_validator("every", mode="before")
    @classmethod
    def _steps_or_a_time(cls, value: Any) -> Any:
        try:
            if isinstance(value, str) and not value.strip().isdigit():
                parse_duration(value)
                return value
            if not isinstance(value, bool) and int(value) == float(value) > 0:
                return int(value)
        except (ValueError, TypeError, OverflowError):
            pass
        raise ValueError(f"should be a number of steps above 0, or a time such as 30min or 2h, got {value!r}")

    @field_validator("host_memory", mode="before")
    @classmethod
    def _a_size(cls, value: Any) -> Any:
        parse_bytes(value)
        return value
