"""Granite 4: Mamba-2 or attention, then experts beside a shared MLP, with several multipliers."""

import math
from dataclasses import replace
from typing import Any

from workers.gating import Routing
from workers.models.architecture import Architecture, Mixer, blocks, require
from workers.models.families.llama import attention, biases
from workers.models.mixers.mamba import Mamba
from workers.models.mixers.mlp import Mlp
from workers.models.mixers.moe import Experts
from workers.models.rope import Rope

_RENAMES = (
    (r"_moe\.(?=(in|out)put_linear)", "_moe.experts."),
    (r"\.router\.(layer\.)?", ".gate."),
    (r"\.input_linear\.", ".gate_up_proj."),
    (r"\.output_linear\.", ".down_proj."),
)


def describe(config: Any) -> Architecture:
    require(config, hidden_act="silu", normalization_function="rmsnorm")
    options = biases(config)
    if config.position_embedding_type != "rope":
        options["rope"] = Rope()

    def mixers(index: int, layer: str) -> tuple[Mixer, Mixer]:
        shared = Mlp(f"{layer}.shared_mlp", config.shared_intermediate_size)
        sizes = config.num_local_experts, config.intermediate_size
        routing = Routing(config.num_experts_per_tok)
        second: Mixer = shared
        if config.num_local_experts:
            second = Experts(f"{layer}.block_sparse_moe", *sizes, routing, shared=shared)
        if config.layer_types[index] == "linear_attention":
            return _mamba(config, f"{layer}.mamba"), second
        return attention(config, index, scale=config.attention_multiplier, **options), second

    sublayers = blocks(config.num_hidden_layers, mixers)
    return Architecture.of(
        config,
        [replace(each, scale=config.residual_multiplier) for each in sublayers],
        config.rms_norm_eps,
        renames=_RENAMES,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _mamba(config: Any, prefix: str) -> Mamba:
    return Mamba(
        prefix,
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        taps=config.mamba_d_conv,
        step_limits=config.time_step_limit or (0.0, math.inf),
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
    )
