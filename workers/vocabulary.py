"""What each token spells. The router reads it once, so all grammars see the same tokens."""

from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from llguidance import LLMatcher

# With forcing, every mask tokenizes all the text that must come next, however long that is.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# llguidance's prefix for a token that no text matches. It is never part of UTF-8.
_SPECIAL = b"\xff"


class Vocabulary(Struct, frozen=True):
    tokens: list[bytes]
    special: frozenset[int]
    marks: frozenset[int] = frozenset()  # of thinking and tool calls, special or not


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        """This holds the GIL for up to a second, so make it before serving."""
        from llguidance import LLTokenizer, TokenizerWrapper

        self.end_token = len(vocabulary.tokens)  # llguidance needs one. Requests name their own.
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Spelling(vocabulary)))

    def compile(self, grammar: str) -> "LLMatcher":
        """`grammar` is in llguidance's Lark syntax. Other threads run meanwhile."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, _OPTIONS + grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first is the slowest, and copies share what it builds.
        return matcher


class _Spelling:
    """A vocabulary in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = len(vocabulary.tokens)
        self.tokens = [
            _SPECIAL + text if token in vocabulary.special else b"" if _SPECIAL in text else text
            for token, text in enumerate(vocabulary.tokens)
        ] + [_SPECIAL + b"<end>"]

    def __call__(self, text: bytes) -> list[int]:
        return []  # It would tokenize only text that a grammar forces, and we turn forcing off.
