"""Speculative decoding: adds drafts to a step, and gives its sequences the tokens that it accepts.

A draft lives beside its sequence. The target draws at each drafted position with that position's
own noise, and a drafted token joins the sequence only if it equals the draw.
"""

import itertools

from msgspec.structs import replace

from workers.cache.manager import KVCacheManager
from workers.engine.cost import CostModel
from workers.engine.draft_lengths import DraftLengths
from workers.engine.sequence import Sequence, Step
from workers.engine.steps import Sampled, verdicts
from workers.protocol import NO_TOKEN, Token
from workers.settings import LONGEST_DRAFT, Speculation
from workers.speculation.guessers import ModelGuesser


class Speculator:
    def __init__(
        self, settings: Speculation, cache: KVCacheManager, costs: CostModel, max_num_tokens: int
    ) -> None:
        self.draft_tokens = self.accepted_tokens = 0
        # A recurrent state cannot be rolled back, so it keeps no drafted token. Those that were
        # accepted run again, at the start of the next step.
        self.replays = bool(cache.count(recurrent=True)[0])
        self.lengths = DraftLengths(settings, costs, self.replays)
        self._cache, self._has_model, self._max_num_tokens = (
            cache,
            settings.has_model,
            max_num_tokens,
        )

    def add_drafts(self, step: Step) -> None:
        """Drafts get only the tokens and blocks that are left over, and none beside a prefill."""
        forward, lengths = step.forward, [0] * len(step.sequences)
        if max(forward.counts) <= LONGEST_DRAFT + 1 and all(map(_is_stream, step.sequences)):
            lengths = self.lengths.plan(step.sequences, self._max_num_tokens - len(forward.tokens))
        # The next step's draft needs this step's tokens.
        step.runs_ahead = not any(lengths)
        for span, length in enumerate(lengths if self._has_model or any(lengths) else ()):
            self._add_draft(step, span, length)
        ends = list(itertools.accumulate(forward.counts)) if forward.drafts else []
        for span, draft in reversed(forward.drafts.items()):
            forward.tokens[ends[span] : ends[span]] = draft
            forward.counts[span] += len(draft)

    def accept(self, step: Step, result: Sampled, reported: list[Token]) -> Sampled:
        """Report the accepted tokens. What is left is the result of a step with no drafts."""
        assert step.sample is not None
        lasts, logprobs, failures = [], result.logprobs, result.failures
        outcomes = verdicts(step.forward, step.sample, result.tokens)
        for span, (first, accepted) in zip(step.sample.spans, outcomes, strict=True):
            lasts.append(first + accepted)
            if (sequence := step.sequences[span]).is_finished:
                continue
            self.draft_tokens += len(step.forward.drafts.get(span, ()))
            self.accepted_tokens += accepted
            self.lengths.earn(accepted / len(step.sequences))
            for at in range(first, first + accepted):
                where = sequence.request.id, sequence.samples[0], sequence.position
                reported.append(Token(*where, result.tokens[at], None, logprobs.get(at)))
                sequence.tokens.append(result.tokens[at])
            if accepted and not self.replays:
                sequence.scheduled += accepted
                self._cache.commit(step.leases[span], sequence.scheduled)
        return replace(
            result,
            tokens=[result.tokens[at] for at in lasts],
            logprobs={index: logprobs[at] for index, at in enumerate(lasts) if at in logprobs},
            failures={index: failures[at] for index, at in enumerate(lasts) if at in failures},
        )

    def offer(self, sequence: Sequence, draft: list[int]) -> None:
        """A draft model has guessed what follows the sequence's tokens."""
        if isinstance(guesser := self.lengths.guesser(sequence), ModelGuesser):
            guesser.offer(draft)

    def _add_draft(self, step: Step, span: int, length: int) -> None:
        sequence, lease = step.sequences[span], step.leases[span]
        if (end := sequence.scheduled) < len(sequence.tokens):
            step.following[span] = sequence.tokens[end]
            return
        if len(sequence.samples) > 1:  # Its forks would share the blocks that it took for a draft.
            return
        draft = self._guess(sequence, length) if length and sequence.pending is None else []
        # One token costs a draft model little, and lets the step after a prefill check a draft.
        is_due = self.lengths.is_probing or not _is_stream(sequence)
        wanted = len(draft) + self._has_model * max(length, is_due)
        if (stop := min(end + wanted, sequence.max_length)) > lease.room:
            sizes = list(map(len, lease.block_tables))
            stop = min(self._cache.extend(lease, end, stop), lease.room)
            step.note_new_blocks(sequence, sizes)
        if draft := draft[: max(0, stop - end)]:
            step.forward.drafts[span] = draft
        if self._has_model and stop > end + len(draft):
            step.lookahead[span] = stop - end - len(draft)

    def _guess(self, sequence: Sequence, most: int) -> list[int]:
        """No drafted token can end the answer, or lies past where `min_tokens` lifts its ban."""
        sampling = sequence.request.sampling
        if sequence.position < sampling.min_tokens:
            most = min(most, sampling.min_tokens - 1 - sequence.position)
        draft, stops = self.lengths.guesser(sequence).guess(most), sampling.rules.stop_tokens
        return list(itertools.takewhile(lambda t: t != NO_TOKEN and t not in stops, draft))


def _is_stream(sequence: Sequence) -> bool:
    """Of a sequence in the step that is being scheduled: whether its span only decodes."""
    has_begun = sequence.scheduled > sequence.request.prompt_tokens
    return has_begun and sequence.outbound is None and sequence.scheduled >= len(sequence.tokens)
