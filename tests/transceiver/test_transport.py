"""Real UCX, with the receiver in another process."""

import contextlib
import multiprocessing
import os
import queue
import signal
import time

import numpy as np
import psutil
import pytest

from transceiver.layout import Group, Layout, Part
from transceiver.messages import Reopen, Write
from transceiver.transport import Transport

PAGE, PAGES = 1 << 20, 32
LAYOUT = Layout((Group((0,), (Part("kv", 1, PAGE),)),), 1)


class End:
    def __init__(self):
        self.pages = np.zeros((PAGES, PAGE), np.uint8)
        self.events = queue.SimpleQueue()
        self.transport = Transport(
            self.pages.ctypes.data, self.pages.size, LAYOUT, 0, self.events.put
        )
        self.endpoint = self.next().port

    def next(self):
        return self.events.get(timeout=60)

    def write(self, endpoint, sources, targets):
        self.transport.submit(Write(0, "t", 0, (endpoint,), 0, list(sources), list(targets)))


def serve(pipe):
    end = End()
    pipe.send(end.endpoint)
    while True:
        if pipe.recv() == "reopen":
            end.transport.submit(Reopen())
            pipe.send(end.next().port)
        else:
            pipe.send((end.pages.min(1).tolist(), end.pages.max(1).tolist()))


@contextlib.contextmanager
def receiver():
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,))
    process.start()

    def call(command):
        pipe.send(command)
        return pipe.recv()

    try:
        yield process, pipe.recv(), call
    finally:
        process.kill()
        process.join()


@pytest.fixture(params=["all", "tcp"])
def sender(request, monkeypatch):
    monkeypatch.setenv("UCX_TLS", request.param)
    end = End()
    end.pages[:] = np.arange(PAGES)[:, None]
    yield end
    end.transport.close()


def test_pages_are_in_place_when_a_write_is_reported(sender):
    with receiver() as (_, endpoint, call):
        sender.write(endpoint, [5, 9], [2, 1])
        assert sender.next().sent_bytes == 2 * PAGE
        assert call("read") == ([0, 9, 5] + [0] * 29,) * 2


def test_a_dead_receiver_is_an_error_and_its_successor_is_reached(sender):
    with receiver() as (_, endpoint, _):
        sender.write(endpoint, [1], [1])
        assert not sender.next().error
    for _ in range(2):
        sender.write(endpoint, range(PAGES), range(PAGES))
        assert sender.next().error
    with receiver() as (_, endpoint, call):
        sender.write(endpoint, [7], [0])
        assert not sender.next().error
        assert call("read")[0][0] == 7


@pytest.mark.parametrize("sender", ["tcp"], indirect=True)
def test_nothing_lands_after_the_receiver_has_replaced_its_agent(sender):
    with receiver() as (process, old, call):
        sender.write(old, [0], [0])
        sender.next()
        os.kill(process.pid, signal.SIGSTOP)
        for _ in range(60):
            sender.write(old, [1] * PAGES, range(PAGES))
        sender.write(old, [2] * PAGES, range(PAGES))
        os.kill(process.pid, signal.SIGCONT)
        new, at_reopening = call("reopen"), call("read")
        assert [sender.next() for _ in range(61)][-1].error
        assert call("read") == at_reopening
        sender.write(new, [3], [0])
        assert not sender.next().error


def test_an_idle_agent_does_not_spin(sender):
    before = sum(psutil.Process().cpu_times()[:2])
    time.sleep(1)
    assert sum(psutil.Process().cpu_times()[:2]) - before < 0.15
