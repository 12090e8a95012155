"""A step's outputs: which tokens to draw from it, and what becomes of them.

Nearly all draws are in the middle of a stream, and are settled together, as arrays. The others are
settled one by one: first tokens, last tokens, failures, and tokens for another worker.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from workers.kv.manager import KVCacheManager
from workers.protocol import NO_TOKEN, Finish, StreamTokens, Token
from workers.scheduler.requests import Requests
from workers.scheduler.rows import NOT_PENDING
from workers.scheduler.sequence import Sequence
from workers.scheduler.step import Step
from workers.steps import Ints, PromptTargets, Sample, Sampled, ints


@dataclass(slots=True)
class StepOutput:
    """Report `tokens` before `midway`, since a sequence may have some in each."""

    tokens: list[Token] = field(default_factory=list)
    # By router: tokens that neither begin nor end an answer.
    midway: dict[str, StreamTokens] = field(default_factory=dict)
    # Each outbound sequence of the step. If its prefill has ended, it comes with its tokens.
    outbound: dict[Sequence, list[Token]] = field(default_factory=dict)


class Outputs:
    def __init__(self, requests: Requests, cache: KVCacheManager) -> None:
        self._requests = requests
        self._table = requests.table
        self._cache = cache

    def plan_draws(self, step: Step, runs_ahead: bool) -> Sample:
        """What to sample from a step. All the tokens that fed it must be known by now.

        With `runs_ahead`, the next step may take these draws before the host has seen them.
        """
        table = self._table
        is_stream = table.is_stream[step.rows] & (table.occupant[step.rows] == step.occupants)
        reaches_its_end = step.stops == table.length[step.rows]
        step.stream_spans = (is_stream & reaches_its_end).nonzero()[0]
        step.other_spans = (~is_stream).nonzero()[0].tolist()

        rows = step.rows[step.stream_spans]
        if runs_ahead:
            draws = (table.length[rows] + 1 < table.max_length[rows]).nonzero()[0]
            table.pending[rows[draws]] = draws
        sample = Sample(step.stream_spans, table.sample[rows], table.last_token[rows])
        return self._with_other_draws(step, sample, runs_ahead) if step.other_spans else sample

    def settle(self, step: Step, result: Sampled, now: float) -> StepOutput:
        """Give the step's sequences their tokens, and end those that are finished."""
        assert step.sample is not None
        for prompt, packed in zip(step.sample.prompt_targets, result.prompt_logprobs, strict=True):
            step.sequences[prompt.span].prompt_logprobs.append(packed)
        self._commit_blocks(step)

        output = StepOutput()
        for span in step.other_spans:
            sequence = step.sequences[span]
            if sequence.outbound is not None and not sequence.is_finished:
                output.outbound[sequence] = []
        draws = self._settle_midway(step, result, output)
        draws += range(len(step.stream_spans), len(result.tokens))
        if draws:
            self._settle_one_by_one(step, result, draws, output, now)
        return output

    def _with_other_draws(self, step: Step, streams: Sample, runs_ahead: bool) -> Sample:
        """Add what the spans that are no stream's need: first tokens, and prompt logprobs."""
        spans: list[int] = []
        samples: list[int] = []
        last_tokens: list[int] = []
        prompt_targets = []
        for span in step.other_spans:
            sequence = step.sequences[span]
            if sequence.is_finished:
                continue
            tokens = sequence.tokens
            stop = step.stops.item(span)
            if sequence.needs_prompt_logprobs:
                targets = tokens[step.forward.starts.item(span) + 1 : stop + 1]
                alternatives = sequence.request.sampling.logprobs or 0
                prompt_targets.append(PromptTargets(span, targets, alternatives))
            if stop < len(tokens):
                continue
            becomes_a_stream = sequence.outbound is None and len(sequence.samples) == 1
            if runs_ahead and becomes_a_stream and len(tokens) + 1 < sequence.max_length:
                self._table.pending[step.rows[span]] = len(streams.spans) + len(spans)
            for number in sequence.samples:
                spans.append(span)
                samples.append(number)
                last_tokens.append(tokens[-1])
        return Sample(
            spans=np.concatenate([streams.spans, ints(spans)]),
            samples=np.concatenate([streams.samples, ints(samples)]),
            last_tokens=np.concatenate([streams.last_tokens, ints(last_tokens)]),
            prompt_targets=prompt_targets,
        )

    def _commit_blocks(self, step: Step) -> None:
        """Tell the KV cache what is computed. Of a stream it needs to hear only at an edge."""
        is_due = step.stops >= self._table.next_edge[step.rows]
        if step.other_spans:
            is_due[step.other_spans] = True
        for span in is_due.nonzero()[0].tolist():
            sequence = step.sequences[span]
            if not sequence.is_finished:
                assert sequence.lease is not None
                self._cache.commit(sequence.lease, step.stops.item(span))
                self._table.note_lease(sequence)

    def _settle_midway(self, step: Step, result: Sampled, output: StepOutput) -> list[int]:
        """Settle the streams that simply go on. Returns the other streams' draws."""
        table = self._table
        spans = step.stream_spans
        if not len(spans):
            return []
        rows = step.rows[spans]
        tokens = result.tokens[: len(spans)]
        goes_on = ~table.are_stop_tokens(rows, tokens)
        goes_on &= tokens != NO_TOKEN
        lengths = table.length[rows]
        goes_on &= lengths + 1 < table.max_length[rows]
        goes_on &= table.occupant[rows] == step.occupants[spans]

        draws = goes_on.nonzero()[0]
        others: list[int] = []
        if len(draws) < len(spans):
            others = (~goes_on).nonzero()[0].tolist()
            rows = rows[draws]
            tokens = tokens[draws]
            lengths = lengths[draws]
        output.midway = self._by_router(rows, tokens, draws, result)

        # A deque of no length only runs the appends, with no Python loop.
        deque(map(list.append, table.tokens[rows].tolist(), tokens.tolist()), maxlen=0)
        table.length[rows] = lengths + 1
        table.last_token[rows] = tokens
        table.pending[rows] = NOT_PENDING
        return others

    def _by_router(
        self, rows: Ints, tokens: Ints, draws: Ints, result: Sampled
    ) -> dict[str, StreamTokens]:
        names = self._table.rows_by_router
        if len(names) == 1 and len(rows):
            return dict.fromkeys(names, self._describe_streams(rows, tokens, draws, result))
        routers = self._table.router[rows]
        by_router = {}
        for name in names:
            own = (routers == name).nonzero()[0]
            if len(own):
                by_router[name] = self._describe_streams(rows[own], tokens[own], draws[own], result)
        return by_router

    def _describe_streams(
        self, rows: Ints, tokens: Ints, draws: Ints, result: Sampled
    ) -> StreamTokens:
        table = self._table
        return StreamTokens(
            requests=table.request_id[rows].tolist(),
            samples=table.sample[rows].tolist(),
            positions=(table.length - table.prompt_tokens)[rows].tolist(),
            tokens=tokens.tolist(),
            logprobs=list(map(result.logprobs.get, draws.tolist())) if result.logprobs else [],
        )

    def _settle_one_by_one(
        self, step: Step, result: Sampled, draws: list[int], output: StepOutput, now: float
    ) -> None:
        assert step.sample is not None
        to_advance: dict[Sequence, list[Token]] = {}
        for draw in draws:
            sequence = step.sequences[step.sample.spans[draw]]
            if sequence.is_finished:
                continue
            self._table.pending[sequence.row] = NOT_PENDING
            token = _describe(sequence, step.sample.samples.item(draw), result, draw, now)
            output.tokens.append(token)
            if sequence.outbound is None:
                to_advance.setdefault(sequence, []).append(token)
            else:
                output.outbound[sequence].append(token)
        for sequence, tokens in to_advance.items():
            self._requests.advance(sequence, tokens)


def _describe(sequence: Sequence, sample: int, result: Sampled, draw: int, now: float) -> Token:
    """The report of a token that was drawn to come next."""
    token = result.tokens.item(draw)
    prompt_logprobs = None
    if sequence.needs_prompt_logprobs:
        prompt_logprobs = b"".join(filter(None, sequence.prompt_logprobs))
    return Token(
        request=sequence.request.id,
        sample=sample,
        position=sequence.generated,
        token=token,
        finish=result.failures.get(draw) or _finish(sequence, token),
        logprobs=result.logprobs.get(draw),
        cached_tokens=0 if sequence.has_begun else sequence.cached_tokens,
        prompt_logprobs=prompt_logprobs,
        prefill_s=0.0 if sequence.has_begun else now - sequence.admitted_s,
        loaded_tokens=None if sequence.has_begun else sequence.hits_off_device() or None,
    )


def _finish(sequence: Sequence, token: int) -> Finish | None:
    if token == NO_TOKEN or None in sequence.prompt_logprobs:
        return Finish.NOT_FINITE
    if token in sequence.request.sampling.rules.stop_tokens:
        return Finish.STOP
    if len(sequence.tokens) + 1 >= sequence.max_length:
        return Finish.LENGTH
    return None
