"""Gemma 3's text model: five layers with a window for each one without, and a norm before and after every block."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hotspa_jax.config.schema import BadKey
from hotspa_jax.errors import InputError
from hotspa_jax.model import llama
from hotspa_jax.model.config_json import refuse_unsupported, without
from hotspa_jax.model.ministral import FULL, SLIDING, SomeWindows
from hotspa_jax.model.parallel import Row, column_parallel, row_parallel, save_for_backward
from hotspa_jax.model.stored import Stored


class Gemma3(SomeWindows):
    transformers_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
    }
    transformers_ignores = ("hidden_act", "mlp_bias", "original_max_position_embeddings")
    unused_modules = ("vision_tower", "multi_modal_projector")

    model_type: Literal["gemma3_text", "gemma3"] = "gemma3_text"  # type: ignore[assignment]
    head_dim: PositiveInt = 256
    query_pre_attn_scalar: PositiveInt = 256  # attention's scores are divided by its root
    sliding_window: PositiveInt = 4096
    sliding_window_pattern: PositiveInt = 6  # the last of so many layers has no window
    rope_theta: Annotated[float, Field(gt=1)] = 1e6  # this and `rope_scaling` are for the layers without a window
    rope_local_base_freq: Annotated[float, Field(gt=1)] = 1e4
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    final_logit_softcapping: PositiveFloat | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: NonNegativeInt | None = 0

    def layer(self, rngs: nnx.Rngs) -> nnx.Module:
        return Layer(self, rngs)

    def final_norm(self) -> nnx.Module:
        return RMSNorm(self)

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def of_layer(self, layer: int) -> Self:
        local = {"rope_theta": self.rope_local_base_freq, "rope_scaling": None}
        return self.model_copy(update=local if self.slides(layer) else {"sliding_window": None})

    def after_look_up(self, rngs: nnx.Rngs) -> nnx.Module:
        return Scale(self.hidden_size**0.5)

    @property
    def id_without_gradient(self) -> int | None:
        return self.pad_token_id

    def to_logits(self, products: Array) -> Array:
        cap = self.final_logit_softcapping
        return products if cap is None else cap * jnp.tanh(products / cap)

    def stored_as(self, path: str) -> list[Stored]:
        """Alone, or in a multimodal checkpoint."""
        name = self.stored_name(path)
        return [Stored(name), Stored(f"language_model.{name}"), Stored(f"model.language_model.{path}")]

    def loaded_as(self, path: str) -> Stored:
        alone, _, multimodal = self.stored_as(path)
        return multimodal if self.model_type == "gemma3" else alone

    @classmethod
    def from_transformers(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        text = _text_config(stored) if stored["model_type"] == "gemma3" or "text_config" in stored else dict(stored)
        text["use_bidirectional_attention"] = bool(text.get("use_bidirectional_attention"))
        fields = super().from_transformers(_with_two_ropes(text))
        scaling = fields["rope_scaling"] or {}
        context = fields["max_position_embeddings"]
        factor = scaling.get("factor")
        if scaling.get("rope_type") == "linear" and isinstance(context, int) and isinstance(factor, int | float):
            scaling["original_max_position_embeddings"] = int(context / max(factor, 1))  # Gemma's is extended already
        return fields

    def transformers_config(self) -> dict[str, Any]:
        if self.hidden_size % self.num_attention_heads:
            raise InputError("cannot export: Transformers has no Gemma whose heads do not divide hidden_size")
        model_type = "gemma3_text" if self.model_type == "gemma3" else self.model_type
        return super().transformers_config() | {"model_type": model_type}

    @model_validator(mode="after")
    def _attention_is_causal(self) -> Self:
        if self.use_bidirectional_attention:
            raise BadKey("use_bidirectional_attention", "only causal attention is supported")
        return self


class Layer(nnx.Module):
    def __init__(self, config: Gemma3, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = RMSNorm(config)
        self.pre_feedforward_layernorm = RMSNorm(config)
        self.mlp = MLP(config, rngs)
        self.post_feedforward_layernorm = RMSNorm(config)

    def __call__(self, x: Array, row: Row) -> Array:
        """x: [tokens/tp, hidden]. Each block's result is saved, since the norm after it needs it for its gradient."""
        attended = save_for_backward(self.self_attn(self.input_layernorm(x), row), "attention")
        x += self.post_attention_layernorm(attended)
        fed_forward = save_for_backward(self.mlp(self.pre_feedforward_layernorm(x), row), "mlp")
        return x + self.post_feedforward_layernorm(fed_forward)


class Attention(llama.Attention):
    def __init__(self, config: Gemma3, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.q_norm = RMSNorm(config, ("head", config.head_size))
        self.k_norm = RMSNorm(config, ("head", config.head_size))
        self.gain = (config.head_size / config.query_pre_attn_scalar) ** 0.5  # `attend` divides by the head size's root

    def __call__(self, x: Array, row: Row) -> Array:
        projected = column_parallel(x, row, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (y.reshape(len(y), -1, self.head_size) for y in projected)
        q = (self.q_norm(q.astype(jnp.float32)) * self.gain).astype(x.dtype)
        return row_parallel(row.attend(q, self.k_norm(k), v).reshape(len(q), -1), row, self.o_proj)


class MLP(llama.MLP):
    def __call__(self, x: Array, row: Row) -> Array:
        gate, up = (save_for_backward(y, "mlp") for y in column_parallel(x, row, self.gate_proj, self.up_proj))
        active = jax.nn.gelu(gate.astype(jnp.float32), approximate=True)  # GELU's cube overflows fp16
        return row_parallel(active.astype(x.dtype) * up, row, self.down_proj)


class RMSNorm(nnx.Module):
    """Its gain is 1 + `weight`."""

    def __init__(self, config: Gemma3, axis: tuple[str, int] | None = None) -> None:
        name, size = axis or ("embed", config.hidden_size)
        self.eps = config.rms_norm_eps
        self.weight = nnx.Param(jnp.zeros(size), axes=(name,))

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * (1 + self.weight[...].astype(jnp.float32))).astype(x.dtype)


class Scale(nnx.Module):
    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, x: Array, positions: Array) -> Array:
        return x * self.factor


def _text_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The text model of a multimodal checkpoint. There Transformers ties by the outer field, and caps no logits."""
    refuse_unsupported(stored)
    outer = {
        "model_type": stored["model_type"],
        "tie_word_embeddings": bool(stored.get("tie_word_embeddings", True)),
        "final_logit_softcapping": None,
    }
    return _mapping(stored, "text_config") | outer


def _with_two_ropes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `rope_parameters` for each kind of layer into `rope_local_base_freq` and the common spelling of the rest."""
    by_kind = _mapping(stored, "rope_parameters")
    full = (_mapping(by_kind, FULL) or {"rope_type": "default"}) | _mapping(stored, "rope_scaling")
    sliding = _mapping(by_kind, SLIDING)
    if (kind := sliding.get("rope_type", sliding.get("type", "default"))) != "default":
        raise BadKey("rope_parameters", f"scaling is not supported on the layers with a window, got {kind}")
    local = {"rope_local_base_freq": sliding["rope_theta"]} if "rope_theta" in sliding else {}
    return without(stored, ["rope_scaling"]) | {"rope_parameters": full} | local


def _mapping(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key) or {}
    if not isinstance(value, Mapping):
        raise BadKey(key, f"should hold keys and values, got {value!r}")
    return dict(value)
