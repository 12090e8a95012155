"""Real UCX under both back ends. Each has its own copy of UCX, so every end is a process."""

import multiprocessing
import os
import queue
import time

import numpy as np
import psutil
import pytest

from transceiver.agent import Backend
from transceiver.layout import Group, Layout, Part
from transceiver.messages import Reopen, Write
from transceiver.transport import Transport

PAGE, PAGES = 1 << 20, 32
ALL = range(PAGES)
LAYOUT = Layout((Group((0,), (Part("kv", 1, PAGE),)),), 1)

pytestmark = pytest.mark.parametrize("backend", Backend)
both_paths = pytest.mark.parametrize("path", ["all", "tcp"])
over_tcp = pytest.mark.parametrize("path", ["tcp"])


class End:
    def __init__(self, backend):
        self.pages = np.zeros((PAGES, PAGE), np.uint8)
        self.events = queue.SimpleQueue()
        arena = self.pages.ctypes.data, self.pages.size
        self.transport = Transport(*arena, LAYOUT, 0, self.events.put, backend=backend)

    def next(self):
        if isinstance(event := self.events.get(timeout=60), Exception):
            raise event
        return event

    def port(self):
        return self.next().port

    def write(self, port, sources, targets, times=1):
        for _ in range(times):
            self.transport.submit(Write(0, "t", 0, (port,), 0, list(sources), list(targets)))

    def errors(self, writes):
        return [self.next().error for _ in range(writes)]

    def copy(self, port, sources, targets):
        self.write(port, sources, targets)
        return self.next()

    def reopen(self):
        self.transport.submit(Reopen())

    def fill(self, values):
        self.pages[:] = np.array(values)[:, None]

    def read(self):
        """The one value in each page, or None where it is mixed."""
        ranges = zip(self.pages.min(1).tolist(), self.pages.max(1).tolist(), strict=True)
        return [least if least == most else None for least, most in ranges]


def serve(pipe, backend, path):
    os.environ["UCX_TLS"] = path
    end = End(backend)
    while True:
        name, arguments = pipe.recv()
        pipe.send(getattr(end, name)(*arguments))


class Remote:
    """An `End` in another process."""

    def __init__(self, backend, path):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=serve, args=(theirs, backend, path))
        self._child.start()
        self.process = psutil.Process(self._child.pid)

    def __getattr__(self, name):
        def call(*arguments):
            self._pipe.send((name, arguments))
            return self._pipe.recv()

        return call

    def kill(self):
        self._child.kill()
        self._child.join()


@pytest.fixture
def path():
    return "all"


@pytest.fixture
def start(backend, path):
    ends = []

    def start(backend=backend):
        ends.append(Remote(backend, path))
        return ends[-1]

    yield start
    for end in ends:
        end.kill()


@pytest.fixture
def pair(start):
    """A sender whose pages hold their numbers, an empty receiver, and the receiver's port."""
    sender, receiver = start(), start()
    sender.port()
    sender.fill(ALL)
    return sender, receiver, receiver.port()


@both_paths
def test_pages_are_in_place_when_a_write_is_reported(pair):
    sender, receiver, port = pair
    assert sender.copy(port, [5, 9], [2, 1]).sent_bytes == 2 * PAGE
    assert receiver.read() == [0, 9, 5] + [0] * 29


@both_paths
def test_a_dead_receiver_is_an_error_and_its_successor_is_reached(pair, start):
    sender, receiver, port = pair
    successor = start()
    sender.write(port, ALL, ALL, 200)
    assert not sender.next().error
    receiver.kill()
    assert sender.errors(199)[-1]
    assert sender.copy(port, ALL, ALL).error
    assert not sender.copy(successor.port(), [7], [0]).error
    assert successor.read()[0] == 7


@both_paths
def test_a_receiver_outlives_a_sender_that_dies_as_it_writes(pair, start):
    sender, receiver, port = pair
    successor = start()
    successor.port()
    successor.fill(ALL)
    sender.write(port, ALL, ALL, 200)
    assert not sender.next().error
    sender.kill()
    assert not successor.copy(port, [9], [0]).error
    receiver.reopen()
    port = receiver.port()
    receiver.fill([0] * PAGES)
    assert not successor.copy(port, [4], [0]).error
    assert receiver.read() == [4] + [0] * 31


@over_tcp
def test_nothing_lands_after_the_receiver_has_replaced_its_agent(pair):
    sender, receiver, old = pair
    sender.write(old, ALL, ALL, 200)
    assert not sender.next().error
    receiver.reopen()
    new = receiver.port()
    receiver.fill([0] * PAGES)
    sender.write(old, ALL, ALL)
    assert sender.errors(200)[-1]
    assert not sender.copy(new, [3], [0]).error
    assert receiver.read() == [3] + [0] * 31


@over_tcp
def test_a_new_agent_ends_writes_to_a_frozen_receiver(pair):
    sender, receiver, port = pair
    sender.copy(port, [0], [0])
    receiver.process.suspend()
    sender.write(port, ALL, ALL)
    sender.reopen()
    assert sender.next().error and sender.port()
    receiver.process.resume()
    receiver.reopen()
    assert not sender.copy(receiver.port(), [7], [0]).error
    assert receiver.read()[0] == 7


def test_a_write_past_the_end_of_the_arena_is_an_error(pair):
    sender, receiver, port = pair
    assert sender.copy(port, [1, 2], [0, PAGES]).error
    assert not sender.copy(port, [3], [PAGES - 1]).error
    assert receiver.read() == [0] * 31 + [3]


def test_a_write_to_the_other_back_end_is_an_error_that_names_the_key(start, backend):
    sender, receiver = start(), start(*set(Backend) - {backend})
    sender.port()
    assert "cache_transceiver_config.backend" in sender.copy(receiver.port(), [1], [0]).error


def test_idle_agents_do_not_spin_and_keep_to_loopback(pair):
    sender, receiver, port = pair
    sender.copy(port, [1], [1])
    processes = sender.process, receiver.process
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(1)
    for process, used_s in zip(processes, before, strict=True):
        assert sum(process.cpu_times()[:2]) - used_s < 0.15
        assert {socket.laddr.ip for socket in process.net_connections()} == {"127.0.0.1"}
