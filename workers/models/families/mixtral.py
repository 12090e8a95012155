"""Mixtral, and MiniMax-M2, which adds corrected routing and norms of its queries and keys."""

from typing import Any

from workers.gating import Routing
from workers.models.architecture import Architecture, Mixer, blocks, require
from workers.models.families.llama import attention
from workers.models.mixers.attention import Norms
from workers.models.mixers.moe import Experts
from workers.settings import SetupError

EXPERT_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.e_score", ".mlp.gate.e_score"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)


def describe(config: Any) -> Architecture:
    require(config, hidden_act="silu", shared_intermediate_size=None)
    if is_minimax := config.model_type == "minimax_m2":
        require(config, scoring_func="sigmoid", use_routing_bias=True)
        require(config, use_qk_norm=True, qk_norm_type="per_layer")
        if not all(getattr(config, "attn_type_list", None) or ()):
            raise SetupError("config.json: an attn_type_list with a 0 is not supported.")
    routing = Routing(config.num_experts_per_tok, is_corrected=is_minimax)

    def mixers(index: int, layer: str) -> tuple[Mixer, Mixer]:
        experts = Experts(f"{layer}.mlp", config.num_experts, config.intermediate_size, routing)
        return attention(config, index, norms=Norms.WHOLE if is_minimax else None), experts

    sublayers = blocks(config.num_hidden_layers, mixers)
    return Architecture.of(config, sublayers, config.rms_norm_eps, renames=EXPERT_RENAMES)
