"""The shapes of well-known models, for training from random weights."""

from typing import Any


def _llama(layers: int, hidden: int, mlp: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        **others,
    }


# HotSPa's own sizes are trained at 32K on GPT-2's 50,257 tokens, here rounded up to a multiple of 128.
_HOTSPA = {"vocab_size": 50304, "max_position_embeddings": 32768}
_LLAMA3 = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192, "rope_theta": 5e5}
_QWEN3 = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "head_dim": 128,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
}

PRESETS = {
    "llama2-7b": _llama(32, 4096, 11008, 32),
    "llama2-13b": _llama(40, 5120, 13824, 40),
    "llama3-8b": _llama(32, 4096, 14336, 32, **_LLAMA3),
    "llama3-70b": _llama(80, 8192, 28672, 64, **_LLAMA3),
    "mixtral-8x7b": _llama(
        32, 4096, 14336, 32, model_type="mixtral", num_key_value_heads=8, max_position_embeddings=32768
    ),
    "qwen3-8b": _llama(36, 4096, 12288, 32, model_type="qwen3", num_key_value_heads=8, **_QWEN3),
    "qwen3-30b-a3b": _llama(
        48,
        2048,
        6144,
        32,
        model_type="qwen3_moe",
        num_key_value_heads=4,
        num_local_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        **_QWEN3,
    ),
    "gpt2-xl": {"model_type": "gpt2", "num_hidden_layers": 48, "hidden_size": 1600, "num_attention_heads": 25},
    "pythia-6.9b": {
        "model_type": "gpt_neox",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "num_attention_heads": 32,
        "vocab_size": 50432,
    },
    "hotspa-3b": _llama(16, 2048, 5120, 32, **_HOTSPA),
    "hotspa-32b": _llama(60, 6656, 17920, 64, **_HOTSPA),
}
