"""The gated delta rule. A step's longer spans go by chunks, in our kernel or in fla-core's."""

from functools import partial

import torch
from torch import Tensor

from workers.kernels import Spans, Ssm, reference
from workers.kernels.cuda import libraries, recurrence
from workers.kernels.cuda.delta_rule_kernel import CHUNK, launch
from workers.kernels.cuda.libraries import fla
from workers.kernels.cuda.recurrence_kernel import SINGLE_TOKENS, RecurrenceCall, shares

_OURS = "triton"


def delta_rule(
    vkq: Tensor, steps: Tensor, ssm: Ssm, spans: Spans, invariant: bool = False
) -> Tensor:
    call = RecurrenceCall(vkq, steps, ssm, spans)
    has_choice = fla.NAME in libraries.installed() and vkq.dtype != torch.float32
    by_token = invariant or ssm.decays_by_dim  # Chunks need one decay for a head.
    if by_token or spans.is_decoding or not has_choice:
        return run(call, _OURS, by_token)
    return run(call, recurrence.choose("delta rule", call, [_OURS, fla.NAME], trial))


def run(call: RecurrenceCall, backend: str, by_token: bool = False) -> Tensor:
    if backend == fla.NAME:
        out = fla.delta_rule(call.inputs, call.steps, call.ssm, call.spans)
        launch(call, SINGLE_TOKENS, out)
        return out
    out = call.new_result()
    for share in shares(call.spans, CHUNK, by_token):
        launch(call, share, out)
    return out


def _expected(call: RecurrenceCall) -> Tensor:
    return reference.delta_rule(call.inputs.float(), call.steps.float(), call.ssm, call.spans)


trial = partial(recurrence.trial, run, _expected)
