"""Rotary position embeddings (RoPE), as transformers computes them."""

import math
from dataclasses import dataclass
from typing import Any

from workers.settings import SetupError

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_KEYS = {
    "type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor",
    "original_max_position_embeddings", "max_position_embeddings", "low_freq_factor",
    "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
    "short_factor", "long_factor", "finetuned", "mrope_section", "mrope_interleaved",
}  # fmt: skip


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = (0.0,)  # in radians per token, for a head's leading dims
    gain: float = 1.0  # of the dims that it turns
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's


def describe(config: Any, head_dim: int, layer_type: str | None = None, *known: str) -> Rope:
    """`known` are more keys, which the family itself reads."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := given.get("rope_type", "default")) not in _KINDS:
        kinds = ", ".join(_KINDS)
        raise SetupError(f"config.json: RoPE scaling {kind!r} is not supported. We have {kinds}.")
    if unknown := sorted({key for key in given if given[key] is not None} - _KEYS - {*known}):
        raise SetupError(f"config.json: RoPE with {unknown[0]} is not supported.")
    if kind == "default":  # Each of transformers' models has its own copy of this one.
        dims = int(head_dim * given.get("partial_rotary_factor", 1))
        return Rope(tuple(given["rope_theta"] ** (-n / dims) for n in range(0, dims, 2)))
    compute = ROPE_INIT_FUNCTIONS[kind]
    frequencies, gain = compute(config, layer_type=layer_type)
    long = compute(config, seq_len=2**31)[0].tolist() if kind == "longrope" else []
    return Rope(tuple(frequencies.tolist()), gain, tuple(long))


def positions(config: Any) -> tuple[int, int | None]:
    """The most that the model takes, and with LongRoPE the most that its short frequencies do."""
    given = getattr(config, "rope_parameters", None) or {}
    longest = config.max_position_embeddings
    original = given.get("original_max_position_embeddings")
    if given.get("rope_type") == "yarn":  # Qwen's users add YaRN, and leave the length as it was.
        longest = max(longest, int((original or 0) * (given.get("factor") or 1)))
    return longest, original if given.get("rope_type") == "longrope" else None


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(1, factor))
