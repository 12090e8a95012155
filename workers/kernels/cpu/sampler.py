"""Sampling, in a few vectorized passes over each row, with no sort.

Top-k needs only a threshold. For top-p, a winner outside the nucleus is struck out together with
all that are no likelier, and the race is run again, which rarely takes more than two rounds.
"""

import numpy as np
from numba import prange
from torch import Tensor

from workers import kernels as k
from workers.kernels import Samplers
from workers.kernels.cpu.jit import Array, inline, kernel
from workers.kernels.cpu.simd import exp, maximum
from workers.kernels.cpu.threads import fit_threads

_F = np.float32
_RUN = 256  # A search looks at single tokens only in runs that could hold what it seeks.


def sample(logits: Tensor, draws: Tensor, masks: Tensor, samplers: Samplers, out: Tensor) -> None:
    fit_threads()
    _sample(*(t.numpy() for t in (logits, draws, masks, samplers.settings, samplers.counts, out)))


@inline
def _top(values: Array) -> np.float32:
    top = _F(-np.inf)
    for i in range(len(values)):
        top = maximum(top, values[i])
    return top


@kernel()
def _adjust(values: Array, draw: Array, masks: Array, settings: Array, counts: Array) -> None:
    floats = settings.view(np.float32)
    for at in range(k.FIRST_BIAS, k.FIRST_BIAS + 2 * settings[k.BIASES], 2):
        values[settings[at]] += floats[at + 1]
    if draw[k.DEPTH]:
        counts = counts.copy()
        for at in range(k.DRAFT, k.DRAFT + draw[k.DEPTH]):
            counts[settings[at]] += 2
    repetition = floats[k.REPETITION]
    presence = floats[k.PRESENCE]
    frequency = floats[k.FREQUENCY]
    for i in range(len(values) if repetition != 1 or presence or frequency else 0):
        if counts[i]:
            value = values[i] / repetition if values[i] > 0 else values[i] * repetition
            value = min(max(value, _F(-k.LARGEST_LOGIT)), _F(k.LARGEST_LOGIT))
            generated = counts[i] >> 1
            penalty = presence + frequency * _F(generated) if generated else _F(0)
            values[i] = value - penalty
    for i in range(len(values) if draw[k.MASK] >= 0 else 0):
        if not masks[draw[k.MASK], i >> 5] >> (i & 31) & 1:
            values[i] = -np.inf


@kernel()
def _threshold(weights: Array, count: int) -> np.float32:
    """A weight that only the `count` largest and their equals reach, by bisecting its bits."""
    bits = weights.view(np.int32)
    low = np.int32(0)
    high = np.int32(0x3F800001)
    while high - low > 1:
        middle = np.int32((low + high) >> 1)
        reached = np.int32(0)
        for i in range(len(bits)):
            reached = np.int32(reached + (bits[i] >= middle))
        low, high = (middle, high) if reached >= count else (low, middle)
        if reached == count:
            break
    return np.int32(low).view(np.float32)


@inline
def _mass_above(weights: Array, floor: np.float32) -> np.float32:
    mass = _F(0)
    for i in range(len(weights)):
        mass += weights[i] if weights[i] > floor else _F(0)
    return mass


@kernel()
def _race(weights: Array, floor: np.float32, low: np.uint32, high: np.uint32) -> int:
    """The fastest token whose weight is above `floor`."""
    winner = 0
    fastest = _F(0)
    uniforms = np.empty(_RUN, _F)
    bounds = np.empty(_RUN, _F)
    for start in range(0, len(weights), _RUN):
        run = weights[start : start + _RUN]
        for i in range(len(run)):
            bits = np.uint32(start + i + low)
            for multiplier in k.NOISE_MULTIPLIERS:
                bits = np.uint32(np.uint32((bits ^ bits >> 15) * multiplier) ^ high)
            uniforms[i] = min((_F(np.int32(bits >> 1)) + _F(0.5)) * _F(2.0**-31), _F(1 - 2.0**-24))
            # The noise is at least its uniform, so few tokens need the logarithm.
            bounds[i] = run[i] / uniforms[i] if run[i] > floor else _F(0)
        for i in range(len(run) if _top(bounds[: len(run)]) > fastest else 0):
            speed = run[i] / -np.log1p(-uniforms[i]) if bounds[i] > fastest else _F(0)
            if speed > fastest:
                winner = start + i
                fastest = speed
    return winner


@kernel()
def _sample_row(values: Array, draw: Array, masks: Array, settings: Array, counts: Array) -> int:
    check = _F(0)
    for i in range(len(values)):
        check += values[i] * _F(0)
    if check != 0:
        return k.NO_TOKEN
    _adjust(values, draw, masks, settings, counts)
    floats = settings.view(np.float32)
    top = _top(values)
    temperature = floats[k.TEMPERATURE]
    if not temperature:
        start = 0
        while start + _RUN < len(values) and _top(values[start : start + _RUN]) < top:
            start += _RUN
        return start + int(np.argmax(values[start : start + _RUN]))
    for i in range(len(values)):
        lowered = (values[i] - top) / temperature
        values[i] = exp(lowered) if lowered > -87 else _F(0)
    least = _threshold(values, settings[k.TOP_K]) if settings[k.TOP_K] else _F(0)
    floor = np.nextafter(least, _F(0))
    nucleus = floats[k.TOP_P] * _mass_above(values, floor) if floats[k.TOP_P] < 1 else _F(np.inf)
    floor = max(floor, np.nextafter(floats[k.MIN_P], _F(0)))
    while True:
        winner = _race(values, floor, np.uint32(draw[k.KEY_LOW]), np.uint32(draw[k.KEY_HIGH]))
        floor = values[winner]
        if nucleus == np.inf or not 0 < _mass_above(values, floor) >= nucleus:
            return winner


@kernel(parallel=True)
def _sample(
    logits: Array, draws: Array, masks: Array, settings: Array, counts: Array, out: Array
) -> None:
    for n in prange(len(logits)):
        row = draws[n, k.ROW]
        out[n] = _sample_row(logits[n], draws[n], masks, settings[row], counts[row])
