"""Says which tokens a request's grammar, allowlist and bad words allow next.

That is a function of the request and its output so far. A row starts by replaying that output, so
a KV transfer, a fork, a preemption and a retry need no care.

A mask is never widened to let a request go on. If no token is left, or the grammar cannot be
followed, `Unsatisfiable` is raised and the request fails.
"""

import copy
import functools
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from workers.protocol import Finish, TokenRules
from workers.runner.bad_words import BadWords, TokenIndex
from workers.vocabulary import GrammarCompiler, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_COMPILED_GRAMMARS = 256
# Every stream waits for each mask. A usual one takes 0.05 ms, but some patterns take tens.
_FREE_S = 0.25
_PER_TOKEN_S = 0.005

Mask = NDArray[np.uint8]  # a bit for each token


class Unsatisfiable(Exception):
    def __init__(self, finish: Finish) -> None:
        super().__init__(finish)
        self.finish = finish


class SharedGrammar:
    """A compiled grammar, from which each row takes a matcher.

    llguidance's matchers share the lexer states that any of them has built, up to a limit. After
    that all of them fail, so a grammar can wear out through other requests' use.
    """

    def __init__(self, compiler: GrammarCompiler, text: str) -> None:
        self._compile = functools.partial(compiler.compile, text)
        self._matcher = self._compile()
        self.renewals = 0

    def new_matcher(self) -> "LLMatcher":
        return self._matcher.deep_copy()

    def renew(self, seen_renewals: int) -> None:
        """Compile it again, unless another row has done so since the caller took its matcher."""
        if seen_renewals == self.renewals:
            self._matcher = self._compile()
            self.renewals += 1


@dataclass(frozen=True, slots=True)
class CompiledRules:
    """What all the rows with the same `TokenRules` share."""

    listed: Mask  # the tokens of the allowlist, less those that hold a whole bad word
    stops: Mask
    unwritable: Mask  # the tokens that a grammar must not take for a part of its text
    grammar: SharedGrammar | None
    bad_words: BadWords | None


class RulesCompiler:
    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        """`width` is that of the logits. A model may have more tokens than its tokenizer."""
        self._vocabulary = vocabulary
        self._width = width
        self._grammars = GrammarCompiler(vocabulary)
        self._index = TokenIndex(vocabulary)
        self._grammar = functools.lru_cache(_COMPILED_GRAMMARS)(self._new_grammar)

    def compile(self, rules: TokenRules, salt: bytes = b"") -> CompiledRules:
        listed = np.full(self._width, not rules.allowed_tokens)
        listed[rules.allowed_tokens] = True
        bad_words = BadWords(rules.bad_words, self._index) if rules.bad_words else None
        if bad_words:
            listed[self._within_width(bad_words.always_banned)] = False
        # llguidance has an end token of its own. And if the tokenizer does not call the model's
        # EOS special, a grammar would allow it as text, in the middle of the answer.
        unwritable = [self._grammars.end_token, *rules.eos_tokens - self._vocabulary.special]
        return CompiledRules(
            listed=_packed(listed),
            stops=self._mask_of(list(rules.stop_tokens)),
            unwritable=self._mask_of(unwritable),
            grammar=self._grammar(rules.grammar, salt) if rules.grammar else None,
            bad_words=bad_words,
        )

    def _new_grammar(self, text: str, salt: bytes) -> SharedGrammar:
        """The salt keeps tenants apart in the cache, since a hit shows in a request's TTFT."""
        return SharedGrammar(self._grammars, text)

    def _mask_of(self, tokens: list[int]) -> Mask:
        flags = np.zeros(self._width, bool)
        flags[self._within_width(np.array(tokens, np.int32))] = True
        return _packed(flags)

    def _within_width(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        return tokens[tokens < self._width]


class MaskedOutput:
    """Follows one row's output."""

    def __init__(self, rules: CompiledRules, min_tokens: int, output: list[int]) -> None:
        self._rules = rules
        self._min_tokens = min_tokens
        self._parse = _Parse(rules.grammar) if rules.grammar else None
        self._begun_words: frozenset[bytes] = frozenset()
        self._length = 0
        self._allowance = _Allowance(_FREE_S + _PER_TOKEN_S * len(output))
        self.extend(output)

    def extend(self, tokens: list[int]) -> None:
        self._length += len(tokens)
        if self._parse:
            self._parse.extend(tokens)
        if bad_words := self._rules.bad_words:
            for token in tokens:
                self._begun_words = bad_words.advance(self._begun_words, token)

    def fork(self) -> "MaskedOutput":
        """A copy to follow a draft with. Its masks' time is charged to the same allowance."""
        twin = copy.copy(self)
        twin._parse = self._parse.fork() if self._parse else None
        return twin

    def mask(self) -> Mask:
        """The tokens that may come next. There is at least one."""
        rules = self._rules
        start_s = time.thread_time()
        allowed = rules.listed.copy()
        if rules.bad_words:
            for beginning in self._begun_words:
                _forbid(allowed, rules.bad_words.completing(beginning))
        if self._parse:
            allowed &= self._parse.mask(len(allowed)) & ~rules.unwritable
            if self._parse.is_complete:
                allowed |= rules.stops  # A complete answer may end, whatever the lists say.
        if self._length < self._min_tokens:
            allowed &= ~rules.stops
        self._allowance.spend(time.thread_time() - start_s)
        if not allowed.any():
            raise Unsatisfiable(Finish.NO_TOKEN_LEFT)
        return allowed


class _Parse:
    """One row's place in a grammar."""

    def __init__(self, grammar: SharedGrammar) -> None:
        self._grammar = grammar
        self._output: list[int] = []
        self._has_failed_before = False
        self._replay()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def extend(self, tokens: list[int]) -> None:
        self._output += tokens
        self._matcher.consume_tokens(tokens)

    def fork(self) -> "_Parse":
        twin = copy.copy(self)
        twin._output = self._output.copy()
        twin._matcher = self._matcher.deep_copy()
        return twin

    def mask(self, size: int) -> Mask:
        bits = self._matcher.compute_bitmask()
        while self._matcher.is_error():
            # Others may have worn the grammar out, so the row gets one more try, with a new one.
            self._grammar.renew(self._seen_renewals)
            if self._has_failed_before:
                raise Unsatisfiable(Finish.TOO_COMPLEX)
            self._has_failed_before = True
            self._replay()
            bits = self._matcher.compute_bitmask()
        return np.frombuffer(bits[:size].ljust(size, b"\0"), np.uint8)

    def _replay(self) -> None:
        self._seen_renewals = self._grammar.renewals
        self._matcher = self._grammar.new_matcher()
        self._matcher.consume_tokens(self._output)


@dataclass(slots=True)
class _Allowance:
    """How much more time a row's masks may take."""

    left_s: float

    def spend(self, took_s: float) -> None:
        self.left_s += _PER_TOKEN_S - took_s
        if self.left_s < 0:
            raise Unsatisfiable(Finish.TOO_COMPLEX)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _packed(flags: NDArray[np.bool_]) -> Mask:
    """The sampling kernel reads whole 32-bit words."""
    return np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little")


def _forbid(mask: Mask, tokens: NDArray[np.int32]) -> None:
    if len(tokens):
        flags = np.zeros(8 * len(mask), bool)
        flags[tokens[tokens < len(flags)]] = True
        mask &= ~_packed(flags)
