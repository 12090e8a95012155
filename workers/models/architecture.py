"""A model as plain data: a stack of sublayers, each a norm and a mixer on the residual stream."""

from dataclasses import dataclass
from enum import Enum

from workers.settings import SetupError


class Activation(Enum):
    GATED_SILU = "silu"
    GATED_GELU = "gelu_pytorch_tanh"
    SQUARED_RELU = "relu2"


@dataclass(frozen=True)
class Attention:
    prefix: str
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # RoPE's, in radians per token; zeros for no RoPE
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False


@dataclass(frozen=True)
class Mlp:
    prefix: str
    width: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    """Gated SiLU MLPs, of which each token uses a few."""

    prefix: str
    count: int
    width: int
    chosen: int
    normalized: bool  # whether the chosen experts' weights are scaled to add up to one


@dataclass(frozen=True)
class Mamba:
    prefix: str
    heads: int
    head_dim: int
    groups: int  # of heads that share their B and C
    state_dim: int
    taps: int
    step_limits: tuple[float, float]
    bias: bool
    conv_bias: bool


@dataclass(frozen=True)
class Sublayer:
    norm: str
    mixer: Attention | Mlp | Experts | Mamba
    post_norm: str | None = None


@dataclass(frozen=True)
class Architecture:
    sublayers: tuple[Sublayer, ...]
    hidden: int
    vocabulary: int
    max_positions: int
    eps: float
    tied: bool
    trunk: str = "model"
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    norm_offset: float = 0.0  # added to every norm's stored weight
    embedding_scale: float = 1.0


def require(config: object, **values: object) -> None:
    """Refuse a config that asks for a variant which its family's description would get wrong."""
    for key, wanted in values.items():
        if (value := getattr(config, key) or None) != wanted:
            raise SetupError(f"config.json: {key} of {value!r} is not supported.")
