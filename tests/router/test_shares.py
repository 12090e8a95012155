"""Tenants and priorities, over a real dispatcher whose worker gives each stream a token a step."""

import itertools
import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from router.dispatch.accounts import Usage
from router.dispatch.dispatcher import Dispatcher, Job, Terms
from router.dispatch.registry import WorkerRegistry
from router.dispatch.shares import Shares
from router.settings import RouterSettings, Tenant
from tests.router.test_dispatcher import worker
from workers.protocol import Cancel, Finish, Report, Role, Sampling, Token
from workers.settings import WorkerSettings

CHAT, BATCH = Tenant("chat", weight=3), Tenant("batch")
SLOTS, NUMBERS = 64, itertools.count()


class Server:
    def __init__(self, *tenants):
        registry = WorkerRegistry(RouterSettings(tenants=tenants))
        registry.workers["w"] = worker(Role.GENERATION, 0)
        self.dispatcher = Dispatcher(registry, f"router-{next(NUMBERS)}")
        self.now = 0
        self.decoders = {}
        self.shares, self.running, self.tokens = Shares(self.dispatcher), {}, Counter()

    def ask(self, tenant, tokens=20, priority=0, n=1):
        def deliver(token):
            self.tokens[tenant.name] += 1

        job = Job([1], Sampling(tokens), n, deliver, terms=Terms(tenant, priority))
        self.take(self.shares.submit(job, range(n), self.now))
        return job

    def take(self, posts):
        for post in posts:
            message = post.message
            if isinstance(message, Cancel):
                self.running.pop(message.request, None)
            else:
                self.running[message.request.id] = message.request, len(message.request.tokens) - 1
                self.decoders[message.request.id] = post.peer.incarnation

    def step(self):
        for name, (request, at) in list(self.running.items()):
            finish = Finish.LENGTH if at + 1 == request.sampling.max_tokens else None
            tokens = [Token(name, sample, at, 7, finish) for sample in request.samples]
            self.dispatcher.receive(Report(self.decoders[name], None, tokens, []))
            self.running[name] = request, at + 1
            if finish:
                del self.running[name]
        self.take(self.shares.tick(self.now))


def test_tokens_follow_the_weights_and_an_idle_share_goes_to_the_others():
    server = Server(CHAT, BATCH)
    for _ in range(400):
        server.ask(BATCH)
    assert len(server.running) == SLOTS
    for number in range(400):
        server.ask(CHAT, 5 + number % 30)
    for _ in range(100):
        server.step()
        assert len(server.running) == SLOTS
    assert server.tokens["chat"] / server.tokens["batch"] == pytest.approx(3, rel=0.05)


def test_a_light_tenant_takes_a_slot_and_passes_the_flood_which_then_finishes():
    server = Server(CHAT, BATCH)
    flood = [server.ask(BATCH) for _ in range(200)]
    server.step()
    chat = server.ask(CHAT)
    assert chat.attempts and len(server.running) == SLOTS
    assert sum(job.standing < chat.standing for job in flood if job.attempts) <= 1
    while server.running:
        server.step()
    assert all(job.outputs == [[7] * 20] for job in [*flood, chat])


def test_low_priority_yields_within_a_tenant_and_never_to_another():
    server = Server(CHAT, BATCH)
    chats = [server.ask(CHAT, priority=5) for _ in range(48)]
    low = [server.ask(BATCH, priority=1) for _ in range(20)]
    urgent = [server.ask(BATCH, priority=-9) for _ in range(20)]
    assert all(job.attempts for job in chats + urgent[:16]) and not any(j.attempts for j in low)


def test_one_tenant_is_held_back_only_once_priorities_are_used():
    server = Server(BATCH)
    jobs = [server.ask(BATCH) for _ in range(100)]
    assert len(server.running) == 100
    urgent = server.ask(BATCH, priority=-1)
    assert len(server.running) == SLOTS and urgent.attempts and urgent.standing < jobs[0].standing


@pytest.mark.parametrize("priority", [-1, 1])
@pytest.mark.parametrize("through", [0, 1], ids=["this router", "another router"])
def test_a_priority_that_has_ended_holds_no_later_request_back(priority, through):
    server, _ = routers = Server(BATCH), Server(BATCH)
    routers[through].ask(BATCH, 3, priority)
    exchange(routers)
    together(routers, 3)
    exchange(routers)
    standings = [server.ask(BATCH).standing for _ in range(100)]
    assert len(server.running) == 100
    assert standings == sorted(set(standings))
    assert {each.due_us for each in standings} == {0}


def test_a_backlog_waits_for_the_next_urgent_request_only_briefly():
    server = Server(BATCH)
    for _ in range(100):
        server.ask(BATCH)
    server.ask(BATCH, 1, priority=-1)
    server.step()
    assert len(server.running) == SLOTS
    server.now += 10
    server.step()
    assert len(server.running) == 100


def test_a_lone_tenants_requests_beside_a_priority_are_not_passed_by_later_ones():
    server = Server(BATCH)
    server.ask(BATCH, 1, priority=-1)
    *_, earlier = [server.ask(BATCH, 1) for _ in range(40)]
    server.step()
    assert server.ask(BATCH).standing > earlier.standing


@pytest.mark.parametrize(("tenant", "priority", "passes"), [(BATCH, -1, False), (CHAT, 0, True)])
def test_only_another_tenants_prompt_changes_splitting_and_pacing(tenant, priority, passes):
    server = Server(CHAT, BATCH)
    context = server.dispatcher.registry.workers["c"] = worker(Role.CONTEXT, 0)
    for server.now in range(30):
        server.ask(BATCH)
    server.ask(tenant, priority=priority)
    *_, (request, _) = server.running.values()
    assert request.standing.is_light == (context.reserved_s > 0) == passes


def test_a_flood_through_another_router_makes_a_tenant_light():
    busy, other = routers = Server(CHAT, BATCH), Server(CHAT, BATCH)
    for _ in range(100):
        busy.ask(BATCH)
    exchange(routers)
    assert other.ask(CHAT).standing.is_light


def test_tenants_that_both_fill_their_small_shares_are_not_light():
    one, two = Tenant("one"), Tenant("two")
    server = Server(one, two)
    handle = server.dispatcher.registry.workers["w"]
    handle.info = replace(handle.info, settings=WorkerSettings(max_batch_size=4))
    jobs = [server.ask(tenant, 9 + n) for n in range(20) for tenant in (one, two)]
    while server.running:
        server.step()
    assert not any(job.standing.is_light for job in jobs)


def test_a_floods_prompt_is_passed_for_a_minute_at_most():
    server = Server(CHAT, BATCH)
    *_, last = [server.ask(BATCH) for _ in range(SLOTS)]
    server.now += 50
    assert server.ask(CHAT).standing < last.standing
    server.now += 11
    assert server.ask(CHAT).standing > last.standing


def test_a_prompt_does_not_pass_its_own_tenants_as_that_tenants_load_falls():
    server = Server(CHAT, BATCH)
    *leaving, earlier = [server.ask(BATCH) for _ in range(40)]
    for job in leaving:
        server.take(server.shares.cancel(job, [0]))
    assert server.ask(BATCH).standing > earlier.standing


def test_an_old_stream_of_low_priority_puts_its_tenant_before_no_other():
    server = Server(CHAT, BATCH)
    server.ask(BATCH, priority=1)
    server.step()
    server.now += 300
    chat = server.ask(CHAT)
    assert server.ask(BATCH).standing > chat.standing


def test_a_job_with_more_samples_than_slots_runs_and_others_count_slots_held_elsewhere():
    server = Server(CHAT, BATCH)
    assert server.ask(BATCH, n=128).attempts
    server = Server(CHAT, BATCH)
    flood = [server.ask(BATCH) for _ in range(99)]
    server.take(server.shares.hear([{"chat": Usage(10, 0, math.inf)}], 0))
    server.step()
    assert sum(bool(job.attempts) for job in flood) == SLOTS - 10


def together(routers, steps):
    for _ in range(steps):
        for one, other in routers, routers[::-1]:
            one.step()
            one.take(one.shares.hear([other.shares.usage], 0))


def exchange(routers):
    """All speak before any has heard."""
    usages = {router: router.shares.usage for router in routers}
    for router in routers:
        router.take(router.shares.hear([usages[r] for r in routers if r is not router], 0))


def test_a_backlog_on_one_router_starves_no_request_on_another():
    busy, other = routers = Server(CHAT, BATCH), Server(CHAT, BATCH)
    for n in range(1000):
        busy.ask(BATCH, 10 + n % 30), other.ask(BATCH, 10 + n % 30) if n > 500 else None
        together(routers, n == 500)
    together(routers, 60)
    assert len(busy.running) == pytest.approx(SLOTS / 2, abs=3) == len(other.running)


@given(st.lists(st.sampled_from([0.1, 1, 2, 3, 100]), min_size=3, max_size=3), st.data())
def test_routers_that_take_the_same_spare_slots_do_not_both_give_way(weights, data):
    tenants = [Tenant(str(number), weight=weight) for number, weight in enumerate(weights)]
    routers = [Server(*tenants) for _ in range(data.draw(st.integers(2, 3)))]
    for router, tenant in itertools.product(routers, tenants):
        jobs, n = data.draw(st.sampled_from([(0, 1), (1, 1), (70, 1), (20, 4)]))
        priority = data.draw(st.integers(0, 1))
        for _ in range(jobs):
            router.ask(tenant, priority=priority, n=n)
    running = []
    for _ in range(12):
        exchange(routers)
        running.append([set(router.running) for router in routers])
    assert running[-1] == running[-3]


@pytest.mark.parametrize("n", [1, 4])
def test_a_flood_on_two_routers_makes_room_for_a_light_tenant_and_leaves_none_idle(n):
    *busy, other = routers = [Server(CHAT, BATCH) for _ in range(3)]
    for router in busy * (SLOTS // 2 // n):
        router.ask(BATCH, n=n)
    other.ask(CHAT)
    exchange(routers), exchange(routers)
    assert sum(len(router.running) for router in busy) == SLOTS // n - 1


def test_an_urgent_request_takes_a_slot_from_another_router():
    busy, other = routers = Server(CHAT), Server(CHAT)
    for _ in range(100):
        busy.ask(CHAT, 500)
    together(routers, 2)
    other.ask(CHAT, 500, priority=-5)
    busy.take(busy.shares.hear([other.shares.usage], 0))
    assert (len(busy.running), len(other.running)) == (SLOTS - 1, 1)


def test_a_stream_that_was_paused_keeps_its_place():
    server = Server(CHAT, BATCH)
    first, *_ = [server.ask(CHAT, 100 if not n else 5) for n in range(1000)]
    server.take(server.shares.cancel(first, [0]) + server.shares.submit(first, [0], 0))
    for _ in range(10):
        server.step()
    assert first.outputs[0]


def test_requests_that_wait_for_an_upgrade_do_not_pause_the_answer_that_it_waits_for():
    server = Server(CHAT)
    old = server.ask(CHAT, 5, priority=1)
    server.dispatcher.registry.retiring = old.terms.version
    for _ in range(2 * SLOTS):
        server.ask(CHAT)
    for _ in range(5):
        server.step()
    assert len(old.outputs[0]) == 5


def test_urgent_prompts_on_another_router_do_not_keep_a_tenant_from_its_share():
    one, other = routers = Server(CHAT, BATCH), Server(CHAT, BATCH)
    for _ in range(200):
        one.ask(BATCH, 500)
    other.ask(CHAT)  # It takes no step, so it stays a prompt.
    exchange(routers)
    later = [one.ask(CHAT, priority=1) for _ in range(60)]
    exchange(routers), exchange(routers)
    assert sum(bool(job.attempts) for job in later) == 47


def test_a_tenant_whose_share_is_less_than_a_slot_is_served_through_another_router():
    heavy = Tenant("heavy", weight=1000)
    busy, other = routers = Server(heavy, BATCH), Server(heavy, BATCH)
    for number in range(1000):
        busy.ask(heavy, 5 + number % 30)
    together(routers, 2)
    light = other.ask(BATCH)
    together(routers, 25)
    assert light.outputs == [[7] * 20]


def test_one_job_that_took_all_slots_makes_room_for_another_tenant():
    server = Server(CHAT, BATCH)
    large = server.ask(BATCH, n=SLOTS)
    assert server.ask(CHAT).attempts and not large.attempts
    server.step()
    assert large.attempts
