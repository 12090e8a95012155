"""The convolution, Mamba-2's scan and the delta rule, in place in the slots.

One head's state fits in a core's nearest cache, so the recurrence runs token by token in compiled
code. That serves prefill and decode alike, and no cut between chunks changes a bit of the result.
"""

import math
from functools import cache

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from workers.kernels import Spans, Ssm
from workers.kernels.cpu.elementwise import sigmoid
from workers.kernels.cpu.jit import Array, Kernel, inline, kernel
from workers.kernels.cpu.simd import address, pointer, registers
from workers.kernels.cpu.tape import launch
from workers.kernels.cpu.threads import fit_threads

_CHANNELS_AT_ONCE = 512
_NO_DECAYS = torch.empty(0, 0, 0)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, states: Tensor, spans: Spans) -> Tensor:
    out = torch.empty_like(x)
    launch(_convolve, x.numpy(), weight.numpy(), bias.numpy(), out.numpy(), *_locate(states, spans))
    return out


def scan(xbc: Tensor, steps: Tensor, gates: Tensor, ssm: Ssm, spans: Spans) -> Tensor:
    _, _, size, dim = ssm.states.shape
    steps = torch.nn.functional.softplus(steps.double() + ssm.step_bias).clamp_(*ssm.step_limits)
    decays = (steps * ssm.rates).exp_()
    out = torch.empty_like(gates)
    arrays = (t.numpy() for t in (xbc, steps.float(), decays.float(), gates, ssm.skips, out))
    fit_threads()
    launch(_scanner(size, dim), *arrays, *_locate(ssm.states, spans))
    return out


def delta_rule(vkq: Tensor, steps: Tensor, ssm: Ssm, spans: Spans) -> Tensor:
    _, heads, size, dim = ssm.states.shape
    out = torch.empty(len(vkq), heads * dim)
    dim_decays = _NO_DECAYS
    if ssm.decays_by_dim:
        by_dim = steps[:, :-heads].double().view(-1, heads, size).add_(ssm.step_bias)
        dim_decays = torch.nn.functional.softplus(by_dim).mul_(ssm.rates[:, None]).exp_().float()
    tensors = vkq, steps, ssm.rates, ssm.step_bias.flatten(), dim_decays, out
    arrays = (each.numpy() for each in tensors)
    fit_threads()
    launch(_delta_rule(size, dim), *arrays, *_locate(ssm.states, spans))
    return out


def _locate(states: Tensor, spans: Spans) -> tuple[Array, Array, Array, Array]:
    addresses = spans.block_tables[:, 0].long().mul_(4 * states.stride(0)).add_(states.data_ptr())
    return addresses.numpy(), spans.starts.numpy(), spans.positions.numpy(), spans.drafted.numpy()


@kernel(parallel=True)
def _convolve(
    x: Array,
    weight: Array,
    bias: Array,
    out: Array,
    slots: Array,
    starts: Array,
    positions: Array,
    drafted: Array,
) -> None:
    (taps, channels) = weight.shape
    parts = -(-len(bias) // _CHANNELS_AT_ONCE)
    all_before = np.empty((parts, taps - 1, _CHANNELS_AT_ONCE), np.float32)
    for part in prange(parts):
        before = all_before[part]
        first = np.int64(part) * _CHANNELS_AT_ONCE
        count = min(_CHANNELS_AT_ONCE, channels - first)
        added = bias[first:]
        for span in range(len(slots)):
            start = starts[span]
            stop = starts[span + 1]
            if start == stop:
                continue
            state = carray(pointer(slots[span] + 4 * first * (taps - 1)), (count, taps - 1))
            for tap in range(taps - 1):
                for i in range(count):
                    before[tap, i] = state[i, tap] if positions[start] else 0
            for row in range(start, stop):
                total = out[row, first:]
                for i in range(count):
                    total[i] = added[i]
                for tap in range(taps):
                    at = row + 1 - taps + tap
                    factors = weight[tap, first:]
                    source = x[at, first:] if at >= start else before[at - start]
                    for i in range(count):
                        total[i] += factors[i] * source[i]
                for i in range(count):
                    total[i] *= sigmoid(total[i])
            for tap in range(taps - 1):
                at = stop - drafted[span] + 1 - taps + tap
                source = x[at, first:] if at >= start else before[at - start]
                for i in range(count):
                    state[i, tap] = source[i]


@cache
def _scanner(size: int, dim: int) -> Kernel:
    room = size * dim

    @kernel(size, dim, parallel=True)
    def scan_heads(
        xbc: Array,
        steps: Array,
        decays: Array,
        gates: Array,
        skips: Array,
        out: Array,
        slots: Array,
        starts: Array,
        positions: Array,
        drafted: Array,
    ) -> None:
        heads = len(skips)
        groups = (xbc.shape[1] - heads * dim) // (2 * size)
        for head in prange(heads):
            first = np.int64(head) * dim
            b_at = heads * dim + np.int64(head) // (heads // groups) * size
            inputs = registers(dim)
            y = registers(dim)
            spare = address(registers(room))
            for span in range(len(slots)):
                if starts[span] == starts[span + 1]:
                    continue
                state = carray(pointer(slots[span] + 4 * size * first), (size, dim))
                for n in range(0 if positions[starts[span]] else size):
                    for i in range(dim):
                        state[n, i] = 0
                for row in range(starts[span], starts[span + 1]):
                    if row == starts[span + 1] - drafted[span]:
                        kept = state
                        state = carray(pointer(spare), (size, dim))
                        for n in range(size):
                            for i in range(dim):
                                state[n, i] = kept[n, i]
                    x = xbc[row, first:]
                    b = xbc[row, b_at:]
                    c = xbc[row, b_at + groups * size :]
                    decay = decays[row, head]
                    gate = gates[row, first:]
                    result = out[row, first:]
                    for i in range(dim):
                        inputs[i] = x[i] * steps[row, head]
                        y[i] = x[i] * skips[head]
                    for n in range(size):
                        written = b[n]
                        read = c[n]
                        for i in range(dim):
                            state[n, i] = state[n, i] * decay + written * inputs[i]
                            y[i] += read * state[n, i]
                    for i in range(dim):
                        result[i] = y[i] * gate[i] * sigmoid(gate[i])

    return scan_heads


@inline
def _unit_factor(vector: Array, size: int) -> np.float32:
    squares = np.float32(0)
    for n in range(size):
        squares += vector[n] * vector[n]
    return np.float32(1 / np.sqrt(squares + 1e-6))


@cache
def _delta_rule(size: int, dim: int) -> Kernel:
    part = math.gcd(dim, 64)  # of a head's dims, whose state then fits the nearest cache
    room = size * part

    @kernel(size, dim, parallel=True)
    def follow_heads(
        vkq: Array,
        steps: Array,
        rates: Array,
        step_bias: Array,
        dim_decays: Array,  # [row, head, state dim], unless a head has one decay
        out: Array,
        slots: Array,
        starts: Array,
        positions: Array,
        drafted: Array,
    ) -> None:
        heads = len(rates)
        groups = (vkq.shape[1] - heads * dim) // (2 * size)
        for task in prange(heads * (dim // part)):
            head = np.int64(task) // (dim // part)
            first = np.int64(task) * part
            k_at = heads * dim + head // (heads // groups) * size
            news = registers(part)
            y = registers(part)
            state = registers(room)
            for span in range(len(slots)):
                if starts[span] == starts[span + 1]:
                    continue
                # In its slot the part has gaps, and would use only some of the cache's sets.
                slot = pointer(slots[span] + 4 * (size * dim * head + first % dim))
                is_resumed = positions[starts[span]] > 0
                for n in range(size):
                    for i in range(part):
                        state[n * part + i] = slot[n * dim + i] if is_resumed else 0
                for row in range(starts[span], starts[span + 1]):
                    v = vkq[row, first:]
                    k = vkq[row, k_at:]
                    q = vkq[row, k_at + groups * size :]
                    if len(dim_decays):
                        decay = np.float32(1)
                        for n in range(size):
                            kept = dim_decays[row, head, n]
                            for i in range(part):
                                state[n * part + i] *= kept
                    else:
                        step = np.logaddexp(0.0, steps[row, head] + step_bias[head])
                        decay = np.float32(np.exp(step * rates[head]))
                    of_k = _unit_factor(k, size)
                    strength = sigmoid(steps[row, steps.shape[1] - heads + head]) * of_k
                    for i in range(part):
                        news[i] = y[i] = 0
                    for n in range(size):
                        for i in range(part):
                            news[i] += k[n] * state[n * part + i]
                    for i in range(part):
                        news[i] = (v[i] - news[i] * decay * of_k) * strength
                    for n in range(size):
                        written = k[n]
                        read = q[n]
                        for i in range(part):
                            value = state[n * part + i] * decay + written * news[i]
                            state[n * part + i] = value
                            y[i] += read * value
                    result = out[row, first:]
                    of_q = _unit_factor(q, size) * np.float32(size**-0.5)
                    for i in range(part):
                        result[i] = y[i] * of_q
                    for n in range(size if row + 1 == starts[span + 1] - drafted[span] else 0):
                        for i in range(part):
                            slot[n * dim + i] = state[n * part + i]

    return follow_heads
