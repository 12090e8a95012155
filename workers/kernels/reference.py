"""The kernels in plain torch: slow, short, and the standard that the others are tested against."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from workers import kernels
from workers.kernels import Matrix, Pages, Samplers, Spans, Ssm
from workers.models.architecture import Activation

KEYS_BY_TOKEN = False
_SCANNED_AT_ONCE = 64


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


def activate(x: Tensor, kind: Activation) -> Tensor:
    if kind is Activation.SQUARED_RELU:
        return F.relu(x).square()
    gate, up = x.chunk(2, dim=1)
    return up * (
        F.silu(gate) if kind is Activation.GATED_SILU else F.gelu(gate, approximate="tanh")
    )


def mix_experts(x: Tensor, weights: Tensor, chosen: Tensor, up: Matrix, down: Matrix) -> Tensor:
    out = torch.zeros_like(x)
    for number, (first, second) in enumerate(zip(up.data.float(), down.data.float(), strict=True)):
        share = (weights * (chosen == number)).sum(1, keepdim=True)
        out += share * F.linear(activate(F.linear(x, first), Activation.GATED_SILU), second)
    return out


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


def convolve(x: Tensor, weight: Tensor, bias: Tensor, states: Tensor, spans: Spans) -> Tensor:
    out = torch.empty_like(x)
    for rows, table in _each(spans):
        inputs = torch.cat([_resume(states, table, spans, rows), x[rows].T], dim=1)
        out[rows] = F.silu(F.conv1d(inputs, weight.T[:, None], bias, groups=len(bias))).T
        states[int(table[0])] = inputs[:, rows.stop - rows.start :]
    return out


def scan(xbc: Tensor, steps: Tensor, gates: Tensor, ssm: Ssm, spans: Spans) -> Tensor:
    _, heads, size, dim = ssm.states.shape
    x = xbc[:, : heads * dim].unflatten(1, (heads, dim))
    b_and_c = xbc[:, heads * dim :].unflatten(1, (2, -1, size))
    b, c = b_and_c.repeat_interleave(heads // b_and_c.shape[2], dim=2).unbind(1)
    steps = F.softplus(steps + ssm.step_bias).clamp(*ssm.step_limits)
    out = x * ssm.skips[:, None]
    for rows, table in _each(spans):
        state = _resume(ssm.states, table, spans, rows)
        for start in range(rows.start, rows.stop, _SCANNED_AT_ONCE):
            # Within a chunk, the recurrence unrolls into a masked attention.
            at = slice(start, min(start + _SCANNED_AT_ONCE, rows.stop))
            decay = (steps[at] * ssm.rates).double().cumsum(0).T
            kept = (decay[:, :, None] - decay[:, None]).exp().tril().float()  # [head, to, from]
            carried, inputs = decay.exp().float(), x[at] * steps[at, :, None]
            scores = torch.einsum("thn,shn->hts", c[at], b[at]) * kept
            out[at] += torch.einsum("hts,shd->thd", scores, inputs)
            out[at] += torch.einsum("thn,ht,hnd->thd", c[at], carried, state)
            added = torch.einsum("shn,hs,shd->hnd", b[at], kept[:, -1], inputs)
            state = state * carried[:, -1, None, None] + added
        ssm.states[int(table[0])] = state
    return out.flatten(1) * F.silu(gates)


def sample(logits: Tensor, draws: Tensor, masks: Tensor, samplers: Samplers, out: Tensor) -> None:
    for number, (values, draw) in enumerate(zip(logits, draws.tolist(), strict=True)):
        row, low, high, uncounted, mask = draw[: kernels.MASK + 1]
        settings, counts = samplers.settings[row], samplers.counts[row]
        temperature, top_p, min_p, repetition, presence, frequency = settings[:6].view(
            torch.float32
        )
        is_finite, tokens = values.isfinite().all(), torch.arange(len(values), dtype=torch.int32)
        pairs = settings[kernels.FIRST_BIAS :][: 2 * settings[kernels.BIASES]]
        values[pairs[::2]] += pairs.view(torch.float32)[1::2]
        counts += 2 * (tokens == uncounted)
        if repetition != 1 or presence or frequency:
            scaled = torch.where(values > 0, values / repetition, values * repetition)
            values = scaled.clamp(-kernels.LARGEST_LOGIT, kernels.LARGEST_LOGIT).where(
                counts > 0, values
            )
            values -= (counts > 1) * (presence + frequency * (counts // 2))
        if mask >= 0:
            values[masks[mask, tokens // 32] >> tokens % 32 & 1 == 0] = -torch.inf
        if temperature:
            weights = ((values - values.max()) / temperature).exp()
            ordered = weights.sort(descending=True).values
            ordered *= ordered >= ordered[settings[kernels.TOP_K] - 1]
            nucleus = ordered[: 1 + int((ordered.cumsum(0) < top_p * ordered.sum()).sum())]
            least = max(min_p, (nucleus if top_p < 1 else ordered[ordered > 0])[-1])
            bits = tokens + low
            for multiplier in kernels.NOISE_MULTIPLIERS:
                bits = (bits ^ (bits >> 15) & 0x1FFFF) * multiplier ^ high
            uniform = (
                (((bits >> 1) & 0x7FFFFFFF).float() + 0.5).mul(2.0**-31).clamp(max=1 - 2.0**-24)
            )
            values = weights * (weights >= least) / -(-uniform).log1p()
        out[number] = values.argmax() if is_finite else kernels.NO_TOKEN


def _resume(states: Tensor, table: Tensor, spans: Spans, rows: slice) -> Tensor:
    state = states[int(table[0])]
    return state if spans.positions[rows.start] else torch.zeros_like(state)


def _each(spans: Spans) -> Iterator[tuple[slice, Tensor]]:
    for span, table in enumerate(spans.block_tables):
        if spans.starts[span] < spans.starts[span + 1]:
            yield slice(int(spans.starts[span]), int(spans.starts[span + 1])), table
