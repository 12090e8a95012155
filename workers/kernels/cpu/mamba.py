"""Mamba-2's convolution and scan, in place in the slots.

One head's state fits in a core's nearest cache, so the recurrence runs token by token in compiled
code. That serves prefill and decode alike, and no cut between chunks changes a bit of the result.
"""

from functools import cache

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from workers.kernels import Spans, Ssm
from workers.kernels.cpu.elementwise import sigmoid
from workers.kernels.cpu.jit import Array, Kernel, fit_threads, kernel
from workers.kernels.cpu.simd import pointer, registers
from workers.kernels.cpu.tape import launch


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


def _locate(states: Tensor, spans: Spans) -> tuple[Array, Array, Array]:
    addresses = spans.block_tables[:, 0].long().mul_(4 * states.stride(0)).add_(states.data_ptr())
    return addresses.numpy(), spans.starts.numpy(), spans.positions.numpy()


@kernel()
def _convolve(
    x: Array, weight: Array, bias: Array, out: Array, slots: Array, starts: Array, positions: Array
) -> None:
    taps, channels = weight.shape
    before = np.empty((taps - 1, channels), np.float32)
    for span in range(len(slots)):
        start, stop = starts[span], starts[span + 1]
        if start == stop:
            continue
        state = carray(pointer(slots[span]), (channels, taps - 1))
        for tap in range(taps - 1):
            for i in range(channels):
                before[tap, i] = state[i, tap] if positions[start] else 0
        for row in range(start, stop):
            total = out[row]
            for i in range(channels):
                total[i] = bias[i]
            for tap in range(taps):
                at = row + 1 - taps + tap
                source = x[at] if at >= start else before[at - start]
                for i in range(channels):
                    total[i] += weight[tap, i] * source[i]
            for i in range(channels):
                total[i] *= sigmoid(total[i])
        for tap in range(taps - 1):
            at = stop + 1 - taps + tap
            source = x[at] if at >= start else before[at - start]
            for i in range(channels):
                state[i, tap] = source[i]


@cache
def _scanner(size: int, dim: int) -> Kernel:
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
    ) -> None:
        heads = len(skips)
        groups = (xbc.shape[1] - heads * dim) // (2 * size)
        for head in prange(heads):
            first = np.int64(head) * dim
            b_at = heads * dim + np.int64(head) // (heads // groups) * size
            inputs, y = registers(dim), registers(dim)
            for span in range(len(slots)):
                if starts[span] == starts[span + 1]:
                    continue
                state = carray(pointer(slots[span] + 4 * size * first), (size, dim))
                for n in range(0 if positions[starts[span]] else size):
                    for i in range(dim):
                        state[n, i] = 0
                for row in range(starts[span], starts[span + 1]):
                    x, b, c = xbc[row, first:], xbc[row, b_at:], xbc[row, b_at + groups * size :]
                    decay, gate, result = decays[row, head], gates[row, first:], out[row, first:]
                    for i in range(dim):
                        inputs[i], y[i] = x[i] * steps[row, head], x[i] * skips[head]
                    for n in range(size):
                        written, read = b[n], c[n]
                        for i in range(dim):
                            state[n, i] = state[n, i] * decay + written * inputs[i]
                            y[i] += read * state[n, i]
                    for i in range(dim):
                        result[i] = y[i] * gate[i] * sigmoid(gate[i])

    return scan_heads
