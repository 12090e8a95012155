"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention."""

from dataclasses import replace
from typing import Any

from workers.models.architecture import Architecture, Mixer, require
from workers.models.families import deepseek_v3
from workers.models.mixers.sparse_attention import Indexer, SparseAttention
from workers.settings import SetupError

LAYER_TYPES = ("indexed_attention",)


def describe(config: Any) -> Architecture:
    is_glm = config.model_type == "glm_moe_dsa"
    require(config, rope_interleave=True, indexer_rope_interleave=is_glm or None)
    indexer = Indexer(config.index_n_heads, config.index_head_dim, is_interleaved=is_glm)
    # Neither list has an entry for the MTP head, which has an indexer and experts.
    sharers = _layers_with(config, "indexer_types", "shared", otherwise="full") if is_glm else []
    dense = _layers_with(config, "mlp_layer_types", "dense", otherwise="sparse")
    if 0 in sharers:
        raise SetupError("config.json: indexer_types must begin with 'full'.")
    if config.index_topk < 1:
        raise SetupError(f"config.json: index_topk of {config.index_topk} is not supported.")

    def attention(index: int, prefix: str) -> Mixer:
        return SparseAttention(
            **vars(deepseek_v3.latent_attention(config, prefix)),
            chosen_tokens=config.index_topk,
            indexer=None if index in sharers else indexer,
        )

    architecture = deepseek_v3.with_experts(config, attention, dense)
    return replace(architecture, shared_choices=config.index_topk if sharers else 0)


def _layers_with(config: Any, key: str, kind: str, otherwise: str) -> list[int]:
    kinds = getattr(config, key)[: config.num_hidden_layers]
    if unknown := sorted(set(kinds) - {kind, otherwise}):
        raise SetupError(f"config.json: {key} with {unknown[0]!r} is not supported.")
    return [index for index, each in enumerate(kinds) if each == kind]
