"""Llama, and the families that differ from it only in attention: Mistral, Phi-3 and Qwen."""

from typing import Any

from workers.models import rope
from workers.models.architecture import Architecture, Mixer, blocks, require
from workers.models.mixers.attention import Attention, Norms
from workers.models.mixers.mlp import Mlp

_GROWTH = "llama_4_scaling_beta"


def describe(config: Any) -> Architecture:
    require(config, hidden_act="silu", lm_head_bias=None)
    family = config.model_type
    is_qwen3 = family in ("qwen3", "qwen3_vl_text")
    options = biases(config) if is_qwen3 or family == "llama" else {"qkv_bias": family == "qwen2"}
    if is_qwen3:
        options["norms"] = Norms.HEADS
    if family == "ministral3":
        given = config.rope_parameters
        options["rope"] = rope.describe(config, config.head_dim, None, _GROWTH)
        if given.get(_GROWTH):
            options["growth"] = given[_GROWTH], given["original_max_position_embeddings"]

    def mixers(index: int, layer: str) -> tuple[Mixer, Mixer]:
        mlp_bias = family == "llama" and config.mlp_bias
        mlp = Mlp(f"{layer}.mlp", config.intermediate_size, bias=mlp_bias)
        return attention(config, index, **options), mlp

    return Architecture.of(config, blocks(config.num_hidden_layers, mixers), config.rms_norm_eps)


def attention(config: Any, index: int, **options: Any) -> Attention:
    """Of a layer, by the keys that most families' configs share. `options` add to them or win."""
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    usual = {"head_dim": dim, "scale": dim**-0.5, "window": _window(config, index)}
    usual |= {"heads": config.num_attention_heads, "kv_heads": config.num_key_value_heads}
    if "rope" not in options:
        usual["rope"] = rope.describe(config, dim)
    return Attention(f"model.layers.{index}.self_attn", **usual | options)


def biases(config: Any) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.attention_bias)


def _window(config: Any, layer: int) -> int | None:
    window = getattr(config, "sliding_window", None)
    match config.model_type:
        case "mistral" | "ministral3" | "mixtral" | "phi3" | "qwen3_moe":
            return window if window and window < rope.positions(config)[0] else None
        # transformers reads a Mistral config that has `layer_types` as Ministral's.
        case "ministral" | "qwen2" | "qwen3" | "gemma3_text" | "gpt_oss":
            return window if config.layer_types[layer] == "sliding_attention" else None
    return None
