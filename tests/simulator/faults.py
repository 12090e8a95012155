"""Faults to plant in the real code, each by wrapping a method, with the symptom that it causes."""

import functools
from dataclasses import replace

from tests.simulator import worker
from transceiver.layout import MOST_BANDS
from transceiver.messages import Notice, Progress
from transceiver.receiver import Receiver
from workers.engine.kv_sender import KVSender
from workers.engine.lender import Lender
from workers.engine.loop import Engine
from workers.images.remote import RemoteEncoders
from workers.kv import manager
from workers.kv.copies import Copies
from workers.kv.disk.reader import DiskReader
from workers.kv.pool import BlockPool
from workers.kv.store import BlockStore
from workers.scheduler.adapters import AdapterSupply
from workers.scheduler.admission import Admission
from workers.scheduler.images import ImageSupply
from workers.scheduler.loading import PrefixLoader
from workers.scheduler.requests import Requests
from workers.scheduler.rule_book import RuleBook
from workers.scheduler.scheduler import Scheduler
from workers.scheduler.waiting import WaitingQueue
from workers.spec_decode.speculator import Speculator
from workers.steps import BandsComputed, Forward

WRONG = "a wrong answer"
STUCK = "it never ended"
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
    @wrap(Requests)
    def end(real, requests, sequence):
        real(requests, sequence)
        for step in requests.in_flight:
            while step.orphaned:
                requests._cache.release(step.orphaned.pop())


@symptom(WRONG, seed=161)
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
    def acquire(real, store, *arguments):
        if (pages := real(store, *arguments)) is None:
            for pool in filter(lambda pool: pool.available, store.pools):
                pool.take()
        return pages


@symptom("a request starves", seed=489)
def split_requests_run_ahead_of_an_earlier_local_one(wrap):
    @wrap(WaitingQueue)
    def next_to_receive(real, queue, running, pausable, *arguments):
        blind = WaitingQueue()
        for sequence in filter(lambda each: each.prefiller or each.lease, queue):
            blind.add(sequence)
        return real(blind, [each for each in running if each.has_begun], [], *arguments)


@symptom("a stream waits for a prefill", seed=183)
def a_stream_is_admitted_only_between_prefills(wrap):
    @wrap(Admission)
    def admit(real, admission, *arguments):
        table = admission._table
        if any(table.unscheduled_of(each) > 1 for each in table.running):
            return []
        return real(admission, *arguments)


@symptom("a page outside the arena", seed=8)
def ranks_agree_on_a_quota_in_bytes(wrap):
    @wrap(worker)
    def agree(real, budgets):
        return [budget.accept(budget.propose()) for budget in budgets]


@symptom(WRONG, seed=42)
def a_rebalance_moves_a_held_block(wrap):
    @wrap(BlockPool)
    def _hold_first(real, pool, page):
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


@symptom(WRONG, seed=6)
def a_recurrent_state_is_taken_to_hold_the_accepted_tokens(wrap):
    @wrap(Speculator)
    def _accept(real, speculator, *arguments):
        speculator._replays = False
        return real(speculator, *arguments)


@symptom(STUCK, seed=248)
def blocks_are_granted_to_a_sender_that_has_exited(wrap):
    @wrap(Engine)
    def turn(real, engine, events, now):
        engine._intake.exited_peers.clear()
        return real(engine, events, now)


@symptom(WRONG, seed=2)
def a_band_leaves_before_it_is_computed(wrap):
    @wrap(KVSender)
    def send_bands(real, sender, event, *arguments):
        one_more = min(event.bands + 1, MOST_BANDS - 1)
        return real(sender, BandsComputed(event.watch, one_more), *arguments)


@symptom("rules that are not compiled", seed=10)
def a_request_runs_before_its_grammar_is_compiled(wrap):
    @wrap(RuleBook)
    def uncompiled(real, rule_book):
        return set()


@symptom(WRONG, seed=4)
def a_penalty_misses_the_token_that_was_pending(wrap):
    @wrap(Scheduler)
    def sample(real, scheduler, step):
        sample = real(scheduler, step)
        if step.has_pending_tokens:
            sample.last_tokens[:] = [step.sequences[span].tokens[-2] for span in sample.spans]
        return sample


@symptom(WRONG, seed=86)
def a_row_that_runs_ahead_takes_a_draw_for_anothers_draft(wrap):
    @wrap(Speculator)
    def _hold_back_drafting_rows(real, speculator, step, *arguments):
        real(speculator, replace(step, forward=Forward.of([], [], [], [])), *arguments)


@symptom(WRONG, seed=67)
def a_block_that_was_not_read_counts_as_loaded(wrap):
    @wrap(DiskReader)
    def finish_read(real, reader, number, failed, now):
        return real(reader, number, set(), now)


@symptom(WRONG, seed=17)
def a_staging_extent_is_used_before_its_copy_has_ended(wrap):
    @wrap(Copies)
    def add(real, copies, *arguments):
        real(copies, *arguments)
        return 0


@symptom(WRONG, seed=67)
def a_block_is_lent_before_it_has_reached_the_device(wrap):
    @wrap(Lender)
    def send(real, lender, now):
        for loan in lender._loans.values():
            loan.lease.fence = 0
        return real(lender, now)


@symptom(STUCK, seed=1)
def a_request_waits_for_a_hung_disk(wrap):
    @wrap(PrefixLoader)
    def tick(real, loader, now):
        return []


@symptom(WRONG, seed=0)
def a_blocks_key_does_not_name_its_image(wrap):
    @wrap(manager)
    def image_marks(real, fingerprint, images):
        return {}


@symptom("a cut image", seed=43)
def a_chunk_ends_inside_an_image_with_two_way_attention(wrap):
    @wrap(ImageSupply)
    def keep_runs_whole(real, supply, rows, counts):
        return rows, counts


@symptom(STUCK, seed=70)
def a_request_waits_for_a_dead_encoder(wrap):
    @wrap(RemoteEncoders)
    def lose(real, encoders, *arguments):
        return []


@symptom(WRONG, seed=11)
def a_blocks_key_does_not_name_its_adapter(wrap):
    @wrap(manager)
    def block_salt(real, salt, adapter):
        return salt


@symptom(WRONG, seed=142)
def an_adapter_loses_its_slot_while_a_sequence_runs_on_it(wrap):
    @wrap(AdapterSupply)
    def _busy_slots(real, supply):
        return set()
