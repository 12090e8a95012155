"""Llama, and the families that differ from it only in attention: Mistral, Qwen2 and Qwen3."""

from typing import Any

from workers.models import rope
from workers.models.architecture import Activation, Architecture, Sublayer, require
from workers.models.mixers.attention import Attention
from workers.models.mixers.mlp import Mlp


def describe(config: Any) -> Architecture:
    require(config, hidden_act="silu")
    family = config.model_type
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies = rope.frequencies(config, head_dim)
    bias = family in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
    mlp_bias = family == "llama" and config.mlp_bias
    sublayers = []
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(
            f"{layer}.self_attn",
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim,
            frequencies,
            scale=head_dim**-0.5,
            window=_window(config, index),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            head_norms=family.startswith("qwen3"),
        )
        mlp = Mlp(f"{layer}.mlp", config.intermediate_size, Activation.GATED_SILU, mlp_bias)
        sublayers.append(Sublayer(f"{layer}.input_layernorm", attention))
        sublayers.append(Sublayer(f"{layer}.post_attention_layernorm", mlp))
    return Architecture.of(config, sublayers, config.rms_norm_eps)


def _window(config: Any, layer: int) -> int | None:
    match config.model_type:
        case "mistral" | "qwen3_moe":
            return config.sliding_window
        # transformers reads a Mistral config that has `layer_types` as Ministral's.
        case "ministral" | "qwen2" | "qwen3" if config.layer_types[layer] == "sliding_attention":
            return config.sliding_window
    return None
