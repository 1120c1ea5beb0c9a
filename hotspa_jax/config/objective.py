"""The config's `objective` section. Keys that TRL has too have its names."""

import urllib.parse
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from hotspa_jax.config.schema import BadKey, Section
from hotspa_jax.config.units import parse_duration

RecordKind = Literal["documents", "pairs", "prompts"]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


class NextTokenConfig(Section):
    records: ClassVar[RecordKind] = "documents"

    name: Literal["next_token"] = "next_token"
    z_loss: NonNegativeFloat = 0.0

    @property
    def documents_per_record(self) -> int:
        return 1


class DpoConfig(Section):
    records: ClassVar[RecordKind] = "pairs"

    name: Literal["dpo"]
    beta: PositiveFloat = 0.1
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0

    @property
    def documents_per_record(self) -> int:
        return 2


class JudgeConfig(Section):
    url: str  # up to and with /v1
    model: Text
    rubric: Text
    max_score: PositiveFloat = 10
    api_key_env: str = "JUDGE_API_KEY"  # the name of the variable, not the key
    timeout: PositiveFloat = 120  # seconds, for one request
    retries: NonNegativeInt = 8
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    options: dict[str, Any] = Field(default_factory=dict)  # more fields of each request, such as temperature

    @field_validator("url")
    @classmethod
    def _an_address_without_secrets(cls, url: str) -> str:
        """The config is stored, so it must hold no key. For the same reason these messages do not quote the value."""
        parts = urllib.parse.urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("should be an address such as http://localhost:8000/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("cannot hold a password or a query; the key goes in the variable that api_key_env names")
        return parts.geturl().rstrip("/").removesuffix("/chat/completions")

    @field_validator("api_key_env")
    @classmethod
    def _a_name_and_not_a_key(cls, name: str) -> str:
        if not (name.isidentifier() and name.isupper()):
            raise ValueError("should be the name of an environment variable, in capitals, and not the key itself")
        return name

    @field_validator("timeout", mode="before")
    @classmethod
    def _a_duration(cls, value: Any) -> Any:
        return parse_duration(value) if isinstance(value, str) else value

    @field_validator("options")
    @classmethod
    def _leaves_the_question_alone(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(options.keys() & {"model", "messages", "stream", "n", "api_key"}):
            raise ValueError(f"cannot set {taken[0]}")
        return options


class GrpoConfig(Section):
    records: ClassVar[RecordKind] = "prompts"

    name: Literal["grpo"]
    reward: tuple[str, ...] = ()  # each "module:function"; their numbers and the judge's are added up
    judge: JudgeConfig | None = None
    group: Annotated[int, Field(ge=2, le=4096)] = 8
    eval_group: Annotated[int, Field(ge=1, le=4096)] = 1
    max_tokens: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    top_k: PositiveInt | None = None
    beta: NonNegativeFloat = 0.0  # of the KL term
    epsilon: PositiveFloat = 0.2
    epsilon_high: PositiveFloat | None = None  # by default epsilon
    num_iterations: Annotated[int, Field(ge=1, le=64)] = 1  # updates on each step's completions
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated_completions: bool = False

    @property
    def documents_per_record(self) -> int:
        return self.group

    @field_validator("reward", mode="before")
    @classmethod
    def _one_reward_is_a_list(cls, reward: Any) -> Any:
        return [reward] if isinstance(reward, str) else reward or ()

    @model_validator(mode="after")
    def _has_a_reward(self) -> Self:
        if not self.reward and not self.judge:
            raise BadKey("reward", 'is required, as in reward: "module:function", unless there is a judge')
        for reward in self.reward:
            if not all(reward.rpartition(":")):
                raise BadKey("reward", f'should be "module:function" or "file.py:function", got {reward!r}')
        return self


OBJECTIVES: dict[str, type[Section]] = {"next_token": NextTokenConfig, "dpo": DpoConfig, "grpo": GrpoConfig}


def _of_its_name(values: Any) -> Any:
    """Pydantic's own tagged unions would put the name into an error's key."""
    if isinstance(values, Section):
        return values
    if not isinstance(values, Mapping):
        raise ValueError(f"should hold keys and values, as in {{name: dpo}}, got {values!r}")
    name = values.get("name", "next_token")
    if not isinstance(name, str) or name not in OBJECTIVES:
        raise BadKey("name", f"should be one of {', '.join(OBJECTIVES)}, got {name!r}")
    return OBJECTIVES[name].model_validate(values)


ObjectiveConfig = Annotated[NextTokenConfig | DpoConfig | GrpoConfig, BeforeValidator(_of_its_name)]
