"""The frequencies of rotary position embeddings (RoPE), as transformers computes them."""

from typing import Any

import torch

from workers.settings import SetupError


def frequencies(config: Any, head_dim: int, layer_type: str | None = None) -> tuple[float, ...]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise SetupError("config.json: a partial_rotary_factor is not supported.")
    match kind := parameters.get("rope_type", "default"):
        case "default":  # Each of transformers' models has its own copy of this one.
            exponents = torch.arange(0, head_dim, 2) / head_dim
            return tuple((1 / parameters["rope_theta"] ** exponents).tolist())
        case "linear" | "llama3":
            return tuple(ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[0].tolist())
    raise SetupError(
        f"config.json: RoPE scaling {kind!r} is not supported. We have default, linear and llama3."
    )
