"""A row table that a test fills and lengthens by itself, with no scheduler."""

from workers.kv.keys import Prefix
from workers.protocol import Request, Sampling
from workers.scheduler.sequence import Sequence


def seat(table, tokens, max_tokens=10**6):
    request = Request("r", tokens, len(tokens), Sampling(max_tokens))
    sequence = Sequence(request, Prefix(tokens.copy(), 32, b""), (0,))
    table.add(sequence)
    return sequence


def append(table, sequence, tokens):
    sequence.tokens += tokens
    table.note_tokens(sequence)
