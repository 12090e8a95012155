"""Faults to plant in the real code, each by wrapping a method, with the symptom that it causes."""

import functools

from tests.simulator import worker
from transceiver.layout import MOST_BANDS
from transceiver.messages import Notice, Progress
from transceiver.receiver import Receiver
from workers.cache.pool import BlockPool
from workers.cache.store import BlockStore
from workers.engine.kv_sender import KVSender
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.speculator import Speculator
from workers.engine.steps import BandsComputed
from workers.engine.waiting import WaitingQueue

WRONG, STUCK = "a wrong answer", "it never ended"
PLANTED = {}


def symptom(text, seed):
    """`seed` is only tried first. If a change to the code spoils it, the test finds another."""

    def register(fault):
        PLANTED[fault.__name__] = text, seed, fault

    return register


def wrapper(monkeypatch):
    """`@wrap(owner)` puts the function in place of its namesake, which it gets as `real`."""

    def wrap(owner, function):
        real = getattr(owner, function.__name__)
        monkeypatch.setattr(owner, function.__name__, lambda *a, **k: function(real, *a, **k))

    return lambda owner: functools.partial(wrap, owner)


@symptom(STUCK, seed=40)
def an_idle_context_worker_does_not_reap(wrap):
    @wrap(KVSender)
    def written(real, sender, event, now):
        return real(sender, event, now) if sender._scheduler.running else []


@symptom(WRONG, seed=74)
def a_block_is_freed_under_a_queued_step(wrap):
    @wrap(Scheduler)
    def schedule(real, scheduler, *arguments):
        step = real(scheduler, *arguments)
        for lease in step.leases if step else ():
            lease.holders -= 1
        return step

    @wrap(Scheduler)
    def settle(real, scheduler, step, *arguments):
        for lease in step.leases:
            lease.holders += 1 if lease.holders > 0 else 2  # It was freed already.
        return real(scheduler, step, *arguments)


@symptom(WRONG, seed=21)
def granted_blocks_are_freed_on_a_timer(wrap):
    @wrap(Receiver)
    def tick(real, receiver, now):
        stops = [Notice(transfer, Progress.STOPPED) for transfer in receiver.quarantined()]
        return [each for stop in stops for each in receiver.receive(stop, now)] + real(
            receiver, now
        )


@symptom(STUCK, seed=5)
def a_sender_that_is_out_of_reach_for_good_is_kept(wrap):
    @wrap(Receiver)
    def unreached(real, receiver, now):
        return []


@symptom(STUCK, seed=3)
def a_failed_reservation_keeps_a_part(wrap):
    @wrap(BlockStore)
    def acquire(real, store, wanted):
        if (pages := real(store, wanted)) is None:
            for pool in filter(lambda pool: pool.available, store.pools):
                pool.take()
        return pages


@symptom("a request starves", seed=979)
def split_requests_run_ahead_of_an_earlier_local_one(wrap):
    @wrap(WaitingQueue)
    def next_to_receive(real, queue, running, *arguments):
        blind = WaitingQueue()
        for sequence in filter(lambda each: each.prefiller or each.lease, queue):
            blind.add(sequence)
        return real(blind, [each for each in running if each.position], *arguments)


@symptom("a stream waits for a prefill", seed=61)
def a_stream_is_admitted_only_between_prefills(wrap):
    @wrap(Scheduler)
    def _admit(real, scheduler, *arguments):
        if not any(each.unscheduled > 1 for each in scheduler.running):
            real(scheduler, *arguments)


@symptom("a page outside the arena", seed=8)
def ranks_agree_on_a_quota_in_bytes(wrap):
    @wrap(worker)
    def agree(real, budgets):
        return [budget.accept(budget.propose()) for budget in budgets]


@symptom(WRONG, seed=131)
def a_rebalance_moves_a_held_block(wrap):
    @wrap(BlockPool)
    def hold(real, pool, page):
        was_idle = pool.extent(page) in pool.idle_extents
        real(pool, page)
        if was_idle:
            pool.idle_extents[pool.extent(page)] = None

    @wrap(BlockPool)
    def remove_extent(real, pool, extent):
        if not pool.holders.keys() & pool.pages(extent):
            return real(pool, extent)
        del pool.idle_extents[extent]
        return []


@symptom(WRONG, seed=3)
def a_recurrent_state_is_taken_to_hold_the_accepted_tokens(wrap):
    @wrap(Speculator)
    def accept(real, speculator, *arguments):
        speculator.replays = False
        return real(speculator, *arguments)


@symptom(STUCK, seed=432)
def blocks_are_granted_to_a_sender_that_has_exited(wrap):
    @wrap(Engine)
    def turn(real, engine, events, now):
        engine._exited.clear()
        return real(engine, events, now)


@symptom(WRONG, seed=2)
def a_band_leaves_before_it_is_computed(wrap):
    @wrap(KVSender)
    def send_bands(real, sender, event, *arguments):
        one_more = min(event.bands + 1, MOST_BANDS - 1)
        return real(sender, BandsComputed(event.watch, one_more), *arguments)
