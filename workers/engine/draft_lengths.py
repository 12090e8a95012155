"""Chooses each step's draft lengths: those that give the most tokens a second, be they zero."""

import itertools
from dataclasses import dataclass
from operator import itemgetter

from workers.engine.cost import CostModel
from workers.engine.sequence import Sequence
from workers.engine.steps import Forward
from workers.settings import Speculation
from workers.speculation.guessers import Guesser, ModelGuesser, NGramGuesser

_LEAST_GAIN = 1.03  # A step that drafts cannot overlap with the next, so it must gain this much.
_FULL = 0.6  # A batch is full once this share of its step's time grows with its tokens.
_PLAIN_EVERY = 64  # steps, so that the cost model stays true and a draft model is scored
# Until a kind of step has been timed, we hope that each token and each pass of a draft model add
# only so much to a plain step. A time is forgotten, and so tried again, after so many steps.
_HOPED_TOKEN, _HOPED_PASS, _FORGOTTEN_STEPS = 0.02, 0.05, 512
_MEMORY_STEPS = 8
# Such tries are paid for, in plain steps, from what drafts have won and from a share of every step.
_ALLOWANCE, _FIRST_CREDIT, _MOST_CREDIT = 0.01, 1.0, 16.0
_INDEXED_TOKENS = 1 << 15  # of new streams in one step, which waits for it

_Offer = tuple[float, int, int]  # a draft token: minus its chance, its depth, and its stream
_Kind = tuple[int, int, int]  # a step's streams, its further tokens, and a draft model's passes


@dataclass(slots=True)
class _Slowdown:
    value: float  # against the cost model's plain step
    last_step: int
    steps: int = 1


class DraftLengths:
    def __init__(self, settings: Speculation, costs: CostModel, replays: bool) -> None:
        """With `replays`, accepted tokens run again in the next step, for a recurrent state."""
        self._has_model, self._replays = settings.has_model, replays
        self._most, self._costs = settings.max_draft_len, costs
        # A drafter knows no grammar, so what it gets wrong under one says little of other requests.
        kind = ModelGuesser if self._has_model else NGramGuesser
        self._new_guessers = {is_masked: kind.factory() for is_masked in (False, True)}
        self._slowdowns: dict[_Kind, _Slowdown] = {}
        self._steps, self._pass_share, self._credit = 0, _HOPED_PASS, _FIRST_CREDIT
        self._passes_timed = 0

    def plan(self, streams: list[Sequence], spare_tokens: int) -> list[int]:
        """A draft length for each of the streams that make up a step."""
        count, context, cost = len(streams), sum([s.scheduled for s in streams]), self._costs.cost
        lengths, plain_s = [0] * count, cost.step_s(count, context)
        if not (self._costs.decode_step_s and plain_s) or self.is_probing:
            return lengths
        token_share = (cost.token_s + cost.pair_s * context / count) / plain_s
        if count > 1 and count * token_share > _FULL:
            return lengths
        offers, room = list[_Offer](), _INDEXED_TOKENS
        for index, sequence in enumerate(streams):
            if sequence.guesser or room > 0:
                room -= 0 if sequence.guesser else len(sequence.tokens)
                chances = enumerate(self._chances(sequence), 1)
                offers += [(-chance, depth, index) for depth, chance in chances]
        # Every further depth costs a draft model a pass, so even lengths may beat the likeliest.
        orders = [sorted(offers), *[sorted(offers, key=itemgetter(1, 0))] * self._has_model]
        slowest = self._costs.slowest_step_s(plain_s) / plain_s
        plans = (self._best(order[:spare_tokens], count, token_share, slowest) for order in orders)
        for _, depth, index in max(plans, key=itemgetter(0))[1]:
            lengths[index] = depth
        return lengths

    def _best(
        self, offers: list[_Offer], streams: int, token_share: float, slowest: float
    ) -> tuple[float, list[_Offer]]:
        """The leading offers that gain most over a plain step, and that gain."""
        best, best_gain, slowdown, accepted, passes = 0, _LEAST_GAIN, 1.0, 0.0, 0
        for taken, (chance, depth, _) in enumerate(offers, 1):
            accepted, is_deeper = accepted - chance, self._has_model and depth > passes
            passes += is_deeper
            timed = self._timed(streams, taken + round(accepted) * self._replays, passes)
            hoped = max(token_share / 2, _HOPED_TOKEN / streams)
            hoped += self._pass_share * (is_deeper and depth > 1)  # The first pass runs anyway.
            slowdown = timed.value if timed else slowdown + hoped
            gain = (1 + accepted / streams) / slowdown
            if (timed or self._credit > 0) and slowdown <= slowest and gain > best_gain:
                best, best_gain = taken, gain
        return best_gain, offers[:best]

    @property
    def is_probing(self) -> bool:
        return self._steps % _PLAIN_EVERY == _PLAIN_EVERY - 1

    def observe(self, step: Forward, passes: int, took_s: float) -> bool:
        """Returns whether the step speculated, and so says nothing of a plain one's cost."""
        speculated = self._costs.decode_step_s and (step.drafts or passes > 1)
        # A probe goes on until it has had a step that only decodes.
        self._steps += bool(speculated or not self.is_probing or len(step.tokens) == len(step.rows))
        self.earn(_ALLOWANCE)
        if not speculated:
            return False
        count = len(step.rows)
        step_s, context = self._costs.cost.step_s, sum(step.starts)
        slowdown, kind = took_s / step_s(count, context), (count, len(step.tokens) - count, passes)
        self.earn(1 - min(slowdown, _MOST_CREDIT / 2))
        if passes > 1:
            share = (slowdown - step_s(len(step.tokens), context) / step_s(count, context)) / (
                passes - 1
            )
            self._passes_timed = min(self._passes_timed + 1, _MEMORY_STEPS)
            self._pass_share += (min(max(share, 0), 1) - self._pass_share) / self._passes_timed
        if known := self._timed(*kind):
            known.steps, known.last_step = min(known.steps + 1, _MEMORY_STEPS), self._steps
            known.value += (min(slowdown, 2 * known.value) - known.value) / known.steps
        elif took_s > 0:
            self._slowdowns[_rounded(*kind)] = _Slowdown(slowdown, self._steps)
        return True

    def earn(self, steps: float) -> None:
        """An accepted token for each stream is worth one plain step."""
        self._credit = min(self._credit + steps, _MOST_CREDIT)

    def _timed(self, streams: int, tokens: int, passes: int) -> _Slowdown | None:
        """A kind that was timed only once or twice may have been unlucky, and is forgotten soon."""
        known = self._slowdowns.get(_rounded(streams, tokens, passes))
        life = _FORGOTTEN_STEPS * known.steps // _MEMORY_STEPS if known else 0
        return known if known and self._steps - known.last_step < life else None

    def _chances(self, sequence: Sequence) -> list[float]:
        """That it accepts at least one token, two, and so on."""
        most = min(self._most, sequence.max_length - len(sequence.tokens) - 1)
        return list(itertools.accumulate(self.guesser(sequence).chances(most), float.__mul__))

    def guesser(self, sequence: Sequence) -> Guesser:
        if sequence.guesser is None:
            new = self._new_guessers[sequence.request.sampling.rules.is_masked]
            sequence.guesser = new(sequence.tokens, sequence.max_length)
        return sequence.guesser


def _rounded(streams: int, tokens: int, passes: int) -> _Kind:
    def leading(number: int, bits: int) -> int:
        dropped = max(0, number.bit_length() - bits)
        return number >> dropped << dropped

    return leading(streams, 2), leading(tokens, 3), passes
