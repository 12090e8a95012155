"""One run: clients, the real router, a supervisor and faults, and the checks at the end."""

import itertools
import math
import random
from collections import Counter

from router.dispatch.dispatcher import Dispatcher, Job
from router.dispatch.health import HealthMonitor
from router.dispatch.registry import WorkerHandle, WorkerRegistry
from router.errors import ApiError
from tests.simulator import model
from tests.simulator.network import Clock, Network
from tests.simulator.scenario import Scenario
from tests.simulator.worker import Worker
from workers.protocol import PING_S, Role

_ROUTER = "router"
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
        self.ask, self.error, self.left = ask, None, False
        self.received = [[] for _ in range(ask.n)]
        self.job = Job(ask.prompt, ask.sampling, ask.n, self._deliver, repr(ask.at_s))
        self._world = world
        world.plan(ask.at_s, self._submit)
        if ask.leaves_after_s is not None:
            world.plan(ask.at_s + ask.leaves_after_s, self._leave)
            if ask.returns:
                world.plan(ask.at_s + 2 * ask.leaves_after_s, self._submit)

    def check(self, scenario):
        for sample, received in enumerate(self.received):
            right = model.expected(
                scenario.groups, scenario.block_tokens, self.ask.prompt, self.ask.sampling, sample
            )
            right = right[: len(received)] if self.left or self.error else right
            assert [(t.token, t.logprobs.logprob) for t in received] == right, "a wrong answer"

    def _submit(self):
        self.left = False
        unfinished = [n for n, got in enumerate(self.received) if not (got and got[-1].finish)]
        if not self.error:
            self._world.send(self._world.dispatcher.submit(self.job, unfinished))

    def _leave(self):
        self.left = True
        self._world.send(self._world.dispatcher.cancel(self.job, range(self.job.n)))

    def _deliver(self, item):
        assert not (self.left or self.error), "something came after the end"
        if isinstance(item, ApiError):
            self.error = item
        else:
            self.received[item.sample].append(item)


class World:
    def __init__(self, seed):
        self.rng, self.clock = random.Random(seed), Clock()
        self.scenario = scenario = Scenario(self.rng)
        self.network = Network(self.clock, self.rng, scenario.latency_s)
        self.dispatcher = Dispatcher(WorkerRegistry(scenario.router))
        self.health = HealthMonitor(self.dispatcher)
        self.ports, self.workers = {}, {}
        self._settings_roles = {}  # handle -> the role whose settings it has
        self._numbers = itertools.count()
        self._planned = 0
        self._seen = Counter()
        for role, count in scenario.counts.items():
            for _ in range(count):
                self._start(f"{role}-{next(self._numbers)}", role, role)
        # As the server does, refuse what one of the roles could never hold.
        longest = min(handle.peer.max_seq_len for handle in self._settings_roles)
        self._clients = [Client(self, ask) for ask in scenario.asks(longest)]
        for at_s, fault in scenario.faults:
            self.plan(at_s, self._strike, fault)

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

    def register(self, worker, rank):
        name = f"port-{next(self._numbers)}"
        self.ports[name] = worker, rank
        return name

    def send(self, posts, source=_ROUTER):
        for post in posts:
            target = self.workers[post.peer.address]
            self.network.send(source, target.name, target.receive, post.message)

    def report(self, worker, report):
        self.network.send(worker.name, _ROUTER, self._receive, report)

    def _receive(self, report):
        self.send(self.health.receive(report))

    def _tick(self):
        roles = {handle: handle.role for handle in self._settings_roles}
        self.send(self.health.tick())
        self._seen["role changes"] += sum(h.role is not role for h, role in roles.items())
        for handle in list(self._settings_roles):
            if handle.dead:
                self._end(handle)
        self._ended = self._is_over()
        assert self.clock.now < _PATIENCE_S, f"it never ended: {self._statuses()}"
        self.clock.after(PING_S, self._tick)

    def _start(self, name, role, settings_role):
        worker = Worker(self, f"{name}.{next(self._numbers)}", self.scenario.specs[settings_role])
        self.workers[worker.name] = worker
        handle = WorkerHandle(name, role, worker.info)
        self._settings_roles[handle] = settings_role
        self.send(self.health.join(handle))

    def _end(self, handle):
        """What the supervisor does: give up, kill, confirm the exit, and replace."""
        if (settings_role := self._settings_roles.pop(handle, None)) is None:
            return
        self.send(self.health.give_up(handle))
        self._seen["deaths"] += not handle.draining or handle.silent

        def kill():
            self.workers[handle.peer.address].alive = False
            self.send(self.health.confirm_exit(handle))
            if handle.draining:
                del self.dispatcher.registry.workers[handle.id]
            else:
                self.plan(2 * self.rng.random(), self._start, handle.id, handle.role, settings_role)

        self.plan(self.rng.random() * 0.3, kill)

    def _strike(self, fault):
        rng, handles = self.rng, list(self._settings_roles)
        if fault == "add" or not handles:
            role = rng.choice([role for role, count in self.scenario.counts.items() if count])
            self._start(f"{role}-{next(self._numbers)}", role, role)
            return
        handle, seconds = rng.choice(handles), rng.choice([0.3, 1.2, 3, 6]) * rng.random()
        worker = self.workers[handle.peer.address]
        others = [other.peer.address for other in handles if other is not handle]
        self._seen[fault] += 1
        if fault == "kill":
            worker.alive = False
            self.plan(rng.random() * 0.2, self._end, handle)
        elif fault == "freeze":
            worker.freeze(seconds)
        elif fault == "cut off":
            # A connection to the router that has lost a message is never made again.
            broken = rng.random() < 0.3
            self.network.cut(worker.name, _ROUTER, math.inf if broken else seconds, broken)
            for other in others:
                self.network.cut(worker.name, other, seconds, rng.random() < 0.5)
        elif fault == "partition" and others:
            self.network.cut(worker.name, rng.choice(others), seconds, rng.random() < 0.5)
        elif fault == "lasting partition" and others:
            self.network.cut(worker.name, rng.choice(others), math.inf, lossy=True)
        elif fault == "drain":
            staying = (h for h in handles if h is not handle and not h.draining)
            if handle.role is Role.CONTEXT or any(h.role is handle.role for h in staying):
                self.send(self.health.drain(handle))

    def _statuses(self):
        return {h.id: self.workers[h.peer.address].engine.status() for h in self._settings_roles}

    def _is_over(self):
        if self._planned or any(client.job.attempts for client in self._clients):
            return False
        return not any(getattr(s, key) for s in self._statuses().values() for key in _HELD)

    def _check(self):
        seen = self._seen
        for client in self._clients:
            client.check(self.scenario)
            if client.error:
                troubles = sum(seen[key] for key in ("kill", "freeze", "cut off"))
                troubles += 2 * seen["lasting partition"]  # Each side may be missed by the other.
                waited = "No worker" in str(client.error)
                assert client.error.status == 503
                assert troubles >= 3 or (troubles and waited), f"{client.error} For no reason."
            seen["errors" if client.error else "answers"] += 1
        for handle in self._settings_roles:
            assert not (handle.streams or handle.grants or handle.prefill_tokens)
            for store in self.workers[handle.peer.address].engine.cache.stores:
                store.check()
        for worker in self.workers.values():
            status = worker.engine.status()
            seen["writes"] += status.bytes_received
            seen["failed transfers"] += status.transfers_failed
            seen["preemptions"] += status.preemptions
        seen["recoveries"] += self.dispatcher.recoveries
        seen["moved streams"] += sum(len(c.job.path.decoders) > 1 for c in self._clients)
