"""A model as plain data: a stack of sublayers, each a norm and a mixer on the residual stream."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Attention:
    prefix: str
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # RoPE's, in radians per token
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False


@dataclass(frozen=True)
class Mlp:
    prefix: str
    width: int
    bias: bool = False


@dataclass(frozen=True)
class Sublayer:
    norm: str
    mixer: Attention | Mlp


@dataclass(frozen=True)
class Architecture:
    sublayers: tuple[Sublayer, ...]
    hidden: int
    vocabulary: int
    max_positions: int
    eps: float
    tied: bool
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
