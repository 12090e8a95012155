"""The chunked gated delta rule of flash-linear-attention (fla-core).

It takes and returns the spans' states as arrays, so they are copied from their slots and back.
"""

from typing import Final

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels import Spans, Ssm
from workers.kernels.cuda.recurrence_kernel import find_slot, find_span, locate
from workers.kernels.cuda.work_list import ENDLESS

NAME: Final = "fla"

_COPIED_AT_ONCE = 4096


def delta_rule(vkq: Tensor, steps: Tensor, ssm: Ssm, spans: Spans) -> Tensor:
    """Spans of one token, or with a draft, get meaningless rows, and keep their states."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    _, heads, size, dim = ssm.states.shape
    key_width = (vkq.shape[1] - heads * dim) // 2
    values, keys, queries = vkq[None].split([heads * dim, key_width, key_width], dim=2)
    decays, strengths = steps[None].float().chunk(2, dim=2)
    first_states = ssm.states.new_empty(len(spans.block_tables), heads, size, dim)
    _copy_states(first_states, ssm, spans, saves=False)
    out, last_states = chunk_gated_delta_rule(
        q=queries.unflatten(2, (-1, size)),
        k=keys.unflatten(2, (-1, size)),
        v=values.unflatten(2, (heads, dim)),
        g=F.softplus(decays + ssm.step_bias) * ssm.rates,
        beta=strengths.sigmoid().to(vkq.dtype),
        initial_state=first_states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=spans.starts.to(torch.int64),
        use_graph=True,
    )
    _copy_states(last_states, ssm, spans, saves=True)
    result: Tensor = out.view(len(vkq), heads * dim)
    return result


def _copy_states(array: Tensor, ssm: Ssm, spans: Spans, saves: bool) -> None:
    size = array[0].numel()
    _copy_state[len(array), triton.cdiv(size, _COPIED_AT_ONCE)](
        array,
        ssm.states,
        **locate(ssm.states, spans),
        SIZE=size,
        SAVES=saves,
        LONGEST=ENDLESS,
        AT_ONCE=_COPIED_AT_ONCE,
    )


@triton.jit(do_not_specialize=["table_width"])
def _copy_state(
    array: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    drafted: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    SAVES: tl.constexpr,
    LONGEST: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    span = tl.program_id(0).to(tl.int64)
    start, _, _, is_elsewhere = find_span(starts, drafted, span, 2, LONGEST)
    at = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    in_array = array + span * SIZE + at
    in_slot = find_slot(states, tables, table_width, span, PAGE) + at
    if SAVES:
        if not is_elsewhere:
            tl.store(in_slot, tl.load(in_array, at < SIZE), at < SIZE)
    else:
        has_begun = tl.load(positions + start, is_elsewhere == 0, 0) > 0
        tl.store(in_array, tl.load(in_slot, (at < SIZE) & has_begun, 0.0), at < SIZE)
