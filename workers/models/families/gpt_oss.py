"""gpt-oss: attention with sinks, in windows and in full by turns, and experts with biases."""

from typing import Any

from workers.gating import Gate, Routing
from workers.models.architecture import Architecture, Mixer, blocks
from workers.models.families.llama import attention, biases
from workers.models.mixers.moe import Experts


def describe(config: Any) -> Architecture:
    sizes = config.num_local_experts, config.intermediate_size, Routing(config.num_experts_per_tok)
    gate = Gate(config.swiglu_alpha, limit=config.swiglu_limit, offset=1.0)

    def mixers(index: int, layer: str) -> tuple[Mixer, Mixer]:
        experts = Experts(f"{layer}.mlp", *sizes, gate, is_interleaved=True)
        return attention(config, index, has_sinks=True, **biases(config)), experts

    sublayers = blocks(config.num_hidden_layers, mixers)
    renames = ((r"\.router\.", ".gate."),)
    return Architecture.of(config, sublayers, config.rms_norm_eps, renames=renames)
