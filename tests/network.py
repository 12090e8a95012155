"""The way from a `local` server's workers to its router, in the test's hands.

A tiny model writes a thousand tokens while a test's thread waits for a core. So a test that needs a
request to be open, or a worker to die in mid-answer, holds or watches the workers' reports here.
"""

import asyncio
import contextlib
import os
import signal

from tests.live import until
from workers.protocol import Role

# A worker whose reports are held seems silent. With these keys, the router does not give it up.
PATIENT = {"recovery_config": {"suspect_after_ms": 200_000, "replace_after_ms": 300_000}}


class Network:
    """Each worker's reports stay in their order, as they do on a socket."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._receive = cluster.health.receive
        self._loop = None
        self._held = {}  # by incarnation
        self._doomed = None
        self._is_fatal = None
        self._prefilled = None  # the requests whose prefill is reported, in `prefillers_first`
        self._early = []  # the reports that wait for a prefiller's
        cluster.health.receive = self._carry
        until(lambda: self._loop)

    @contextlib.contextmanager
    def holding(self, worker):
        """Delay the worker's next tokens, and all that it reports after them."""

        def release():
            for report in self._held.pop(name):
                self._receive(report)

        name = self._cluster.registry.workers[worker].peer.incarnation
        self._held[name] = []
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(release)

    @contextlib.contextmanager
    def prefillers_first(self):
        """Both workers of a pair report a request's first token, and either may be heard first.

        The router sees a transfer stage only if it is the prefiller. Every request must be split.
        """
        self._prefilled = set()
        try:
            yield
        finally:
            self._prefilled = None

    def kill(self, worker):
        """And tell the router, as a supervisor would."""
        handle = self._cluster.registry.workers[worker]
        os.kill(*handle.info.pids, signal.SIGKILL)
        self._loop.call_soon_threadsafe(self._cluster.confirm_exit, handle)

    def kill_as_a_prefill_begins(self, worker):
        self._kill_after(worker, lambda report: report.prefilling)

    def kill_in_mid_answer(self, worker):
        self._kill_after(worker, lambda report: any(token.position for token in report.tokens))

    def drain(self, worker):
        self._loop.call_soon_threadsafe(self._cluster.drain, self._cluster.registry.workers[worker])

    def _kill_after(self, worker, is_fatal):
        self._is_fatal = is_fatal
        self._doomed = self._cluster.registry.workers[worker]

    def _carry(self, report):
        self._loop = asyncio.get_running_loop()
        held = self._held.get(report.incarnation)
        if held is not None and (held or report.tokens):
            held.append(report)
            return []
        return [post for each in self._due_after(report) for post in self._deliver(each)]

    def _due_after(self, report):
        """The reports that the router may hear, now that this one has come."""
        prefilled = self._prefilled
        due = []
        if prefilled is not None and self._is_from_a_prefiller(report):
            prefilled.update(token.request for token in report.tokens)
            due.append(report)
        else:
            self._early.append(report)
        while self._early and not _overtakes_its_prefill(self._early[0], prefilled):
            due.append(self._early.pop(0))
        return due

    def _is_from_a_prefiller(self, report):
        return any(
            worker.role is Role.CONTEXT and worker.peer.incarnation == report.incarnation
            for worker in self._cluster.registry.workers.values()
        )

    def _deliver(self, report):
        posts = self._receive(report)
        if self._doomed and self._is_fatal(report):
            os.kill(*self._doomed.info.pids, signal.SIGKILL)
            self._cluster.confirm_exit(self._doomed)
            self._doomed = None
        return posts


def _overtakes_its_prefill(report, prefilled):
    return prefilled is not None and any(token.request not in prefilled for token in report.tokens)
