import pytest

from tests.simulator import model
from transceiver.layout import Layout
from workers.cache.manager import KVCacheManager
from workers.cache.sizing import size_pools
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import SequenceStatus
from workers.engine.steps import Sampled
from workers.parallel.state import ParallelState
from workers.protocol import Request, Sampling
from workers.settings import WorkerSettings


def test_blocks_that_are_taken_back_before_a_step_are_a_refusal_and_no_preemption(caplog):
    """Each step, the prompt's window frees a block, and then needs one again."""
    settings = WorkerSettings(max_batch_size=2, max_num_tokens=2, tokens_per_block=1)
    shard = ParallelState(0, settings, model.LAYERS).shard
    layout = Layout((model.group([0], 1, window=4),), 1, shard)
    scheduler = Scheduler(
        KVCacheManager(layout, size_pools(layout, settings, 4, 32), settings), settings
    )
    prompt = scheduler.submit(Request("prompt", [1] * 30, 30, Sampling(1), order=0), None, None)

    def run_a_step():
        step = scheduler.schedule(False, 0)
        draws = len(scheduler.sample(step, False).spans)
        scheduler.settle(step, Sampled([3] * draws, {}, []), 0)

    for _ in range(5):
        run_a_step()
    stream = scheduler.submit(Request("stream", [2] * 6, 5, Sampling(3), order=1), None, None)
    while not prompt.is_finished:
        run_a_step()
        assert stream.status is SequenceStatus.BLOCKED
    assert (scheduler.preemptions, caplog.text) == (0, "")
    while not stream.is_finished:
        run_a_step()


@pytest.mark.parametrize(("has_rivals", "step_tokens"), [(False, 16), (True, 2)])
def test_steps_stay_short_only_after_another_tenants_prompt_has_passed(has_rivals, step_tokens):
    settings = WorkerSettings(max_batch_size=2, max_num_tokens=16, tokens_per_block=1)
    layout = Layout((model.group([0], 1),), 1, ParallelState(0, settings, model.LAYERS).shard)
    cache = KVCacheManager(layout, size_pools(layout, settings, 128, 64), settings)
    scheduler = Scheduler(cache, settings)
    scheduler.submit(Request("late", [1] * 40, 40, Sampling(1), order=10**9), None, None)
    early = Request("early", [2], 1, Sampling(1), order=0, has_rivals=has_rivals)
    scheduler.end(scheduler.submit(early, None, None))
    assert len(scheduler.schedule(False, 0).forward.tokens) == step_tokens
