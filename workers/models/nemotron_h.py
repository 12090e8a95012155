"""Nemotron-H: each layer is one of Mamba-2, attention without positions, or an MLP."""

from dataclasses import replace
from typing import Any

from workers.models.architecture import Activation, Architecture, Mixer, Sublayer, require
from workers.models.mixers.attention import Attention
from workers.models.mixers.mamba import Mamba
from workers.models.mixers.mlp import Mlp
from workers.settings import SetupError


def describe(config: Any) -> Architecture:
    require(config, mamba_hidden_act="silu", mlp_hidden_act="relu2", sliding_window=None)
    sublayers = (
        Sublayer(f"backbone.layers.{i}.norm", _mixer(config, kind, f"backbone.layers.{i}.mixer"))
        for i, kind in enumerate(config.layer_types)
    )
    model = Architecture.of(config, sublayers, config.layer_norm_epsilon)
    embedding, final_norm = "backbone.embeddings", "backbone.norm_f"
    return replace(model, trunk="backbone", embedding=embedding, final_norm=final_norm)


def _mixer(config: Any, kind: str, prefix: str) -> Mixer:
    match kind:
        case "linear_attention":
            return Mamba(
                prefix,
                config.mamba_num_heads,
                config.mamba_head_dim,
                config.n_groups,
                config.ssm_state_size,
                config.conv_kernel,
                tuple(config.time_step_limit),
                config.use_bias,
                config.use_conv_bias,
            )
        case "full_attention":
            heads, dim = (config.num_attention_heads, config.num_key_value_heads), config.head_dim
            return Attention(prefix, *heads, dim, (0.0,) * (dim // 2), scale=dim**-0.5)
        case "mlp":
            return Mlp(prefix, config.intermediate_size, Activation.SQUARED_RELU, config.mlp_bias)
    raise SetupError(f"config.json: Nemotron-H layers of type {kind!r} are not supported.")
