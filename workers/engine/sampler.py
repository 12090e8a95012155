"""Draws tokens from logits.

Each token's weight is divided by exponential noise, and the largest wins. The noise is a hash of
(seed, sample, position, token), so any worker draws the same token in any batch. Unlike a walk
along the cumulative distribution, the race changes its winner only in a near tie, so it
shrugs off rounding.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from workers.engine.grammar import Mask
from workers.engine.steps import Draw
from workers.protocol import Score

# Below this, dividing by the temperature overflows, and the draw is greedy anyway.
_COLDEST = 1e-5
_LARGEST = 1e30


def sample(
    logits: Tensor, draws: Sequence[Draw], mask: Mask | None = None
) -> tuple[Tensor, list[Score | None]]:
    """Pick a token from each row, and score those that ask for it. `logits` is overwritten."""
    scores: list[Score | None] = [None] * len(draws)
    rows = [row for row, each in enumerate(draws) if each.sampling.logprobs is not None]
    if not rows:
        return choose(logits, draws, mask), scores
    logprobs = logits[rows].log_softmax(1)
    tokens = choose(logits, draws, mask)
    counts = [draws[row].sampling.logprobs or 0 for row in rows]
    for row, described in zip(rows, score(logprobs, tokens[rows], counts), strict=True):
        scores[row] = described
    return tokens, scores


def choose(logits: Tensor, draws: Sequence[Draw], mask: Mask | None = None) -> Tensor:
    """Pick a token from each row. `logits` is overwritten."""
    for row, draw in zip(logits, draws, strict=True):
        _adjust(row, draw)
    if mask is not None:
        mask.apply(logits)
    warm = [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]
    best, tokens = logits.max(dim=1)
    if warm:
        tokens[warm] = _race(logits[warm] - best[warm, None], [draws[row] for row in warm])
    return tokens


def score(logprobs: Tensor, tokens: Tensor, alternatives: Sequence[int]) -> list[Score]:
    """Describe one token of each row, with as many alternatives as that row asks for."""
    chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    values, ids = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    return [
        Score(logprob, list(zip(top_ids[:count], top[:count], strict=True)))
        for logprob, top_ids, top, count in zip(
            chosen, ids.tolist(), values.tolist(), alternatives, strict=True
        )
    ]


def _adjust(logits: Tensor, draw: Draw) -> None:
    sampling = draw.sampling
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if sampling.repetition_penalty != 1:
        seen, penalty = torch.tensor(draw.history), min(sampling.repetition_penalty, _LARGEST)
        values = logits[seen]
        values = torch.where(values > 0, values / penalty, values * penalty)
        logits[seen] = values.clamp(-_LARGEST, _LARGEST)
    if draw.position and (sampling.presence_penalty or sampling.frequency_penalty):
        written, counts = torch.tensor(draw.history[-draw.position :]).unique(return_counts=True)
        logits[written] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if draw.position < sampling.min_tokens:
        logits[list(sampling.stop_tokens)] = -math.inf


def _race(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each row's largest logit is zero. Filters apply in the order top_k, top_p, min_p."""
    settings = torch.tensor([(d.sampling.temperature, d.sampling.top_p) for d in draws])
    weights = logits.div_(settings[:, :1]).exp_()
    for row, draw in zip(weights, draws, strict=True):
        if 0 < draw.sampling.top_k < len(row):
            row *= row >= row.topk(draw.sampling.top_k).values[-1]
    speeds = weights / _noise(draws, weights.shape[1])
    if any(draw.sampling.min_p for draw in draws):
        speeds *= weights >= torch.tensor([[draw.sampling.min_p] for draw in draws])
    winners = speeds.max(dim=1).indices
    # Sorting the vocabulary is slow. Instead, a winner outside the nucleus is struck out, with
    # all that are no likelier, and the race is read again. That takes a few rounds at most.
    rows = (settings[:, 1] < 1).nonzero()[:, 0]
    while len(rows):
        candidates = weights[rows]
        likelier = candidates > candidates.gather(1, winners[rows, None])
        above = (candidates * likelier).sum(1)
        outside = (above > 0) & (above >= settings[rows, 1] * candidates.sum(1))
        rows = rows[outside]
        winners[rows] = (speeds[rows] * likelier[outside]).max(dim=1).indices
    return winners


def _noise(draws: Sequence[Draw], vocabulary: int) -> Tensor:
    digests = (
        hashlib.blake2b(f"{d.sampling.seed} {d.sample} {d.position}".encode(), digest_size=8)
        for d in draws
    )
    keys = torch.tensor([struct.unpack("<2i", d.digest()) for d in digests], dtype=torch.int32)
    bits = torch.arange(vocabulary, dtype=torch.int32) + keys[:, :1]
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        bits ^= (bits >> 15) & 0x1FFFF
        bits *= multiplier
        bits ^= keys[:, 1:]
    # Small noise decides whether an unlikely token wins, so keep the precision near zero.
    uniform = ((bits >> 1) & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_()
