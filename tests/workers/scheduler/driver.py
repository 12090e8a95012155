"""A real scheduler and KV cache manager, with the test in the place of the model."""

import itertools

from tests.simulator import model
from transceiver.layout import Layout
from workers.images.cache import NO_IMAGES
from workers.kv.manager import KVCacheManager
from workers.kv.sizing import size_pools
from workers.parallel.state import ParallelState
from workers.protocol import Request, Sampling, Standing
from workers.scheduler.scheduler import Scheduler
from workers.settings import WorkerSettings
from workers.spec_decode.speculator import Speculator
from workers.steps import Sampled, ints

DRAWN = 7  # every token, unless a test says otherwise
STEP_S = 0.01
_DEFAULTS = {"max_batch_size": 4, "max_num_tokens": 16, "tokens_per_block": 4}


class Driver:
    def __init__(self, cache_tokens=256, window=None, pool=NO_IMAGES, **settings):
        settings = WorkerSettings(**_DEFAULTS | settings)
        size = settings.tokens_per_block
        shard = ParallelState(0, settings, model.LAYERS).shard
        layout = Layout((model.group([0], size, window=window),), size, shard)
        sizes = size_pools(layout, settings, cache_tokens, longest=4096)
        self.cache = KVCacheManager(layout, sizes, settings, model.fingerprint(layout))
        kind = Speculator if settings.speculation else Scheduler
        self.scheduler = kind(self.cache, settings, None, pool)
        self.table = self.scheduler.table
        self._numbers = itertools.count()

    @property
    def blocks_in_use(self):
        return self.cache.count(recurrent=False)[1]

    def submit(
        self, prompt, max_tokens=100, answer=(), router="a", rules=None, is_light=False, **fields
    ):
        """`prompt` is its tokens, or a length. Prompts of a given length share no block."""
        number = next(self._numbers)
        if isinstance(prompt, int):
            prompt = [100 + number] * prompt
        sampling = Sampling(max_tokens, rules=rules) if rules else Sampling(max_tokens)
        prefiller = fields.pop("prefiller", None)
        outbound = fields.pop("outbound", None)
        fields["standing"] = Standing(fields.pop("due_us", number), is_light=is_light)
        request = Request(
            f"r/{router}.{number}", [*prompt, *answer], len(prompt), sampling, **fields
        )
        return self.scheduler.submit(request, prefiller, outbound)

    def launch(self):
        """Schedule a step, as the engine does. None if it would launch none."""
        step = None if self.scheduler.must_wait else self.scheduler.schedule(False, 0)
        if step and not step.has_pending_tokens:
            self.scheduler.sample(step)
        return step

    def settle(self, tokens=None):
        """End the oldest step in flight, with these draws."""
        in_flight = self.scheduler.requests.in_flight
        step = in_flight[0]
        draws = len(step.sample.spans) + sum(map(len, step.forward.drafts.values()))
        output = self.scheduler.settle(Sampled(ints(tokens or [DRAWN] * draws), {}, []), STEP_S, 0)
        if in_flight and in_flight[0].sample is None:
            self.scheduler.sample(in_flight[0])
        return output

    def step(self, tokens=None):
        """Run one step, with no overlap. Returns how many tokens each sequence had in it."""
        step = self.launch()
        self.settle(tokens)
        return dict(zip(step.sequences, step.forward.counts, strict=True))

    def streams(self, count, prompt=1, **options):
        """So many sequences, each with one token of its answer or more."""
        streams = [self.submit(prompt, **options) for _ in range(count)]
        while not all(each.has_begun for each in streams):
            self.step()
        return streams
