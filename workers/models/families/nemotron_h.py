"""Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP or experts."""

from typing import Any

from workers.gating import SQUARED_RELU
from workers.models.architecture import Architecture, Mixer, Sublayer, require
from workers.models.families.deepseek_v3 import corrected_routing
from workers.models.mixers.attention import Attention
from workers.models.mixers.mamba import Mamba
from workers.models.mixers.mlp import Mlp
from workers.models.mixers.moe import Experts
from workers.models.rope import Rope


def describe(config: Any) -> Architecture:
    require(config, mamba_hidden_act="silu", mlp_hidden_act="relu2", sliding_window=None)
    require(config, attention_bias=None)
    sublayers = (
        Sublayer(f"backbone.layers.{i}.norm", _mixer(config, kind, f"backbone.layers.{i}.mixer"))
        for i, kind in enumerate(config.layer_types)
    )
    return Architecture.of(
        config,
        sublayers,
        config.layer_norm_epsilon,
        embedding="backbone.embeddings",
        final_norm="backbone.norm_f",
        renames=((r"^model\.", "backbone."),),  # transformers calls every trunk `model`.
    )


def _mixer(config: Any, kind: str, prefix: str) -> Mixer:
    match kind:
        case "linear_attention":
            return Mamba(
                prefix,
                heads=config.mamba_num_heads,
                head_dim=config.mamba_head_dim,
                groups=config.n_groups,
                state_dim=config.ssm_state_size,
                taps=config.conv_kernel,
                step_limits=tuple(config.time_step_limit),
                bias=config.use_bias,
                conv_bias=config.use_conv_bias,
            )
        case "full_attention":
            return Attention(
                prefix,
                heads=config.num_attention_heads,
                kv_heads=config.num_key_value_heads,
                head_dim=config.head_dim,
                rope=Rope(),
                scale=config.head_dim**-0.5,
            )
        case "mlp":
            return Mlp(prefix, config.intermediate_size, SQUARED_RELU, config.mlp_bias)
    require(config, mlp_bias=None)
    return Experts(
        prefix,
        config.n_routed_experts,
        config.moe_intermediate_size,
        corrected_routing(config),
        SQUARED_RELU,
        Mlp(f"{prefix}.shared_experts", config.moe_shared_expert_intermediate_size, SQUARED_RELU),
        latent_dim=config.moe_latent_size,
    )
