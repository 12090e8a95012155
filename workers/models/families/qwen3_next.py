"""Qwen3-Next and Qwen3.5: Gated DeltaNet, with gated attention in every few layers."""

from typing import Any

from workers.models.architecture import Architecture, Mixer, blocks, require
from workers.models.families.llama import attention, biases
from workers.models.families.qwen3_moe import feed_forward
from workers.models.mixers.attention import Norms
from workers.models.mixers.delta_net import DeltaNet
from workers.models.mixers.mlp import Mlp


def describe(config: Any) -> Architecture:
    require(config, hidden_act="silu", attn_output_gate=True, output_gate_type="swish")
    options = biases(config) | {"norms": Norms.HEADS, "is_gated": True}

    def mixers(index: int, layer: str) -> tuple[Mixer, Mixer]:
        width = getattr(config, "shared_expert_intermediate_size", 0)
        shared = Mlp(f"{layer}.mlp.shared_expert", width)
        second = feed_forward(config, index, shared=shared, shared_gate=f"{shared.prefix}_gate")
        if config.layer_types[index] == "full_attention":
            return attention(config, index, **options), second
        first = DeltaNet(
            f"{layer}.linear_attn",
            heads=config.linear_num_value_heads,
            head_dim=config.linear_value_head_dim,
            groups=config.linear_num_key_heads,
            state_dim=config.linear_key_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        return first, second

    sublayers = blocks(config.num_hidden_layers, mixers)
    return Architecture.of(config, sublayers, config.rms_norm_eps, norm_offset=1.0)
