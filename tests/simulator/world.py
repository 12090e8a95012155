"""One run: clients, the real routers, a supervisor and faults, and the checks at the end."""

import functools
import itertools
import math
import random
from collections import Counter

from msgspec.structs import replace

from disagg.plan.network import Clock, Network
from router.dispatch.dispatcher import Job, Terms
from router.dispatch.registry import WorkerHandle
from router.errors import ApiError
from tests.simulator import model
from tests.simulator.adapters import UNREADABLE
from tests.simulator.autoscaler import SimulatedAutoscaler
from tests.simulator.disk import Mount
from tests.simulator.images import BROKEN
from tests.simulator.router import Router
from tests.simulator.scenario import Scenario
from tests.simulator.worker import EncodeWorker, Worker
from workers.protocol import PING_S, Encode, Fetch, Load, ResetCache, Role, RouterGone, Submit

_PATIENCE_S = 300
_HELD = ("running", "waiting", "blocks_in_use", "slots_in_use", "transfers_in_flight")


def simulate(seed):
    """Returns a count of what happened. Raises, with the seed, if anything went wrong."""
    try:
        return World(seed).run()
    except Exception as error:
        error.add_note(f"Replay it with: python -m tests.simulator --first {seed} --seeds 1")
        raise


class Client:
    def __init__(self, world, ask):
        self.ask = ask
        self.error = None
        self.left = False
        self.received = [[] for _ in range(ask.n)]
        self.job = Job(
            ask.prompt,
            ask.sampling,
            ask.n,
            self._deliver,
            repr(ask.at_s),
            ask.images,
            Terms(*ask.terms, adapter=ask.adapter),
        )
        self._world = world
        self.right_answer = functools.cache(self._compute_answer)
        self.router = None
        world.plan(ask.at_s, self._submit)
        if ask.leaves_after_s is not None:
            world.plan(ask.at_s + ask.leaves_after_s, self._leave)
            if ask.returns:
                world.plan(ask.at_s + 2 * ask.leaves_after_s, self._submit)

    def _compute_answer(self, sample):
        ask = self.ask
        scenario = self._world.scenario
        shape = scenario.groups, scenario.block_tokens
        return model.expected(*shape, ask.prompt, ask.sampling, sample, ask.images, ask.adapter)

    def check(self):
        for sample, received in enumerate(self.received):
            right = self.right_answer(sample)
            if self.left or self.error or not self.router.alive:
                right = right[: len(received)]
            assert [(t.token, t.logprobs.logprob) for t in received] == right, "a wrong answer"

    def _submit(self):
        self.left = False
        unfinished = [n for n, got in enumerate(self.received) if not (got and got[-1].finish)]
        self.router = self.router or self._world.rng.choice(self._world.routers)
        router = self.router
        if router.alive and not self.error:
            router.send(router.shares.submit(self.job, unfinished, self._world.clock.now))

    def _leave(self):
        self.left = True
        if self.router.alive:
            self.router.send(self.router.shares.cancel(self.job, range(self.job.n)))

    def _deliver(self, item):
        assert not (self.left or self.error), "something came after the end"
        if isinstance(item, ApiError):
            self.error = item
        else:
            self.received[item.sample].append(item)


class World:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.clock = Clock()
        scenario = Scenario(self.rng)
        if seed % 2:
            scenario.add_store()
        if seed % 9 in (0, 7):
            scenario.add_images()
        if seed % 13 in (7, 11, 12):
            scenario.add_adapters()
        self.scenario = scenario
        self._has_bursts = seed % 5 == 3
        self.network = Network(self.clock, self.rng, scenario.latency_s)
        self.mount = Mount(scenario)
        self._supervisor = Router(self, "supervisor", supervises=True)
        self.health = self._supervisor.health
        self._thaws_s = 0.0
        self._published = {}
        self.ports = {}
        self.workers = {}
        self.routers = []
        self._settings_roles = {}  # handle -> the role whose settings it has
        self._numbers = itertools.count()
        self._planned = 0
        self._seen = Counter()
        for role, count in scenario.counts.items():
            for _ in range(count):
                self._start(f"{role}-{next(self._numbers)}", role, role)
        # Routers start after the workers, or a shorter list would reach them after the whole one.
        self.routers = [Router(self, f"router-{n}") for n in range(scenario.routers)]
        self._everyone = {each.name: each for each in (self._supervisor, *self.routers)}
        for router in self.routers:  # A router takes no client before it has the list.
            router.follow(self.health.members(), False)
        # As the server does, refuse what one of the roles could never hold.
        longest = min(handle.peer.max_seq_len for handle in self._settings_roles)
        self._clients = [Client(self, ask) for ask in scenario.asks(longest)]
        self._by_label = {client.job.label: client for client in self._clients}
        for at_s, fault in scenario.faults:
            self.plan(at_s, self._strike, fault)
        self._autoscaler = None
        if seed % 19 in (14, 15, 16, 18):
            registry = self._supervisor.dispatcher.registry
            self._autoscaler = SimulatedAutoscaler(self, registry, self._start, seed)

    def run(self):
        self._ended = False
        self.clock.after(self.rng.random() * PING_S, self._tick)
        while not self._ended:
            self.clock.step()
        self._check()
        return self._seen

    def plan(self, delay_s, action, *arguments):
        """Something that happens in the router, and that the run must wait for."""

        def act():
            self._planned -= 1
            action(*arguments)

        self._planned += 1
        self.clock.after(delay_s, act)

    def truth(self, request, sample):
        """The prompt and the right answer."""
        client = self._by_label[request.partition("/")[0]]
        return (*client.ask.prompt, *(token for token, _ in client.right_answer(sample)))

    def register(self, worker, rank):
        name = f"port-{next(self._numbers)}"
        self.ports[name] = worker, rank
        return name

    def send(self, posts, source="supervisor"):
        for post in posts:
            target = self.workers[post.peer.address]
            self.network.send(source, target.name, target.receive, self._in_burst(post.message))
            chance = self.scenario.holder_faults if isinstance(post.message, Fetch) else 0
            if chance and self.rng.random() < chance:
                self._seen["holders lost"] += 1
                fault = self.rng.choice(["kill", "freeze"])
                self.plan(3 * self.network.delay_s(), self._strike, fault, target.name)
            if (
                isinstance(post.message, Encode)
                and self.rng.random() < self.scenario.encoder_faults
            ):
                self._seen["encoders lost"] += 1
                fault = self.rng.choice(["kill", "freeze", "lasting partition"])
                self.plan(0.1 * self.rng.random(), self._strike, fault, target.name)
        if source == "supervisor":
            self._publish()

    def _in_burst(self, message):
        """The real policy finds no burst worth waiting for, since these answers are short."""
        if not (self._has_bursts and isinstance(message, Submit) and message.prefiller):
            return message
        if len(message.request.tokens) > message.request.prompt_tokens:
            return message
        return replace(message, burst_s=self.rng.choice([0, 0.1, 2, 10 * _PATIENCE_S]))

    def replace_router(self, old):
        self._seen["routers replaced"] += 1
        old.alive = False
        new = Router(self, f"successor-{next(self._numbers)}")
        self.routers[self.routers.index(old)] = new
        self._everyone[new.name] = new
        new.follow(self.health.members(), False)
        if self.rng.random() < 0.9:  # Otherwise the workers must find out by their own clocks.
            self.plan(
                self.rng.random(), lambda: self.send(self.health.broadcast(RouterGone(old.name)))
            )

    def _publish(self, is_heartbeat=False):
        members = self.health.members()
        for router in self.routers:
            is_unchanged = self._published.get(router) == members
            self._published[router] = members
            if is_heartbeat or not is_unchanged:
                deliver = functools.partial(router.follow, is_unchanged=is_unchanged)
                self.network.send("supervisor", router.name, deliver, members)

    def report(self, worker, address, report):
        self.network.send(worker.name, address, self._everyone[address].receive, report)

    def _tick(self):
        for router in self.routers:
            router.tick()
        if self.clock.now >= self._thaws_s:
            roles = {handle: handle.role for handle in self._settings_roles}
            if self._autoscaler:
                self._seen.update(self._autoscaler.tick())
            self.send(self.health.tick())
            self._publish(is_heartbeat=True)
            self._seen["role changes"] += sum(h.role is not role for h, role in roles.items())
            for handle in list(self._settings_roles):
                if handle.dead:
                    self._end(handle)
        self._ended = self._is_over()
        assert self.clock.now < _PATIENCE_S, f"it never ended: {self._statuses()}"
        self.clock.after(PING_S, self._tick)

    def _start(self, name, role, settings_role):
        kind = EncodeWorker if role is Role.ENCODE else Worker
        worker = kind(self, f"{name}.{next(self._numbers)}", self.scenario.specs[settings_role])
        self.workers[worker.name] = worker
        handle = WorkerHandle(name, role, worker.info)
        self._settings_roles[handle] = settings_role
        self.send(self.health.join(handle))

    def _end(self, handle):
        """What the supervisor does: give up, kill, confirm the exit, and replace."""
        if self.clock.now < self._thaws_s:
            self.plan(self._thaws_s - self.clock.now + 0.01, self._end, handle)
            return
        if (settings_role := self._settings_roles.pop(handle, None)) is None:
            return
        self.send(self.health.give_up(handle))
        self._seen["deaths"] += not handle.draining or handle.silent

        def kill():
            self.workers[handle.peer.address].alive = False
            self.send(self.health.confirm_exit(handle))
            if handle.draining:
                del self._supervisor.dispatcher.registry.workers[handle.id]
                self._publish()
            else:
                self.plan(2 * self.rng.random(), self._start, handle.id, handle.role, settings_role)

        self.plan(self.rng.random() * 0.3, kill)

    def _strike(self, fault, victim=None):
        rng = self.rng
        handles = list(self._settings_roles)
        if fault == "add" or not handles:
            role = rng.choice([role for role, count in self.scenario.counts.items() if count])
            self._start(f"{role}-{next(self._numbers)}", role, role)
            return
        handle = rng.choice([h for h in handles if h.peer.address == victim] or handles)
        seconds = rng.choice([0.3, 1.2, 3, 6]) * rng.random()
        worker = self.workers[handle.peer.address]
        others = [other.peer.address for other in handles if other is not handle]
        self._seen[fault] += 1
        if fault == "kill":
            worker.alive = False
            self.plan(rng.random() * 0.2, self._end, handle)
            if rng.random() < 0.3:  # A router hears of it late, and goes on naming the worker.
                self.network.cut("supervisor", rng.choice(self.routers).name, seconds, lossy=False)
                self.plan(seconds + self.network.longest_delay_s, lambda: None)
        elif fault == "freeze":
            worker.freeze(seconds)
        elif fault == "cut off":
            # A connection to the router that has lost a message is never made again.
            broken = rng.random() < 0.3
            for name in self._everyone:
                self.network.cut(worker.name, name, math.inf if broken else seconds, broken)
            for other in others:
                self.network.cut(worker.name, other, seconds, rng.random() < 0.5)
        elif fault == "kill a router":
            self.replace_router(rng.choice(self.routers))
        elif fault == "cut a router off":
            self.network.cut(worker.name, rng.choice(self.routers).name, math.inf, lossy=True)
        elif fault == "freeze the supervisor":
            self._thaws_s = self.clock.now + seconds
        elif fault == "partition" and others:
            self.network.cut(worker.name, rng.choice(others), seconds, rng.random() < 0.5)
        elif fault == "lasting partition" and others:
            self.network.cut(worker.name, rng.choice(others), math.inf, lossy=True)
        elif fault == "change a role":
            # The router does this only after a long shift of load, which few scenarios have.
            alike = sum(each.role is handle.role and not each.draining for each in handles)
            if alike > 1 and handle.role is not Role.ENCODE:
                handle.role = Role.CONTEXT if handle.role is Role.GENERATION else Role.GENERATION
                self._seen["role changes"] += 1
                self._publish()
        elif fault == "hang the disk":
            self.mount.hangs_until_s = self.clock.now + rng.choice([seconds, 10 * _PATIENCE_S])
        elif fault == "fill the disk":
            self.mount.is_full_until_s = self.clock.now + seconds
        elif fault == "damage the disk":
            self.mount.damage(rng)
        elif fault == "reset the cache":
            self.send(self.health.broadcast(ResetCache(f"reset-{next(self._numbers)}")))
        elif fault == "drain":
            staying = (h for h in handles if h is not handle and not h.draining)
            if handle.role is not Role.GENERATION or any(h.role is handle.role for h in staying):
                self.send(self.health.drain(handle))

    def _statuses(self):
        return {h.id: self.workers[h.peer.address].engine.status() for h in self._settings_roles}

    def _is_over(self):
        jobs = (client.job for client in self._clients if client.router and client.router.alive)
        if (
            self._planned
            or any(job.attempts for job in jobs)
            or any(r.shares.waiting for r in self.routers)
        ):
            return False
        if any(self.workers[h.peer.address].features.slots_in_use for h in self._settings_roles):
            return False
        return not any(getattr(s, key) for s in self._statuses().values() for key in _HELD)

    def _cannot_be_read(self, image):
        """With two-way attention, a window's pool may be too small for a run of placeholders."""
        caches = [each.engine.cache for each in self.workers.values() if isinstance(each, Worker)]
        runs = [range(start, start + count) for start, count in image.runs]
        fits = all(cache.fits_in_one_step(run) for cache in caches for run in runs)
        return image.data == BROKEN or (self.scenario.feature_pool.is_two_way and not fits)

    def _check(self):
        seen = self._seen
        for client in self._clients:
            client.check()
            if client.error and "adapter" in str(client.error):
                assert client.ask.adapter == UNREADABLE
                seen["failed adapters"] += 1
            elif client.error and client.error.status == 500:
                assert any(map(self._cannot_be_read, client.ask.images))
                seen["failed images"] += 1
            elif client.error:
                troubles = sum(
                    seen[key] for key in ("kill", "freeze", "cut off", "cut a router off")
                )
                troubles += 2 * seen["lasting partition"]  # Each side may be missed by the other.
                if PING_S + 2 * self.network.longest_delay_s > self.scenario.router.suspect_after_s:
                    # On such links, a late ping cannot be told from a frozen worker.
                    troubles += sum(not worker.dead for worker in client.job.failed_workers)
                waited = "No worker" in str(client.error)
                assert client.error.status == 503
                assert troubles >= 3 or (troubles and waited), f"{client.error} For no reason."
            seen["errors" if client.error else "answers"] += 1
        for handle in (w for r in self.routers for w in r.dispatcher.registry.workers.values()):
            load = Load(*(getattr(handle, name) for name in Load.__struct_fields__))
            assert load == handle.others
        for handle in (each for each in self._settings_roles if each.role is not Role.ENCODE):
            for store in self.workers[handle.peer.address].engine.cache.stores:
                store.check()
        for worker in self.workers.values():
            status = worker.engine.status()
            if isinstance(worker, EncodeWorker):
                seen["images encoded for peers"] += status.images_encoded
                continue
            seen["images encoded"] += status.images_encoded
            seen["adapters evicted"] += worker.bank.evictions
            seen["steps of several adapters"] += worker.bank.mixed_steps
            seen["paced slices"] += worker.paced_slices
            seen["writes"] += status.bytes_received
            seen["early writes"] += worker.early_writes
            seen["waits for a burst"] += len(worker.waited_for_burst)
            seen["overlapped drafts"] += worker.overlapped_drafts
            seen["failed transfers"] += status.transfers_failed
            seen["disk errors"] += status.disk_errors
            seen["preemptions"] += status.preemptions
            seen["accepted"] += status.accepted_tokens
            seen["rejected"] += status.draft_tokens - status.accepted_tokens
        seen["recoveries"] += sum(each.dispatcher.recoveries for each in self._everyone.values())
        for client in self._clients:
            for first in (received[0] for received in client.received if received):
                assert min(first.hits.values()) >= 0
                seen.update(f"hits: {tier}" for tier, tokens in first.hits.items() if tokens)
            seen["moved streams"] += len({leg.decoder.id for leg in client.job.path.legs}) > 1
