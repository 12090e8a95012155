"""Qwen3-MoE: Qwen3, with experts in place of some or all of its MLPs."""

from dataclasses import replace
from typing import Any

from workers.models import llama
from workers.models.architecture import Architecture
from workers.models.mixers.moe import Experts


def describe(config: Any) -> Architecture:
    dense = llama.describe(config)
    sublayers = list(dense.sublayers)
    for layer in range(config.num_hidden_layers):
        sparse = (layer + 1) % config.decoder_sparse_step == 0
        if sparse and config.num_experts and layer not in config.mlp_only_layers:
            mlp = sublayers[2 * layer + 1]
            experts = Experts(
                mlp.mixer.prefix,
                config.num_experts,
                config.moe_intermediate_size,
                config.num_experts_per_tok,
                config.norm_topk_prob,
            )
            sublayers[2 * layer + 1] = replace(mlp, mixer=experts)
    return replace(dense, sublayers=tuple(sublayers))
