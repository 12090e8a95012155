"""Threads for the router's slow work on requests, such as tokenizing, shared fairly by tenants.

A free thread goes to the waiting tenant that holds the fewest threads for its weight. Among equals,
it goes to the one that has had the least thread time. So one tenant's backlog delays another's
request by no more than the work that is already under way.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from router.settings import Tenant

_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Work:
    call: Callable[[], Any]
    result: asyncio.Future[Any]


@dataclass
class _ThreadUse:
    """One tenant's work, and how much of the threads it has had."""

    weight: float
    charged_s: float = 0.0  # its thread time, divided by its weight
    running: int = 0
    waiting: deque[_Work] = field(default_factory=deque)


class FairThreads:
    """Only the event loop's thread may call its methods."""

    def __init__(self, name: str, threads: int, threads_per_tenant: int) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._free_threads = threads
        self._threads_per_tenant = threads_per_tenant
        self._uses: dict[str, _ThreadUse] = {}  # of the tenants that have work

    async def run(self, tenant: Tenant, call: Callable[[], _Result]) -> _Result:
        """Cancelling drops work that waits. Work that has begun is charged until it returns."""
        work = _Work(call, asyncio.get_running_loop().create_future())
        use = self._use_of(tenant)
        use.waiting.append(work)
        self._start_what_fits()
        try:
            return await work.result
        finally:
            if work in use.waiting:
                use.waiting.remove(work)
                self._forget_idle_tenants()

    def _use_of(self, tenant: Tenant) -> _ThreadUse:
        """A tenant that had no work starts level with the least charged, and so goes next."""
        if tenant.name not in self._uses:
            least_s = min((use.charged_s for use in self._uses.values()), default=0.0)
            self._uses[tenant.name] = _ThreadUse(tenant.weight, least_s)
        return self._uses[tenant.name]

    def _start_what_fits(self) -> None:
        while self._free_threads:
            uses = [use for use in self._uses.values() if self._may_start(use)]
            if not uses:
                return
            self._start(min(uses, key=lambda use: (use.running / use.weight, use.charged_s)))

    def _may_start(self, use: _ThreadUse) -> bool:
        return bool(use.waiting) and use.running < self._threads_per_tenant

    def _start(self, use: _ThreadUse) -> None:
        work = use.waiting.popleft()
        self._free_threads -= 1
        use.running += 1
        began_s = time.monotonic()

        def finish(done: asyncio.Future[Any]) -> None:
            self._free_threads += 1
            use.running -= 1
            use.charged_s += (time.monotonic() - began_s) / use.weight
            _pass_on(done, work.result)
            self._forget_idle_tenants()
            self._start_what_fits()

        asyncio.wrap_future(self._pool.submit(work.call)).add_done_callback(finish)

    def _forget_idle_tenants(self) -> None:
        self._uses = {name: use for name, use in self._uses.items() if use.running or use.waiting}


def _pass_on(done: asyncio.Future[Any], result: asyncio.Future[Any]) -> None:
    error = done.exception()
    if result.cancelled():
        return
    if error:
        result.set_exception(error)
    else:
        result.set_result(done.result())
