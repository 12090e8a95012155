"""Describes the state that an architecture keeps, for the cache and the transceiver."""

import torch
from msgspec.structs import replace

from transceiver.layout import Group, Layout, Part
from workers.models.architecture import Architecture, Attention


def layout(architecture: Architecture, dtype: torch.dtype, block_tokens: int) -> Layout:
    """Sublayers whose state has the same shape and lifetime share a group."""
    members: dict[Group, list[int]] = {}
    for index, sublayer in enumerate(architecture.sublayers):
        match sublayer.mixer:
            case Attention() as attention:
                head_bytes = block_tokens * attention.head_dim * dtype.itemsize
                parts = (Part(name, attention.kv_heads, head_bytes) for name in ("keys", "values"))
                kind = Group((), tuple(parts), attention.window)
            case _:
                continue
        members.setdefault(kind, []).append(index)
    groups = (replace(kind, layers=tuple(layers)) for kind, layers in members.items())
    return Layout(tuple(groups), block_tokens)


def group_of(state: Layout, layer: int) -> int:
    return next(index for index, group in enumerate(state.groups) if layer in group.layers)
