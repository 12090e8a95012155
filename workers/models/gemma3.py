"""Gemma 3's text models: mostly sliding windows, with a norm on each side of every mixer."""

from dataclasses import replace
from typing import Any

from workers.models import rope
from workers.models.architecture import Activation, Architecture, Sublayer, require
from workers.models.mixers.attention import Attention
from workers.models.mixers.mlp import Mlp


def describe(config: Any) -> Architecture:
    require(
        config,
        hidden_activation="gelu_pytorch_tanh",
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        use_bidirectional_attention=None,
    )
    sublayers = []
    for index, kind in enumerate(config.layer_types):
        layer = f"model.layers.{index}"
        attention = Attention(
            f"{layer}.self_attn",
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            rope.frequencies(config, config.head_dim, kind),
            scale=config.query_pre_attn_scalar**-0.5,
            window=config.sliding_window if kind == "sliding_attention" else None,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            head_norms=True,
        )
        mlp = Mlp(f"{layer}.mlp", config.intermediate_size, Activation.GATED_GELU)
        sublayers += [
            Sublayer(f"{layer}.input_layernorm", attention, f"{layer}.post_attention_layernorm"),
            Sublayer(
                f"{layer}.pre_feedforward_layernorm", mlp, f"{layer}.post_feedforward_layernorm"
            ),
        ]
    model = Architecture.of(config, sublayers, config.rms_norm_eps)
    return replace(model, norm_offset=1.0, embedding_scale=config.hidden_size**0.5)
