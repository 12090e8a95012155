"""Says which tokens a request's grammar allows next.

That is a function of the grammar and the output so far. A parser is kept only to save replaying
the output, so a KV transfer, a fork, a preemption and a retry need no care.
"""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.engine.steps import Draw
from workers.vocabulary import GrammarCompiler, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

log = logging.getLogger(__name__)

_COMPILED_GRAMMARS = 256
# We are not told when a sequence ends, so its parser is dropped after this many steps without it.
_IDLE_STEPS = 16
# Every stream waits for each mask. A usual one takes 0.05 ms, but some patterns take tens.
_FREE_S = 0.25
_PER_TOKEN_S = 0.005


@dataclass(frozen=True, slots=True)
class Mask:
    """For each constrained row of a step, one bit a token."""

    rows: Tensor
    bits: Tensor

    def apply(self, logits: Tensor) -> None:
        table = _bias_by_byte(logits.device, logits.dtype)
        bias = torch.embedding(table, self.bits.int()).flatten(1)
        logits.index_add_(0, self.rows, bias[:, : logits.shape[1]])


@dataclass(slots=True)
class _Parse:
    grammar: str
    matcher: "LLMatcher"
    output: list[int] = field(default_factory=list)
    step: int = 0
    spent_s: float = 0.0


class Grammars:
    """One thread may `compile` while another asks for masks."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        """`width` is that of the logits. A model may have more tokens than its tokenizer."""
        compiler = GrammarCompiler(vocabulary)
        self._end_token, self._width = compiler.end_token, width
        self.compile = functools.lru_cache(_COMPILED_GRAMMARS)(compiler.compile)
        self._parses: dict[tuple[str, int], _Parse] = {}
        self._step = 0

    def mask(self, draws: Sequence[Draw]) -> Mask | None:
        """It reads no logits, so a device can be computing them meanwhile."""
        self._step += 1
        oldest = self._step - _IDLE_STEPS
        self._parses = {key: p for key, p in self._parses.items() if p.step >= oldest}
        rows = [row for row, draw in enumerate(draws) if draw.sampling.grammar]
        if not rows:
            return None
        bits = np.zeros((len(rows), -(-self._width // 8)), np.uint8)
        for row, allowed in zip(rows, bits, strict=True):
            self._fill(allowed, draws[row])
        return Mask(torch.tensor(rows), torch.from_numpy(bits))

    def _fill(self, allowed: NDArray[np.uint8], draw: Draw) -> None:
        """A grammar that fails allows only a stop. The router sees that the output is cut short."""
        try:
            may_stop = self._follow(allowed, draw)
        except ValueError as error:
            log.warning("request %s: its grammar failed: %.200s", draw.request, error)
            allowed[:], may_stop = 0, True
        if may_stop:
            for token in draw.sampling.stop_tokens:
                allowed[token >> 3] |= 1 << (token & 7)
        if not allowed.any():
            allowed[:] = 0xFF  # Nothing can stop it, and some token must be sampled.

    def _follow(self, allowed: NDArray[np.uint8], draw: Draw) -> bool:
        """Set the bits of the tokens that go on with the output. Returns whether it may end."""
        parse = self._advance(draw)
        matcher, start_s = parse.matcher, time.thread_time()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(allowed)]
        parse.spent_s += time.thread_time() - start_s
        if parse.spent_s > _FREE_S + _PER_TOKEN_S * draw.position:
            raise ValueError("its masks take too long")
        if matcher.is_error():
            raise ValueError(matcher.stop_reason())  # Its own message may quote the output.
        allowed[: len(bits)] = bits
        complete = matcher.is_accepting()
        if (end := self._end_token) >> 3 < len(allowed):
            allowed[end >> 3] &= 0xFF ^ (1 << (end & 7))  # It is llguidance's, not the model's.
        return complete or not allowed.any()

    def _advance(self, draw: Draw) -> _Parse:
        grammar, key = draw.sampling.grammar, (draw.request, draw.sample)
        assert grammar is not None
        output = draw.history[len(draw.history) - draw.position :]
        parse = self._parses.get(key)
        if parse is None or parse.grammar != grammar or parse.output != output[: len(parse.output)]:
            parse = self._parses[key] = _Parse(grammar, self.compile(grammar).deep_copy())
        parse.matcher.consume_tokens(output[len(parse.output) :])
        parse.output, parse.step = output, self._step
        return parse


@functools.cache
def _bias_by_byte(device: torch.device, dtype: torch.dtype) -> Tensor:
    """What each value of a mask's byte adds to its eight logits: zero or minus infinity."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return bits.to(device, dtype).log()
