"""The sampler: picks tokens from logits, and gathers their logprobs.

Each token's weight is divided by exponential noise, and the largest wins. The noise is a hash of
(seed, sample, position, token), so any worker samples the same token in any batch. Unlike a walk
along the cumulative distribution, the race changes its winner only in a near tie, so rounding
rarely matters.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from workers.devices import Device
from workers.devices.cpu import Cpu
from workers.engine.grammar import Mask
from workers.engine.steps import NO_TOKEN, Draw
from workers.protocol import Logprobs

# Below this, dividing by the temperature overflows, and sampling is greedy anyway.
_COLDEST = 1e-5
_LARGEST = 1e30
_HOST = Cpu()

# Call these only once the device has computed the logprobs.
ReadLogprobs = Callable[[], Sequence[Logprobs | None]]
ReadPacked = Callable[[], bytes | None]


def sample(
    logits: Tensor, draws: Sequence[Draw], mask: Mask | None, device: Device
) -> tuple[Tensor, ReadLogprobs]:
    """Pick a token from each row, with logprobs where asked for. `logits` is overwritten."""
    broken = ~logits.sum(1).isfinite()
    rows = [row for row, each in enumerate(draws) if each.sampling.logprobs is not None]
    if not rows:
        tokens = choose(logits, draws, mask, device)
        return tokens.masked_fill_(broken, NO_TOKEN), lambda: [None] * len(draws)
    asking = _integers(rows, device)
    logprobs = logits[asking].log_softmax(1)
    tokens = choose(logits, draws, mask, device)
    counts = [draws[row].sampling.logprobs or 0 for row in rows]
    read = _gather(logprobs, tokens[asking], counts, device)
    tokens.masked_fill_(broken, NO_TOKEN)
    return tokens, lambda: list(map(dict(zip(rows, read(), strict=True)).get, range(len(draws))))


def choose(
    logits: Tensor, draws: Sequence[Draw], mask: Mask | None = None, device: Device = _HOST
) -> Tensor:
    """Pick a token from each row. `logits` is overwritten."""
    for row, draw in zip(logits, draws, strict=True):
        _adjust(row, draw, device)
    if mask is not None:
        Mask(device.upload(mask.rows.numpy()), device.upload(mask.bits.numpy())).apply(logits)
    tokens = _argmax(logits, device)
    if warm := [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]:
        rows = _integers(warm, device)
        lowered = logits[rows] - logits.gather(1, tokens[:, None])[rows]
        tokens[rows] = _race(lowered, [draws[row] for row in warm], device)
    return tokens


def _gather(logprobs: Tensor, tokens: Tensor, counts: list[int], device: Device) -> ReadLogprobs:
    """The logprob of one token of each row, and as many top logprobs as the row's count."""
    chosen, ids, values = _download_top(logprobs, tokens, max(counts), device)
    return lambda: [
        Logprobs(logprob, list(zip(top_ids[:count], top[:count], strict=True)))
        for logprob, top_ids, top, count in zip(
            chosen.tolist(), ids.tolist(), values.tolist(), counts, strict=True
        )
    ]


def pack_logprobs(logprobs: Tensor, tokens: Tensor, top: int, device: Device) -> ReadPacked:
    """As `protocol.unpack_logprobs` reads them, or None if any is NaN."""
    chosen, ids, values = _download_top(logprobs, tokens, top, device)

    def read() -> bytes | None:
        columns = [chosen.numpy()[:, None], ids.numpy().astype("i4").view("f4"), values.numpy()]
        return None if np.isnan(columns[0]).any() else np.hstack(columns).tobytes()

    return read


def _download_top(logprobs: Tensor, tokens: Tensor, top: int, device: Device) -> list[Tensor]:
    values, ids = logprobs.topk(min(top, logprobs.shape[1]))
    return list(map(device.download, (logprobs.gather(1, tokens[:, None])[:, 0], ids, values)))


def _argmax(values: Tensor, device: Device) -> Tensor:
    """On a CPU, NumPy's is vectorized and torch's is not."""
    return values.argmax(1) if device.runs_behind else torch.from_numpy(values.numpy().argmax(1))


def _adjust(logits: Tensor, draw: Draw, device: Device) -> None:
    sampling = draw.sampling
    if sampling.logit_bias:
        biases = _floats(list(sampling.logit_bias.values()), device)
        logits[_integers(list(sampling.logit_bias), device)] += biases
    if sampling.repetition_penalty != 1:
        seen, penalty = _integers(draw.history, device), min(sampling.repetition_penalty, _LARGEST)
        values = logits[seen]
        values = torch.where(values > 0, values / penalty, values * penalty)
        logits[seen] = values.clamp(-_LARGEST, _LARGEST)
    if draw.position and (sampling.presence_penalty or sampling.frequency_penalty):
        generated, counts = np.unique(draw.history[-draw.position :], return_counts=True)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        logits[_integers(generated, device)] -= _floats(penalties, device)
    if draw.position < sampling.min_tokens:
        logits.index_fill_(0, _integers(list(sampling.stop_tokens), device), -math.inf)


def _race(logits: Tensor, draws: Sequence[Draw], device: Device) -> Tensor:
    """Each row's largest logit is zero. Filters apply in the order top_k, top_p, min_p."""
    options, vocabulary = [draw.sampling for draw in draws], logits.shape[1]
    settings = _floats([(each.temperature, each.top_p, each.min_p) for each in options], device)
    temperatures, top_p, min_p = settings.split(1, dim=1)
    top_k = [each.top_k if 0 < each.top_k < vocabulary else vocabulary for each in options]
    weights = logits.div_(temperatures).exp_()
    speeds = weights / _noise(draws, vocabulary, device)
    if any(each.min_p for each in options):
        speeds *= weights >= min_p
    if min(top_k) == vocabulary and all(each.top_p >= 1 for each in options):
        return _argmax(speeds, device)
    if device.runs_behind:
        return _win_by_sorting(speeds, weights, _integers(top_k, device)[:, None], top_p)
    return _win_by_striking(speeds, weights, top_k, top_p[:, 0])


def _win_by_sorting(speeds: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Find the least weight that each row's filters leave, without reading any result."""
    ordered = weights.sort(dim=1, descending=True).values
    least = ordered.gather(1, top_k - 1)
    sums = (ordered * (ordered >= least)).cumsum(1)
    last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True).clamp_(max=weights.shape[1] - 1)
    least = torch.maximum(least, ordered.gather(1, last) * (top_p < 1))
    return (speeds * (weights >= least)).max(dim=1).indices


def _win_by_striking(speeds: Tensor, weights: Tensor, top_k: list[int], top_p: Tensor) -> Tensor:
    """Sorting the vocabulary is slow on a CPU. Instead, a winner outside the nucleus is struck
    out, with all that are no likelier, and the race is read again. That takes a few rounds."""
    for speed, weight, count in zip(speeds, weights, top_k, strict=True):
        if count < len(weight):
            kept = weight >= weight.topk(count).values[-1]
            weight *= kept
            speed *= kept
    winners = _argmax(speeds, _HOST)
    rows = (top_p < 1).nonzero()[:, 0]
    while len(rows):
        candidates = weights[rows]
        likelier = candidates > candidates.gather(1, winners[rows, None])
        above = (candidates * likelier).sum(1)
        outside = (above > 0) & (above >= top_p[rows] * candidates.sum(1))
        rows = rows[outside]
        winners[rows] = _argmax(speeds[rows] * likelier[outside], _HOST)
    return winners


def _noise(draws: Sequence[Draw], vocabulary: int, device: Device) -> Tensor:
    digests = (
        hashlib.blake2b(f"{d.sampling.seed} {d.sample} {d.position}".encode(), digest_size=8)
        for d in draws
    )
    keys = device.upload(np.array([struct.unpack("<2i", d.digest()) for d in digests], np.int32))
    bits = torch.arange(vocabulary, dtype=torch.int32, device=device.torch_device) + keys[:, :1]
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        bits ^= (bits >> 15) & 0x1FFFF
        bits *= multiplier
        bits ^= keys[:, 1:]
    # Small noise decides whether an unlikely token wins, so keep the precision near zero.
    uniform = ((bits >> 1) & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_()


# Indexing a GPU's tensor with a list would wait for the GPU.
def _integers(values: ArrayLike, device: Device) -> Tensor:
    return device.upload(np.array(values, np.int64))


def _floats(values: ArrayLike, device: Device) -> Tensor:
    return device.upload(np.array(values, np.float32))
