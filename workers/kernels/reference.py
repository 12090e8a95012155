"""The kernels in plain torch: slow, short, and the standard that the others are tested against."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.kernels import Matrix, Pages, Spans


def pack(weight: Tensor, bias: Tensor | None) -> Matrix:
    return Matrix(weight, len(weight), bias)


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    return matrix.data[tokens].float()


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x, matrix.data.float(), matrix.bias)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(residual.add_(x), weight.shape, weight, eps)


def norm_heads(qkv: Tensor, weight: Tensor, eps: float) -> None:
    heads = qkv[:, : weight.numel()].unflatten(1, weight.shape)
    heads.copy_(F.rms_norm(heads, weight.shape[1:], None, eps) * weight)


def gate(gate_up: Tensor) -> Tensor:
    first, second = gate_up.chunk(2, dim=1)
    return F.silu(first) * second


def rotate_and_store(qkv: Tensor, angles: Tensor, pages: Pages, spans: Spans) -> Tensor:
    _, kv_heads, block_tokens, dim = pages.values.shape
    heads = qkv.unflatten(1, (-1, dim))
    cos, sin = angles[:, None].chunk(2, dim=2)
    low, high = heads[:, :-kv_heads].chunk(2, dim=2)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)
    for rows, table in _each(spans):
        positions = spans.positions[rows]
        blocks, offsets = table[positions // block_tokens], positions % block_tokens
        pages.keys[blocks, :, :, offsets] = rotated[rows, -kv_heads:].to(pages.keys.dtype)
        pages.values[blocks, :, offsets] = heads[rows, -kv_heads:].to(pages.values.dtype)
    return rotated[:, :-kv_heads].contiguous()


def attend(queries: Tensor, pages: Pages, spans: Spans, scale: float, window: int | None) -> Tensor:
    block_tokens = pages.values.shape[2]
    out = torch.empty_like(queries)
    for rows, table in _each(spans):
        positions = spans.positions[rows]
        reach = window or int(positions[-1]) + 1
        seen = torch.arange(max(0, int(positions[0]) + 1 - reach), int(positions[-1]) + 1)
        blocks, offsets = table[seen // block_tokens], seen % block_tokens
        distance = positions[:, None] - seen
        out[rows] = F.scaled_dot_product_attention(
            queries[rows].transpose(0, 1),
            pages.keys[blocks, :, :, offsets].float().transpose(0, 1),
            pages.values[blocks, :, offsets].float().transpose(0, 1),
            attn_mask=(distance >= 0) & (distance < reach),
            scale=scale,
            enable_gqa=True,
        ).transpose(0, 1)
    return out.flatten(1)


def _each(spans: Spans) -> Iterator[tuple[slice, Tensor]]:
    for span, table in enumerate(spans.tables):
        yield slice(int(spans.starts[span]), int(spans.starts[span + 1])), table
