"""Mamba-2's scan. A step's longer spans go by chunks, whole or in segments, as is quicker."""

from functools import partial

import torch
from torch import Tensor

from workers.kernels import Spans, Ssm, reference
from workers.kernels.cuda import recurrence
from workers.kernels.cuda.mamba_kernel import ScanTile, launch
from workers.kernels.cuda.recurrence_kernel import RecurrenceCall, shares

# For single tokens, and for float32. Neither uses the tensor cores, so both need many registers.
_PLAIN = ScanTile(chunk=16, dims=32, warps=8)
WHOLE = ScanTile(chunk=32, dims=32, warps=4)  # It fits any GPU.
IN_SEGMENTS = ScanTile(chunk=64, dims=64, warps=8, segment=256)


def scan(
    xbc: Tensor, steps: Tensor, gates: Tensor, ssm: Ssm, spans: Spans, invariant: bool = False
) -> Tensor:
    call = RecurrenceCall(xbc, steps, ssm, spans, gates)
    if invariant or spans.is_decoding or xbc.dtype == torch.float32:
        return run(call, _PLAIN, invariant)
    return run(call, recurrence.choose("scan", call, [WHOLE, IN_SEGMENTS], trial))


def run(call: RecurrenceCall, tile: ScanTile, invariant: bool = False) -> Tensor:
    out = call.new_result()
    for share in shares(call.spans, tile.chunk, invariant):
        launch(call, _PLAIN if share.chunk == 1 else tile, share, out)
    return out


def _expected(call: RecurrenceCall) -> Tensor:
    assert call.gates is not None
    inputs, steps, gates = (each.float() for each in (call.inputs, call.steps, call.gates))
    return reference.scan(inputs, steps, gates, call.ssm, call.spans)


trial = partial(recurrence.trial, run, _expected)
