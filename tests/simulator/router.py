"""A router's process, or the supervisor's view of the workers: the real decisions, on a clock."""

from router.dispatch.dispatcher import Dispatcher
from router.dispatch.health import HealthMonitor
from router.dispatch.registry import WorkerRegistry
from router.dispatch.shares import Shares


class Router:
    def __init__(self, world, name, supervises=False):
        self.name = name
        self.alive = True
        self.members = []
        self._world = world
        self.dispatcher = Dispatcher(WorkerRegistry(world.scenario.router), name)
        self.health = HealthMonitor(self.dispatcher, name, supervises, dispatches=not supervises)
        self.shares = Shares(self.dispatcher)
        self._usage = {}  # by router

    def send(self, posts):
        self._world.send(posts, self.name)

    def receive(self, report):
        if self.alive:
            self.send(self.health.receive(report))

    def follow(self, members, is_unchanged):
        """It makes way for a successor if it cannot hear a worker that the supervisor can."""
        if self.alive and is_unchanged and self.health.is_cut_off(members):
            self._world.replace_router(self)
        elif self.alive and not is_unchanged:
            self.send(self.health.follow(members, self._world.rng))

    def hear(self, other, usage):
        self._usage[other] = usage
        if self.alive:
            living = [usage for each, usage in self._usage.items() if each.alive]
            self.send(self.shares.hear(living, self._world.clock.now))

    def tick(self):
        world = self._world
        self.hear(self, {})  # A dead router's usage goes even if no other speaks.
        self.send(self.health.tick() + self.shares.tick(world.clock.now))
        for other in (each for each in world.routers if each is not self):
            world.network.send(
                self.name, other.name, lambda m, to=other: to.hear(*m), (self, self.shares.usage)
            )
