"""Describes the state that an architecture keeps, for the cache and the transceiver."""

import torch
from msgspec.structs import replace

from transceiver.layout import Group, Layout, Part, Shard
from workers.models.architecture import Architecture, Attention, Mamba


def layout(
    architecture: Architecture, dtype: torch.dtype, block_tokens: int, shard: Shard
) -> Layout:
    """Sublayers whose state has the same shape and lifetime share a group."""
    members: dict[Group, list[int]] = {}
    for index, sublayer in enumerate(architecture.sublayers):
        match sublayer.mixer:
            case Attention() as attention:
                head_bytes = block_tokens * attention.head_dim * dtype.itemsize
                parts = (Part(name, attention.kv_heads, head_bytes) for name in ("keys", "values"))
                kind = Group((), tuple(parts), attention.window)
            case Mamba() as mamba:
                kind = Group((), _mamba_parts(mamba), recurrent=True)
            case _:
                continue
        members.setdefault(kind, []).append(index)
    groups = (replace(kind, layers=tuple(layers)) for kind, layers in members.items())
    return Layout(tuple(groups), block_tokens, shard)


def _mamba_parts(mamba: Mamba) -> tuple[Part, ...]:
    # Errors in a recurrent state add up over the whole sequence, so it is always float32.
    channel_bytes = 4 * (mamba.taps - 1)
    return (
        Part("conv x", mamba.heads, mamba.head_dim * channel_bytes),
        Part("conv B", mamba.groups, mamba.state_dim * channel_bytes),
        Part("conv C", mamba.groups, mamba.state_dim * channel_bytes),
        Part("ssm", mamba.heads, 4 * mamba.state_dim * mamba.head_dim),
    )


def group_of(state: Layout, layer: int) -> int:
    return next(index for index, group in enumerate(state.groups) if layer in group.layers)
