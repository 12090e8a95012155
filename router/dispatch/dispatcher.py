"""Follows each prompt through the workers, until every sample of it has ended."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from router.dispatch.encoders import as_sent, encoders_for
from router.dispatch.path import Leg, RequestPath
from router.dispatch.policy import Plan, Policy, Want
from router.dispatch.registry import State, WorkerHandle, WorkerRegistry
from router.dispatch.traffic import PromptSize, TrafficMeter
from router.errors import ApiError
from router.failures import explain
from router.settings import Tenant
from workers.protocol import (
    PING_S,
    Adapter,
    Cancel,
    Image,
    ImageFile,
    Post,
    Report,
    Request,
    Retry,
    Sampling,
    Standing,
    Submit,
    Token,
    WantedImage,
)

# A request fails once this many workers have died while serving it: it may be what kills them.
_MAX_DEATHS = 3
# That count starts again once the request has generated this many more tokens.
_CLEARING_TOKENS = 64


@dataclass
class Terms:
    """What all the prompts of one request share."""

    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0  # Lower goes first.
    salt: bytes = b""
    version: str | None = None  # of the weights. The first worker that is asked decides it.
    updates: int = 0  # of the weights in place, up to then. A later one leaves the version open.
    grammar_field: str = "response_format"  # the field to blame if its grammar fails
    adapter: Adapter | None = None  # It stays, even if its name is unloaded or loaded again.


@dataclass(eq=False, slots=True)
class Job:
    """One prompt. `deliver` gets each sample's tokens once and in order, or an error."""

    prompt: list[int]
    sampling: Sampling
    n: int
    deliver: Callable[[Token | ApiError], None]
    label: str = "request"  # what logs call it
    images: tuple[Image, ...] = ()
    terms: Terms = field(default_factory=Terms)
    path: RequestPath = field(default_factory=RequestPath)
    place: int = 0  # in the router's order of arrival, which it keeps through any pause
    standing: Standing | None = None  # from its first submission on
    outputs: list[list[int]] = field(init=False)
    attempts: dict[int, "_Attempt"] = field(default_factory=dict)  # by unfinished sample
    failed_workers: list[WorkerHandle] = field(default_factory=list)  # that died while serving it
    # Each version of the weights that has served it, with its samples' lengths as that began.
    versions: list[tuple[str, list[int]]] = field(default_factory=list)
    # By sample: what gets the tokens of its `_SteadyStream`, in place of `deliver`.
    relays: dict[int, Callable[[Token], None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.outputs = [[] for _ in range(self.n)]

    @property
    def has_begun(self) -> bool:
        """Whether any of its samples has a token."""
        return any(self.outputs)


@dataclass(eq=False, slots=True)
class _Attempt:
    """One submission of a job. Its decoder generates the tokens, whichever role that has."""

    request: Request
    job: Job
    samples: set[int]
    decoder: WorkerHandle | None = None  # None while there is no worker to ask
    prefiller: WorkerHandle | None = None  # until the prefill ends; it may be the decoder
    prefill_tokens: int = 0
    patience_s: float = math.inf  # how much longer its decoder has to prefill it
    leg: Leg | None = None  # of the job's path, once it has a decoder

    @property
    def has_decoder(self) -> bool:
        return self.decoder is not None and self.decoder.is_responsive


@dataclass(frozen=True, slots=True)
class _SteadyStream:
    """A sample that decodes undisturbed. Its next token is no news, unless it is the last."""

    output: list[int]
    deliver: Callable[[Token], None]


class Dispatcher:
    """It does no I/O: each method returns the messages to send to workers."""

    def __init__(self, registry: WorkerRegistry, name: str = "router") -> None:
        """No other router, living or dead, may have had this name."""
        self.registry = registry
        self.name = name
        # The attempts that were made again, after a failed transfer or worker.
        self.recoveries_by_tenant = Counter[str]()
        self.traffic = TrafficMeter()
        self._policy = Policy(registry)
        self._attempts: dict[str, _Attempt] = {}
        # By attempt and sample. Any failure empties it, and `_accept` then fills it again.
        self._steady: dict[tuple[str, int], _SteadyStream] = {}
        # The attempts that need another decoder, with how long each has had none that responds.
        self._unassigned: dict[_Attempt, float] = {}
        self._attempt_numbers = itertools.count()
        self._arrivals = itertools.count()

    @property
    def recoveries(self) -> int:
        return self.recoveries_by_tenant.total()

    def submit(self, job: Job, samples: Iterable[int]) -> list[Post]:
        """Generate these samples, each from its last token. Jobs with no standing go in order."""
        if job.standing is None:
            job.standing = Standing(place=next(self._arrivals))
        return self._start_each(job, samples)

    def cancel(self, job: Job, samples: Iterable[int]) -> list[Post]:
        had_attempts = bool(job.attempts)
        samples = list(samples)
        # The router ends an answer at a stop string by cancelling it, so these lengths count too.
        for sample in samples:
            if sample in job.attempts and job.outputs[sample]:
                self._note_answer(len(job.outputs[sample]))
        posts = self._cancel(job, samples)
        if had_attempts and not job.attempts:
            job.path.note_pause()
        return posts

    def receive(self, report: Report) -> list[Post]:
        posts = []
        for name in report.prefilling:
            if (attempt := self._attempts.get(name)) and attempt.leg:
                attempt.job.path.note_prefill(attempt.leg)
        for name in report.requeued:
            if (attempt := self._attempts.get(name)) and attempt.leg:
                attempt.job.path.note_transfer_end(attempt.leg)
        for token in report.tokens:
            stream = self._steady.get((token.request, token.sample))
            if stream and token.position == len(stream.output) and not token.finish:
                stream.output.append(token.token)
                stream.deliver(token)
            else:
                posts += self._receive_token(token, report)
        for retry in report.retries:
            posts += self._retry(retry)
        for wanted in report.wanted_images:
            posts += self._send_file(wanted, report.incarnation)
        return posts

    def evacuate(self, worker: WorkerHandle) -> list[Post]:
        """Migrate its streams to other workers, as soon as there are any."""
        self._steady.clear()
        for attempt in self._attempts.values():
            involved = worker in (attempt.prefiller, attempt.decoder)
            if involved and not worker.is_responsive and worker not in attempt.job.failed_workers:
                attempt.job.failed_workers.append(worker)
            if attempt.leg and attempt.leg.needs(worker) and not worker.is_responsive:
                attempt.job.path.note_failure(attempt.leg)
            if worker is attempt.decoder:
                self._unassigned.setdefault(attempt, 0.0)
        return self.reassign()

    def reassign(self) -> list[Post]:
        """Find decoders for the attempts that need one."""
        posts = []
        for attempt in list(self._unassigned):
            job = attempt.job
            decoder = attempt.decoder
            if attempt not in self._unassigned or (decoder and decoder.state is State.READY):
                self._unassigned.pop(attempt, None)  # Its job has failed, or its worker is back.
            elif not self.registry.serving(job.terms.version, None, _total_tokens(job)):
                continue
            elif attempt.has_decoder:
                unbegun = [sample for sample in attempt.samples if not job.outputs[sample]]
                posts += self._start_each(job, unbegun)
                posts += self._migrate(attempt, needs_slot=False)
            else:
                if decoder:
                    self._count_recovery(job)
                posts += self._start_each(job, attempt.samples)
        return posts

    def tick(self, changes_roles: bool = True) -> list[Post]:
        """Call this every `PING_S`."""
        self._policy.tick(changes_roles)
        posts = self.reassign()
        posts += self._split_starved()
        limit_s = self.registry.settings.wait_for_worker_s
        for attempt in list(self._unassigned):
            # With no room for a further worker, an upgrade holds new requests back for a while.
            is_held = self.registry.is_scaling and attempt.job.terms.version is None
            if attempt in self._unassigned and not (attempt.has_decoder or is_held):
                self._unassigned[attempt] += PING_S
                if self._unassigned[attempt] > limit_s:
                    message = f"No worker could take this request in {limit_s:g} s."
                    posts += self._fail(attempt.job, ApiError(message, status=503))
        return posts

    def _cancel(self, job: Job, samples: Iterable[int]) -> list[Post]:
        by_attempt: dict[_Attempt, list[int]] = {}
        for sample in samples:
            if sample in job.attempts:
                by_attempt.setdefault(self._detach(job, sample), []).append(sample)
        return [
            Post(attempt.decoder.peer, Cancel(attempt.request.id, tuple(dropped)))
            for attempt, dropped in by_attempt.items()
            if attempt.decoder and not attempt.decoder.dead
        ]

    def _receive_token(self, token: Token, report: Report) -> list[Post]:
        attempt = self._attempts.get(token.request)
        if attempt is None or token.sample not in attempt.samples:
            return []
        if token.finish and token.finish.is_failure:
            job = attempt.job
            return self._fail(job, explain(token.finish, job.sampling, job.terms.grammar_field))
        self._accept(attempt, token, report)
        return []

    def _accept(self, attempt: _Attempt, token: Token, report: Report) -> None:
        job = attempt.job
        output = job.outputs[token.sample]
        if not token.position and _awaits_hand_over(attempt, token, report):
            self._end_prefill(attempt)
            if attempt.leg:
                job.path.note_prefill_end(attempt.leg, token.prefill_s)
            return
        if (leg := attempt.leg) and not leg.is_steady:
            job.path.note_token(leg, token, _has_kv_cache(leg, token, report))
        if token.position != len(output):
            return  # Both workers of a pair report the token that the prefiller sampled.
        output.append(token.token)
        if job.failed_workers:
            tokens_of_attempt = len(job.prompt) + len(output) - len(attempt.request.tokens)
            if tokens_of_attempt == _CLEARING_TOKENS:
                job.failed_workers.clear()
        if attempt.prefiller:
            self._end_prefill(attempt)
        if token.finish:
            self._detach(job, token.sample)
            self._note_answer(len(output))
        elif leg and leg.is_steady and not job.failed_workers:
            deliver = job.relays.get(token.sample, job.deliver)
            self._steady[token.request, token.sample] = _SteadyStream(output, deliver)
        job.deliver(token)

    def _note_prompt(self, job: Job, plan: Plan) -> None:
        has_others = any(worker.streams for worker in self.registry.workers.values())
        size = PromptSize(
            length=len(job.prompt),
            uncached=plan.prefill_tokens,
            samples=job.n,
            most_answer=job.sampling.max_tokens,
            is_alone=job.n == 1 and not has_others,
        )
        self.traffic.note_prompt(size)

    def _note_answer(self, tokens: int) -> None:
        self._policy.note_answer(tokens)
        self.traffic.note_answer(tokens)

    def _retry(self, retry: Retry) -> list[Post]:
        attempt = self._attempts.get(retry.request)
        if attempt is None or attempt.samples.isdisjoint(retry.samples):
            return []
        self._steady.clear()
        if attempt.leg:
            attempt.job.path.note_failure(attempt.leg, retry.lost_peer)
        self._count_recovery(attempt.job)
        samples = attempt.samples.intersection(retry.samples)
        return self._start_each(attempt.job, samples, is_retry=True)

    def _send_file(self, wanted: WantedImage, incarnation: str) -> list[Post]:
        """An attempt that has ended needs no answer: its worker is about to drop it."""
        attempt = self._attempts.get(wanted.request)
        if attempt is None:
            return []
        data = next(image.data for image in attempt.job.images if image.digest == wanted.digest)
        return [
            Post(worker.peer, ImageFile(wanted.digest, data))
            for worker in self.registry.workers.values()
            if worker.peer.incarnation == incarnation and not worker.dead
        ]

    def _start_each(self, job: Job, samples: Iterable[int], is_retry: bool = False) -> list[Post]:
        """Samples with no token yet share one attempt, and so one prefill.

        A worker asks for a retry when a KV transfer broke, or when it lacks the request's rules.
        So a retry is not split, and it carries the rules.
        """
        groups: dict[int | None, list[int]] = {}
        for sample in sorted(samples):
            groups.setdefault(sample if job.outputs[sample] else None, []).append(sample)
        # A drained worker may be ended while a request is still on its way there.
        deaths = sum(not (worker.is_responsive or worker.draining) for worker in job.failed_workers)
        if groups and deaths >= _MAX_DEATHS:
            message = f"{_MAX_DEATHS} workers died while they served this request."
            return self._fail(job, ApiError(message, status=503))
        posts = []
        for group in groups.values():
            posts += self._cancel(job, group)
            tokens = job.prompt + job.outputs[group[0]]
            plan = self._policy.plan(_want(job, tokens, len(group)), may_split=not is_retry)
            if plan and plan.clears_prefiller and plan.prefiller:
                posts += self._clear(plan.prefiller)
            posts += self._start(job, group, tokens, plan, is_retry)
        return posts

    def _clear(self, worker: WorkerHandle) -> list[Post]:
        """Migrate its streams to workers that have a batch slot for them."""
        if not worker.streams:
            return []
        posts = []
        for attempt in [each for each in self._attempts.values() if each.decoder is worker]:
            posts += self._migrate(attempt, needs_slot=True)
        return posts

    def _split_starved(self) -> list[Post]:
        """Hand a context worker each prompt that its decoder has taken too long to prefill.

        Left there, the prompt would hardly advance, and would still lengthen every step.
        """
        posts = []
        for attempt in [each for each in self._attempts.values() if each.prefiller]:
            attempt.patience_s -= PING_S
            if attempt.patience_s > 0 or attempt.decoder is None:
                continue
            job = attempt.job
            tokens = attempt.request.tokens
            samples = sorted(attempt.samples)
            if plan := self._policy.take_over(_want(job, tokens, len(samples)), attempt.decoder):
                posts += self._cancel(job, samples)
                posts += self._start(job, samples, tokens, plan)
        return posts

    def _migrate(self, attempt: _Attempt, needs_slot: bool) -> list[Post]:
        """Migrate each stream that has begun to a worker with room for it. The others stay."""
        job = attempt.job
        holder = attempt.decoder
        assert holder is not None
        posts = []
        for sample in sorted(sample for sample in attempt.samples if job.outputs[sample]):
            tokens = job.prompt + job.outputs[sample]
            if plan := self._policy.migrate(_want(job, tokens), holder, needs_slot):
                posts += self._cancel(job, [sample])
                posts += self._start(job, [sample], tokens, plan)
        return posts

    def _start(
        self,
        job: Job,
        samples: list[int],
        tokens: list[int],
        plan: Plan | None,
        is_retry: bool = False,
    ) -> list[Post]:
        assert job.standing is not None
        request = Request(
            id=f"{job.label}/{self.name}.{next(self._attempt_numbers)}",
            tokens=tokens,
            prompt_tokens=len(job.prompt),
            sampling=job.sampling,
            samples=tuple(samples),
            standing=job.standing,
            salt=job.terms.salt,
            images=self._images_as_sent(job, plan),
            adapter=job.terms.adapter,
        )
        attempt = _Attempt(request, job, set(samples))
        self._attempts[request.id] = attempt
        job.attempts.update(dict.fromkeys(samples, attempt))
        if plan is None:
            self._unassigned[attempt] = 0.0
            job.path.note_no_worker()
            return []
        if not is_retry and self._has_rules(plan.decoder, request):
            request = request.without_rules()
        self._assign(attempt, plan)
        prefiller = plan.prefiller.peer if plan.prefiller else None
        burst_s = 0.0 if job.has_begun else plan.burst_s  # A stream never waits for a prompt.
        return [Post(plan.decoder.peer, Submit(request, prefiller, plan.sharing, burst_s))]

    def _images_as_sent(self, job: Job, plan: Plan | None) -> tuple[Image, ...]:
        if not (job.images and plan):
            return ()
        return as_sent(job.images, encoders_for(plan.prefiller or plan.decoder, self.registry))

    def _assign(self, attempt: _Attempt, plan: Plan) -> None:
        """Count the attempt in its workers' load. `_end_prefill` and `_detach` take it off."""
        job = attempt.job
        decoder = plan.decoder
        prefiller = plan.prefiller or decoder
        attempt.decoder = decoder
        attempt.prefiller = prefiller
        attempt.prefill_tokens = plan.prefill_tokens
        attempt.patience_s = plan.patience_s
        job.terms.version = decoder.version
        if not job.versions:  # A retry or a migration is no new load.
            self._note_prompt(job, plan)
        if not job.versions or job.versions[-1][0] != decoder.version:
            job.versions.append((decoder.version, list(map(len, job.outputs))))
        prefiller.prefill_tokens += plan.prefill_tokens
        decoder.streams += len(attempt.samples)
        decoder.prompts += len(attempt.samples)
        decoder.length_tokens += len(attempt.samples) * len(attempt.request.tokens)
        decoder.grants += prefiller is not decoder
        legs_in_use = {each.leg for each in job.attempts.values() if each.leg}
        attempt.leg = job.path.begin(prefiller, decoder, plan.reason, legs_in_use)

    def _has_rules(self, worker: WorkerHandle, request: Request) -> bool:
        """Whether the worker has these rules, from another prompt that it has not finished."""
        return bool(request.sampling.rules.key) and any(
            attempt.decoder is worker and request.shares_rules_with(attempt.request)
            for attempt in self._attempts.values()
        )

    def _count_recovery(self, job: Job) -> None:
        self.recoveries_by_tenant[job.terms.tenant.name] += 1
        job.path.recoveries += 1

    def _fail(self, job: Job, error: ApiError) -> list[Post]:
        posts = self._cancel(job, range(job.n))
        job.deliver(error)
        return posts

    def _detach(self, job: Job, sample: int) -> _Attempt:
        attempt = job.attempts.pop(sample)
        attempt.samples.remove(sample)
        self._steady.pop((attempt.request.id, sample), None)
        if attempt.decoder:
            attempt.decoder.streams -= 1
            attempt.decoder.length_tokens -= len(attempt.request.tokens)
        if not attempt.samples:
            self._end_prefill(attempt)
            del self._attempts[attempt.request.id]
            self._unassigned.pop(attempt, None)
        return attempt

    def _end_prefill(self, attempt: _Attempt) -> None:
        if attempt.prefiller and attempt.decoder:
            attempt.prefiller.prefill_tokens -= attempt.prefill_tokens
            attempt.decoder.prompts -= len(attempt.request.samples)
            attempt.decoder.grants -= attempt.prefiller is not attempt.decoder
            attempt.prefiller = None


def _awaits_hand_over(attempt: _Attempt, token: Token, report: Report) -> bool:
    """A prefiller's first token goes to the client only once the decoder reports it too.

    The decoder does so as it begins the step for the second token. The hand-over thus lengthens the
    TTFT, of which it is a small part, and not the first gap, which it would double.
    """
    if token.finish or attempt.decoder is None:
        return False
    return report.incarnation != attempt.decoder.peer.incarnation


def _has_kv_cache(leg: Leg, token: Token, report: Report) -> bool:
    """A decoder also passes on a token that ended its answer, which called the transfer off."""
    return report.incarnation == leg.decoder.peer.incarnation and token.finish is None


def _total_tokens(job: Job) -> int:
    return len(job.prompt) + job.sampling.max_tokens


def _want(job: Job, tokens: list[int], samples: int = 1) -> Want:
    is_light = job.standing is not None and job.standing.is_light
    return Want(
        tokens=tokens,
        total_tokens=_total_tokens(job),
        salt=job.terms.salt,
        version=job.terms.version,
        is_light_prompt=is_light and len(tokens) == len(job.prompt),
        samples=samples,
        images=job.images,
        adapter=job.terms.adapter,
    )
