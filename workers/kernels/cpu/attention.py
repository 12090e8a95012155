"""Attention over the blocks where they lie, on AMX or on the vector units."""

import numpy as np
import torch
from torch import Tensor

from workers.kernels import Pages, Spans
from workers.kernels.cpu import amx, attention_kernel, block_product, pairs, simd
from workers.kernels.cpu.amx import attention as amx_attention
from workers.kernels.cpu.paging import locate
from workers.kernels.cpu.tape import launch
from workers.kernels.cpu.threads import fit_threads

_NO_WINDOW = 2**31
_NO_SINKS = np.empty(0, np.float32)


def attend(
    queries: Tensor,
    pages: Pages,
    spans: Spans,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """On the vector units, values may be narrower than keys."""
    _, _, block_tokens, value_dim = pages.values.shape
    rows, heads, dim = queries.shape
    out = torch.empty(rows, heads * (value_dim - pages.key_only))
    format_ = simd.FORMATS[pages.keys.dtype]
    arrays = queries.numpy(), out.numpy(), _NO_SINKS if sinks is None else sinks.numpy()
    settings = scale, window or _NO_WINDOW, pages.key_only
    arguments = fit_threads(), *arrays, *settings, *locate(pages, spans)
    if is_on_amx(pages):
        launch(amx_attention.attention(format_, block_tokens, dim), *arguments)
    else:
        in_pairs = is_in_pairs(pages)
        widths = block_tokens, value_dim
        products = (block_product.compile_for(format_, width, in_pairs) for width in widths)
        launch(attention_kernel.attend, *arguments, block_tokens, pages.keys.itemsize, *products)
    return out


def is_in_pairs(pages: Pages) -> bool:
    """Whether the queries and the attention weights are rounded to bfloat16, as on a GPU."""
    sizes = *pages.keys.shape[2:], *pages.values.shape[2:]
    has_whole_lines = all(size % pairs.LENGTH == 0 for size in sizes)
    has_format = simd.FORMATS[pages.keys.dtype] in (simd.BFLOAT16, simd.FLOAT8)
    return simd.HAS_PAIR_DOT and has_whole_lines and has_format


def is_on_amx(pages: Pages) -> bool:
    return amx.IS_USABLE and is_in_pairs(pages) and pages.key_only % amx.SIDE == 0
