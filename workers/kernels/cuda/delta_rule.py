"""The gated delta rule. A step's longer spans go by chunks, in our kernel or in fla-core's."""

import bisect
import itertools
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workers.kernels import Spans, Ssm, reference
from workers.kernels.cuda import choices, libraries
from workers.kernels.cuda.delta_rule_kernel import CHUNK, launch
from workers.kernels.cuda.libraries import fla
from workers.kernels.cuda.mamba import scan_launches

_OURS = "triton"
# A back end is chosen for each of these numbers of rows, and serves up to that many.
_ROW_BUCKETS = (256, 1024, 4096)
# The positions of each span of a trial's step. The last is padding.
_CHECKED = [range(9, 80), range(5, 6), range(40), range(0)]
_TIMED_STREAMS = 63


def delta_rule(
    vkq: Tensor, steps: Tensor, ssm: Ssm, spans: Spans, invariant: bool = False
) -> Tensor:
    has_choice = fla.NAME in libraries.installed() and vkq.dtype != torch.float32
    if invariant or spans.is_decoding or not has_choice:
        return run(vkq, steps, ssm, spans, _OURS, invariant)
    backends = [_choose(vkq, ssm, rows) for rows in _ROW_BUCKETS]
    bucket = bisect.bisect_left(_ROW_BUCKETS, len(vkq), hi=len(_ROW_BUCKETS) - 1)
    return run(vkq, steps, ssm, spans, backends[bucket])


def run(
    vkq: Tensor, steps: Tensor, ssm: Ssm, spans: Spans, backend: str, invariant: bool = False
) -> Tensor:
    _, heads, _, dim = ssm.states.shape
    launches = scan_launches(spans, CHUNK, invariant)
    if backend == fla.NAME:
        out = fla.delta_rule(vkq, steps, ssm, spans)
        launches = [each for each in launches if each[0] == 1]  # those that go token by token
    else:
        out = vkq.new_empty(len(vkq), heads * dim)
    for chunk, shortest, longest in launches:
        launch(vkq, steps, ssm, spans, chunk, shortest, longest, out)
    return out


def _choose(like: Tensor, ssm: Ssm, rows: int) -> str:
    _, heads, size, dim = ssm.states.shape
    dtype = str(like.dtype).removeprefix("torch.")
    shape = f"{heads} heads of {size}x{dim}, {like.shape[1]} inputs in {dtype}"
    problem = f"delta rule of {shape}, {rows} rows"
    return choices.choose(problem, [_OURS, fla.NAME], partial(_trial, like, ssm, rows))


def _trial(like: Tensor, model: Ssm, rows: int) -> choices.Trial[str]:
    vkq, steps, ssm, spans = _random_step(like, model, _CHECKED)
    timed = _random_step(
        like, model, [range(rows - _TIMED_STREAMS), *[range(9, 10)] * _TIMED_STREAMS]
    )
    right = replace(ssm, states=ssm.states.clone())
    unpadded = Spans(
        spans.starts[:-1], spans.positions, spans.block_tables[:-1], spans.drafted[:-1]
    )
    expected = reference.delta_rule(vkq.float(), steps.float(), right, unpadded)

    def error(backend: str) -> float:
        own = replace(ssm, states=ssm.states.clone())
        of_rows = choices.relative_error(run(vkq, steps, own, spans, backend), expected)
        return (of_rows + choices.relative_error(own.states, right.states)) / 2

    return choices.Trial(error, partial(run, *timed))


def _random_step(
    like: Tensor, model: Ssm, positions: list[range]
) -> tuple[Tensor, Tensor, Ssm, Spans]:
    """Each span has a slot of its own. As in a real step, one of padding names the first's."""
    device = like.device
    starts = [0, *itertools.accumulate(map(len, positions))]
    slots = [[number if each else 0] for number, each in enumerate(positions)]
    as_ints = partial(torch.tensor, dtype=torch.int32, device=device)
    spans = Spans(
        starts=as_ints(starts),
        positions=as_ints([*itertools.chain(*positions)]),
        block_tables=as_ints(slots),
        drafted=as_ints([0] * len(positions)),
    )
    states = torch.randn(len(positions), *model.states.shape[1:], device=device)
    vkq = like.new_empty(starts[-1], like.shape[1]).normal_()
    steps = like.new_empty(starts[-1], 2 * states.shape[1]).normal_()
    return vkq, steps, replace(model, states=states), spans
