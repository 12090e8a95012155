"""What the supervisor tells of its workers: their states, and the list of events."""

from disagg.routing.history import KEPT_EVENTS, History
from router.control import EventKind
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.health import HealthMonitor
from router.dispatch.registry import State, WorkerRegistry
from router.settings import RouterSettings
from tests.router.test_dispatcher import worker
from workers.protocol import Report, Role


def events(server, who):
    """What a live server lists as having happened to one worker or router, oldest first."""
    listed = server.http.get("/cluster_info").json()["events"]
    return [each["what"] for each in listed if each["who"] == who]


def monitor(supervises=True):
    registry = WorkerRegistry(RouterSettings(suspect_after_s=1))
    return HealthMonitor(Dispatcher(registry), supervises=supervises), registry


def test_a_drained_worker_is_draining_on_every_router_until_it_is_gone():
    supervisor, _ = monitor()
    router, registry = monitor(supervises=False)
    leaving = worker(Role.CONTEXT, 0)
    supervisor.join(leaving)
    supervisor.drain(leaving)
    while not leaving.dead:
        supervisor.tick()
        router.follow(supervisor.members())
        assert registry.workers["context-0"].state is State.DRAINING


def test_silence_its_end_and_a_change_of_role_are_each_recorded_once():
    supervisor, _ = monitor()
    history = History()
    handle = worker(Role.CONTEXT, 0)
    supervisor.join(handle)
    for _ in range(6):
        supervisor.tick()
        history.compare(supervisor.members())
    supervisor.receive(Report(handle.peer.incarnation, None, [], [], pong=True))
    history.compare(supervisor.members())
    handle.role = Role.GENERATION
    history.compare(supervisor.members())
    history.compare(supervisor.members())
    assert [(event.who, event.what) for event in history.events] == [
        ("context-0", "went silent"),
        ("context-0", "became ready"),
        ("context-0", "changed role"),
    ]


def test_the_list_and_each_reason_are_bounded_and_a_traceback_stays_out():
    history = History()
    for number in range(KEPT_EVENTS + 1):
        history.record(f"context-{number}", EventKind.DIED, "x" * 9999)
    history.record("scaling", EventKind.WAS_REFUSED, "no room\nTraceback")
    oldest, *_, newest = history.events
    assert len(history.events) == KEPT_EVENTS
    assert oldest.who == "context-2" and len(oldest.why) < 999
    assert newest.why == "no room"
