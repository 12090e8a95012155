"""Says which tokens a request's grammar allows next.

That is a function of the grammar and the output so far. A row's parser starts by replaying that
output, so a KV transfer, a fork, a preemption and a retry need no care.
"""

import functools
import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from workers.protocol import Sampling
from workers.vocabulary import GrammarCompiler, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

log = logging.getLogger(__name__)

_COMPILED_GRAMMARS = 256
# Every stream waits for each mask. A usual one takes 0.05 ms, but some patterns take tens.
_FREE_S = 0.25
_PER_TOKEN_S = 0.005


@dataclass(slots=True)
class _Parse:
    request: str
    stop_tokens: frozenset[int]
    matcher: "LLMatcher"
    allowed_s: float  # how much more time its masks may take


class Grammars:
    """One thread may `compile` while another asks for masks."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        """`width` is that of the logits. A model may have more tokens than its tokenizer."""
        compiler = GrammarCompiler(vocabulary)
        self._end_token, self._width = compiler.end_token, width
        self.compile = functools.lru_cache(_COMPILED_GRAMMARS)(compiler.compile)
        self._parses: dict[int, _Parse] = {}  # by row of the batch

    def start(self, row: int, request: str, sampling: Sampling, output: list[int]) -> None:
        matcher = self.compile(sampling.grammar).deep_copy()
        matcher.consume_tokens(output)
        allowed_s = _FREE_S + _PER_TOKEN_S * len(output)
        self._parses[row] = _Parse(request, sampling.stop_tokens, matcher, allowed_s)

    def masks(self, rows: list[int], newest: list[int]) -> NDArray[np.int32]:
        """A bit for each token, after each row has taken its `newest` token, if that is not -1."""
        bits = np.zeros((len(rows), -(-self._width // 32) * 4), np.uint8)
        for row, token, allowed in zip(rows, newest, bits, strict=True):
            if token >= 0:
                self._parses[row].matcher.consume_token(token)
                self._parses[row].allowed_s += _PER_TOKEN_S
            self._fill(allowed, self._parses[row])
        return bits.view(np.int32)

    def _fill(self, allowed: NDArray[np.uint8], parse: _Parse) -> None:
        """A grammar that fails allows only a stop. The router sees that the output is cut short."""
        try:
            may_stop = self._follow(allowed, parse)
        except ValueError as error:
            log.warning("request %s: its grammar failed: %.200s", parse.request, error)
            allowed[:], may_stop = 0, True
        if may_stop:
            for token in parse.stop_tokens:
                allowed[token >> 3] |= 1 << (token & 7)
        if not allowed.any():
            allowed[:] = 0xFF  # Nothing can stop it, and some token must be sampled.

    def _follow(self, allowed: NDArray[np.uint8], parse: _Parse) -> bool:
        """Set the bits of the tokens that go on with the output. Returns whether it may end."""
        matcher, start_s = parse.matcher, time.thread_time()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(allowed)]
        parse.allowed_s -= time.thread_time() - start_s
        if parse.allowed_s < 0:
            raise ValueError("its masks take too long")
        if matcher.is_error():
            raise ValueError(matcher.stop_reason())  # Its own message may quote the output.
        allowed[: len(bits)] = bits
        if (end := self._end_token) >> 3 < len(allowed):
            allowed[end >> 3] &= 0xFF ^ (1 << (end & 7))  # It is llguidance's, not the model's.
        return matcher.is_accepting() or not allowed.any()
