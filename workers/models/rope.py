"""The frequencies of rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

from workers.settings import SetupError


def frequencies(parameters: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """`parameters` is a config's `rope_parameters`."""
    plain = [parameters["rope_theta"] ** (-i / head_dim) for i in range(0, head_dim, 2)]
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise SetupError("config.json: a partial_rotary_factor is not supported.")
    match kind := parameters.get("rope_type", "default"):
        case "default":
            return tuple(plain)
        case "linear":
            return tuple(frequency / parameters["factor"] for frequency in plain)
        case "llama3":
            return tuple(_llama3(frequency, parameters) for frequency in plain)
    raise SetupError(
        f"config.json: RoPE scaling {kind!r} is not supported. We have default, linear and llama3."
    )


def _llama3(frequency: float, parameters: Mapping[str, Any]) -> float:
    """Slow the long waves, keep the short ones, and blend those between."""
    turns = parameters["original_max_position_embeddings"] * frequency / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = 0 if turns < low else 1 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / parameters["factor"])
