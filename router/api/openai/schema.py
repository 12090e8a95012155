"""The bodies whose fields the test of released names lists."""

from router.api.completions.schema import Chat, Completion, Detokenize, Tokenize
from router.api.operating import Counts

__all__ = ["Chat", "Completion", "Counts", "Detokenize", "Tokenize"]
