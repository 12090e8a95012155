"""Norms and activations, each one pass over its rows."""

from dataclasses import astuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from workers.gating import Activation
from workers.kernels.cpu.jit import Array, inline, kernel
from workers.kernels.cpu.simd import exp
from workers.kernels.cpu.tape import launch


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    launch(_add_norm, x.numpy(), residual.numpy(), weight.numpy(), eps, out.numpy())
    return out


def norm_heads(qkv: Tensor, weight: Tensor, eps: float) -> None:
    launch(_norm_heads, qkv.numpy(), weight.numpy(), eps)


def activate(x: Tensor, kind: Activation) -> Tensor:
    if kind is None:
        return x.relu().square_()
    rows, width = x.shape
    out = torch.empty(rows, width // 2)
    launch(_gate, x.numpy(), *map(float, astuple(kind)[:4]), int(kind.is_bare), out.numpy())
    return out


@inline
def sigmoid(x: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + exp(-x))


@inline
def _norm(x: Array, weight: Array, eps: float, out: Array) -> None:
    squares = np.float32(0)
    for i in range(len(weight)):
        squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(squares / len(weight) + eps))
    for i in range(len(weight)):
        out[i] = x[i] * scale * weight[i]


@kernel(parallel=True)
def _add_norm(x: Array, residual: Array, weight: Array, eps: float, out: Array) -> None:
    for row in prange(len(x)):
        for i in range(len(weight)):
            residual[row, i] += x[row, i]
        _norm(residual[row], weight, eps, out[row])


@kernel()
def _norm_heads(qkv: Array, weight: Array, eps: float) -> None:
    for row in range(len(qkv)):
        for head in range(len(weight)):
            values = qkv[row, head * weight.shape[1] :]
            _norm(values, weight[head], eps, values)


@kernel(parallel=True)
def _gate(
    x: Array, linear: float, cubic: float, limit: float, offset: float, is_bare: int, out: Array
) -> None:
    rows, width = out.shape
    a = np.float32(linear)
    b = np.float32(cubic)
    most = np.float32(limit)
    added = np.float32(offset)
    for row in prange(rows):
        gates = x[row]
        ups = x[row, width:]
        for i in range(width):
            gate = most if gates[i] > most else gates[i]
            up = most if ups[i] > most else ups[i]
            up = -most if up < -most else up
            factor = np.float32(1) if is_bare else gate
            out[row, i] = factor * sigmoid(gate * (a + b * gate * gate)) * (up + added)
