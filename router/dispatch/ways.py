"""The rule of `--split auto`: forecast each way to serve a request, and take the cheapest.

A way's cost is about the number of requests that would then miss a goal: this one, and the streams
on both workers. Waiting costs something too, even within the goals. That decides when no request is
at risk, or a goal cannot be met at all. With no goals, the cost is simply the sum of all the waits.
"""

import copy
from dataclasses import dataclass, replace
from enum import Enum, auto

from router.dispatch.forecast import Forecast
from router.dispatch.registry import WorkerHandle

# Waits are counted in the decode steps of a lone stream, so that no constant depends on a device.
_STEPS_OF_A_MISS = 50  # A wait of this many steps costs as much as a missed goal.
# A user who sets an ITL goal accepts steps of that length. So a stream is then charged for only
# this many of its gaps between tokens, and not for its whole answer.
_GAPS_WITHIN_THE_GOAL = 2.5
# A forecast is uncertain. Between these shares of its goal, a request goes from safe to late.
_TTFT_RISK = 0.5, 1.0
_ITL_RISK = 1.0, 1.2  # Prefill is paced to the goal, so a step of that very length is safe.
# A stream that is handed over waits for its decoder's step to end, and then for one to be queued.
_HAND_OVER_STEPS = 1.5
_NEXT_PROMPT = 0.5  # the chance that another prompt comes soon enough to be affected
# A second batch reads all the weights again, and on a CPU it halves the first one's cores. So a
# context worker begins to decode only if that saves this share of a step for each token,
# or if the generation worker is nearly full.
_SECOND_BATCH = 0.6
_NEVER_IDLE_STREAMS = 2  # With so many on average, a worker has no time in which to lend its cores.
# A burst's time limit, as a multiple of the time that one answer takes to decode.
_LONGEST_BURST = 2
_MOST_PREFILL_LOAD = 0.8  # of the time that pacing leaves for prefill. Queues grow near 1.
_REMEMBERED = 32  # about how many requests make up the usual one


class Way(Enum):
    SPLIT = auto()
    CLEAR_AND_SPLIT = auto()  # The context worker's streams first migrate to the other.
    ON_GENERATION = auto()
    ON_CONTEXT = auto()


@dataclass(frozen=True)
class Demand:
    """The size of the request that is being placed, in tokens."""

    length: int
    samples: int
    most_answer: int
    uncached_on_generation: int
    uncached_on_context: int


@dataclass(frozen=True)
class Pair:
    """The two workers that pairing has picked. Each also stands for the others of its role."""

    generation: WorkerHandle
    context: WorkerHandle
    generation_per_context: float  # the ratio of the roles' numbers
    shares_cores: bool  # whether a worker with no work lends its cores to the other

    @property
    def only_prefills(self) -> bool:
        """Whether nothing decodes, and any prefill is the context worker's."""
        return not (self.generation.is_busy or self.context.streams)


@dataclass
class UsualRequest:
    """Moving averages, in tokens. They stand for the requests that have yet to come."""

    length: float = 0
    uncached: float = 0
    answer: float = 256
    prompts: int = 0  # since the workers were last idle

    def note_prompt(self, demand: Demand, pair: Pair) -> None:
        """The prompts before an idle spell say little of those after it."""
        is_idle = not (pair.generation.streams or pair.context.streams)
        self.prompts = 1 if is_idle else self.prompts + 1
        weight = 1 / min(self.prompts, _REMEMBERED)
        uncached = min(demand.uncached_on_generation, demand.uncached_on_context)
        self.length += weight * (demand.length - self.length)
        self.uncached += weight * (uncached - self.uncached)

    def note_answer(self, tokens: int) -> None:
        self.answer += (tokens - self.answer) / _REMEMBERED


@dataclass(frozen=True)
class _Future:
    """The request's TTFT, and the two workers once they have it."""

    ttft_s: float
    generation: Forecast
    context: Forecast


class Weighing:
    """The cost of each way to serve one request. One of the pair must have timed a prefill."""

    def __init__(
        self, demand: Demand, usual: UsualRequest, pair: Pair, ttft_goal_s: float | None
    ) -> None:
        self._demand = demand
        self._usual = usual
        self._generation_per_context = pair.generation_per_context
        self._shares_cores = pair.shares_cores
        self._may_join_burst = pair.shares_cores and pair.only_prefills
        self._may_join_burst &= pair.generation.free_batch_slots >= demand.samples
        self._decoding_now = pair.generation.streams - pair.generation.prompts
        self._ttft_goal_s = ttft_goal_s
        self._answer = min(demand.most_answer, usual.answer)
        self._generation = Forecast.of(pair.generation, pair.context, usual.length)
        self._context = Forecast.of(pair.context, pair.generation, usual.length)
        self._lone_step_s = self._generation.decode_cost.step_s(1, demand.length)
        self._share = self._decoding_share()
        self._generation = _with_share(self._generation, self._share, pair.generation)
        self._context = _with_share(self._context, self._share, pair.context)

    def cost(self, way: Way) -> float:
        future = self._future(way)
        workers = future.generation, future.context
        cost = self._ttft_cost(future.ttft_s)
        cost += sum(map(self._streams_cost, workers))
        if way is Way.ON_GENERATION and self._shares_cores:
            cost += self._lent_cores_cost()
        if way is Way.ON_CONTEXT:
            cost += self._out_of_role_cost(future.context)
        if way is Way.CLEAR_AND_SPLIT:
            # A migrating stream pauses for a step on the worker that it leaves, and a hand-over.
            pause_s = self._context.longest_step_s + self._hand_over_s(future.generation)
            cost += self._context.streams * self._wait_cost(pause_s)
        return cost

    def ttft_s(self, way: Way) -> float:
        return self._future(way).ttft_s

    def is_prompt_short(self) -> bool:
        """Whether it would stay on the generation worker even if the context worker were idle."""
        idle = copy.copy(self)
        idle._context = replace(self._context.without_requests(), queued_s=0)
        return idle.cost(Way.ON_GENERATION) <= idle.cost(Way.SPLIT)

    def burst_s(self) -> float:
        """How long this request's stream may wait for a burst's other prompts. 0 if it may not.

        Waiting pays if an answer takes much longer than a prefill. Without it, the generation
        worker would decode throughout the burst, and never lend its cores to the prefills.
        """
        if not self._may_join_burst:
            return 0.0
        demand = self._demand
        decoding_s = (self._answer - 1) * self._lone_step_s
        own_s = self._context.prefill_s(demand.uncached_on_context, demand.length)
        longest_s = _LONGEST_BURST * decoding_s
        if self._ttft_goal_s:
            longest_s = min(longest_s, _TTFT_RISK[0] * self._ttft_goal_s)
        pays = decoding_s > _NEVER_IDLE_STREAMS * own_s
        is_in_time = self._context.queued_s + own_s < longest_s
        return longest_s if pays and is_in_time and not self.is_prompt_short() else 0.0

    def must_keep_roles(self) -> bool:
        """Whether prompts would pile up, if the context workers had to pace them beside streams.

        Beside crowded generation workers, one stream on a context worker always looks like a
        relief. But it paces that worker, and the others have no time to take its prompts over.
        """
        generation = self._generation
        goal_s = generation.settings.itl_goal_s
        if goal_s and (generation.is_full_of_streams or goal_s < self._lone_step_s):
            return False  # Its streams fit nowhere else, or the goal is out of reach anyway.
        # These are for one context worker, with its share of the generation workers.
        ratio = self._generation_per_context
        tokens_per_s = self._context.tokens_per_s + ratio * generation.tokens_per_s
        prompt_s = self._context.prefill_s(self._usual.uncached, self._usual.length)
        needed = tokens_per_s / self._usual.answer * prompt_s
        paced = self._with_own_stream(self._context)
        left = paced.paced_share + ratio * generation.paced_share
        return needed > _MOST_PREFILL_LOAD * left

    def _decoding_share(self) -> float:
        """The share of its life for which a request like this one decodes."""
        demand = self._demand
        unpaced = self._context.without_requests()
        context = unpaced.with_prefill(demand.uncached_on_context, demand.length)
        generation = self._generation.with_prefill(demand.uncached_on_generation, demand.length)
        waiting_s = min(context.prefill_wait_s, generation.prefill_wait_s)
        decoding_s = (self._answer - 1) * generation.decode_step_s
        return decoding_s / (decoding_s + waiting_s)

    def _future(self, way: Way) -> _Future:
        generation = self._generation
        context = self._context
        match way:
            case Way.SPLIT:
                return self._split(generation, context)
            case Way.CLEAR_AND_SPLIT:
                crowded = generation.with_requests(context.requests, context.request_tokens)
                return self._split(crowded, context.without_requests())
            case Way.ON_GENERATION:
                generation = self._doing_both(generation, self._demand.uncached_on_generation)
                crowded = self._with_coming_streams(generation)
                ttft_s = generation.room_wait_s(self._usual.answer) + crowded.prefill_wait_s
                return _Future(ttft_s, generation, context)
            case Way.ON_CONTEXT:
                context = self._doing_both(context, self._demand.uncached_on_context)
                ttft_s = context.room_wait_s(self._usual.answer) + context.prefill_wait_s
                return _Future(ttft_s, generation, context)

    def _doing_both(self, worker: Forecast, uncached: int) -> Forecast:
        return self._with_own_stream(worker.with_prefill(uncached, self._demand.length))

    def _with_coming_streams(self, generation: Forecast) -> Forecast:
        """While it prefills, busy context workers hand it streams, which leave its prompts less."""
        usual = self._usual
        feeding_s = min(generation.prefill_wait_s, self._context.queued_s)
        ending_per_s = generation.tokens_per_s / usual.answer
        more = feeding_s * max(0, self._hand_overs_per_s() - ending_per_s)
        return generation.with_requests(more, more * usual.length, self._share)

    def _hand_overs_per_s(self) -> float:
        """To each generation worker, while the context workers are busy."""
        prompt_s = self._context.prefill_s(self._usual.uncached, self._usual.length)
        return 1 / (self._generation_per_context * prompt_s)

    def _split(self, generation: Forecast, context: Forecast) -> _Future:
        """The prefill begins only once the generation worker has granted blocks."""
        generation = self._with_own_stream(generation)
        context = context.with_prefill(self._demand.uncached_on_context, self._demand.length)
        ttft_s = generation.room_wait_s(self._usual.answer) + context.prefill_wait_s
        if self._answer > 1:
            ttft_s += self._hand_over_s(generation)
        return _Future(ttft_s, generation, context)

    def _with_own_stream(self, worker: Forecast) -> Forecast:
        samples = self._demand.samples
        tokens = samples * (self._demand.length + self._answer / 2)
        return worker.with_requests(samples, tokens, self._share)

    def _hand_over_s(self, generation: Forecast) -> float:
        return _HAND_OVER_STEPS * generation.longest_step_s

    def _wait_cost(self, wait_s: float) -> float:
        return wait_s / (_STEPS_OF_A_MISS * self._lone_step_s)

    def _ttft_cost(self, ttft_s: float) -> float:
        return self._wait_cost(ttft_s) + _risk(ttft_s, self._ttft_goal_s, *_TTFT_RISK)

    def _next_prompt_cost(self, worker: Forecast) -> float:
        queued = worker.with_prefill(self._usual.uncached, self._usual.length)
        return self._ttft_cost(queued.prefill_wait_s)

    def _lent_cores_cost(self) -> float:
        """An idle generation worker is no spare capacity, since the context worker has its cores.

        A prompt that takes them back holds up that worker's queue, and is itself slowed by it.
        """
        demand = self._demand
        handed_over = self._hand_overs_per_s() * (self._answer - 1) * self._lone_step_s
        idle_share = max(0, 1 - (self._decoding_now + handed_over) / _NEVER_IDLE_STREAMS)
        queued_s = self._context.queued_s
        own_s = self._generation.prefill_s(demand.uncached_on_generation, demand.length)
        return self._wait_cost(idle_share * (queued_s + min(queued_s, own_s)))

    def _out_of_role_cost(self, context: Forecast) -> float:
        """Every stream on a context worker pays for pacing that worker's prompts.

        If only the first did, the others would follow it for free, and it would never be clear.
        """
        paced = self._next_prompt_cost(context)
        unpaced = self._next_prompt_cost(context.without_requests())
        # The fewer the context workers, the more prompts each gets while one stream lasts.
        cost = _NEXT_PROMPT * self._generation_per_context * (paced - unpaced)
        if not (self._context.requests or self._generation.overflow):
            cost += self._wait_cost(_SECOND_BATCH * self._lone_step_s * self._answer)
        return cost

    def _streams_cost(self, worker: Forecast) -> float:
        decode_s = worker.decode_step_s
        longest_s = worker.longest_step_s
        # The queue's prefill is spread over an answer, and delays all streams but the last to come.
        delay_s = min(longest_s - decode_s, worker.queued_s / self._usual.answer)
        delayed = max(0, worker.streams - self._share)
        if goal_s := worker.settings.itl_goal_s:
            late = worker.streams * _risk(longest_s, goal_s, *_ITL_RISK)
            gap_s = worker.streams * decode_s + delayed * delay_s
            return late + self._wait_cost(_GAPS_WITHIN_THE_GOAL * gap_s)
        # This request changes the size of a batch only for as long as its own answer lasts.
        decoding_s = worker.streams * decode_s * self._answer
        return self._wait_cost(decoding_s + delayed * delay_s * self._usual.answer)


def _with_share(forecast: Forecast, share: float, worker: WorkerHandle) -> Forecast:
    """The streams that a worker decodes already count whole, whatever the new request is like."""
    decoding_now = 1 - worker.prompts / worker.streams if worker.streams else 0
    return forecast.with_decoding_share(max(share, decoding_now))


def _risk(time_s: float, goal_s: float | None, safe: float, late: float) -> float:
    """The chance that a request misses a goal, from 0 to 1."""
    if goal_s is None:
        return 0.0
    return min(1, max(0, (time_s / goal_s - safe) / (late - safe)))
