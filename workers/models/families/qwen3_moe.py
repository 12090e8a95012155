"""Qwen3-MoE: Qwen3, with experts in place of some or all of its MLPs."""

from dataclasses import replace
from typing import Any

from workers.gating import Routing
from workers.models.architecture import Architecture, Mixer, blocks, require
from workers.models.families.llama import attention, biases
from workers.models.mixers.attention import Norms
from workers.models.mixers.mlp import Mlp
from workers.models.mixers.moe import Experts


def describe(config: Any) -> Architecture:
    require(config, hidden_act="silu")

    def mixers(index: int, layer: str) -> tuple[Mixer, Mixer]:
        first = attention(config, index, norms=Norms.HEADS, **biases(config))
        return first, feed_forward(config, index)

    model = Architecture.of(config, blocks(config.num_hidden_layers, mixers), config.rms_norm_eps)
    # Qwen3-VL says in its outer config whether it is tied. The inner one's default is wrong.
    return replace(model, tied=False) if config.model_type == "qwen3_vl_moe_text" else model


def feed_forward(config: Any, index: int, **options: Any) -> Mixer:
    """Qwen3.5's configs lack the keys that only ever had their defaults."""
    prefix = f"model.layers.{index}.mlp"
    count = getattr(config, "num_experts", 0)
    is_sparse = count and (index + 1) % getattr(config, "decoder_sparse_step", 1) == 0
    if not is_sparse or index in getattr(config, "mlp_only_layers", ()):
        return Mlp(prefix, config.intermediate_size)
    routing = Routing(config.num_experts_per_tok, getattr(config, "norm_topk_prob", True))
    return Experts(prefix, count, config.moe_intermediate_size, routing, **options)
