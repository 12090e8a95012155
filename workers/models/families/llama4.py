"""Llama 4's text model: attention in chunks with RoPE, and in every few layers in full without."""

from dataclasses import replace
from typing import Any

from workers.gating import Routing
from workers.models import rope
from workers.models.architecture import Architecture, Mixer, blocks, require
from workers.models.families.llama import attention, biases
from workers.models.mixers.attention import Attention, Norms
from workers.models.mixers.mlp import Mlp
from workers.models.mixers.moe import Experts

LAYER_TYPES = ("chunked_attention",)


def describe(config: Any) -> Architecture:
    require(config, hidden_act="silu", num_experts_per_tok=1)

    def mixers(index: int, layer: str) -> tuple[Mixer, Mixer]:
        prefix = f"{layer}.feed_forward"
        if index not in config.moe_layers:
            return _attention(config, index), Mlp(prefix, config.intermediate_size_mlp)
        width = config.intermediate_size
        shared = Mlp(f"{prefix}.shared_expert", width)
        count = config.num_local_experts
        experts = Experts(prefix, count, width, Routing(1), shared=shared, weighs_input=True)
        return _attention(config, index), experts

    sublayers = blocks(config.num_hidden_layers, mixers)
    renames = ((r"\.router\.", ".gate."),)
    return Architecture.of(config, sublayers, config.rms_norm_eps, renames=renames)


def _attention(config: Any, index: int) -> Attention:
    mixer = attention(config, index, **biases(config))
    if config.layer_types[index] == "chunked_attention":
        mixer = replace(mixer, window=int(config.attention_chunk_size), is_chunked=True)
    has_rope = config.no_rope_layers[index]  # Despite its name, a 1 means that it has.
    if not has_rope:
        growth = (config.attn_scale, config.floor_scale) if config.attn_temperature_tuning else None
        return replace(mixer, rope=rope.Rope(), growth=growth, growth_lead=1)
    if config.use_qk_norm:
        # Llama 4 norms after RoPE, which undoes RoPE's gain. Otherwise the order is no matter.
        mixer = replace(mixer, norms=Norms.UNWEIGHTED, rope=replace(mixer.rope, gain=1.0))
    return replace(mixer, is_interleaved=True)
