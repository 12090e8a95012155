import asyncio
import threading
from functools import partial

import pytest

from router.api.fair_threads import FairThreads
from router.settings import Tenant

FLOOD, LIGHT = Tenant("flood"), Tenant("light")


async def start(threads, tenant, call):
    task = asyncio.create_task(threads.run(tenant, call))
    await asyncio.sleep(0)
    return task


def test_a_tenants_work_passes_anothers_backlog():
    async def main():
        threads, gate, order = FairThreads("test", 1, 1), threading.Event(), []
        tasks = [await start(threads, FLOOD, gate.wait)]
        for tenant in [FLOOD] * 5 + [LIGHT]:
            tasks.append(await start(threads, tenant, partial(order.append, tenant)))
        gate.set()
        await asyncio.gather(*tasks)
        return order

    assert asyncio.run(main()) == [LIGHT] + [FLOOD] * 5


def test_abandoned_work_is_dropped_if_it_waits_and_still_charged_if_it_runs():
    async def main():
        threads, gate, ran = FairThreads("test", 2, 1), threading.Event(), []
        running = await start(threads, FLOOD, gate.wait)
        waiting = await start(threads, FLOOD, partial(ran.append, "abandoned"))
        running.cancel()
        waiting.cancel()
        later = await start(threads, FLOOD, partial(ran.append, "later"))
        await threads.run(LIGHT, partial(ran.append, "light"))
        assert ran == ["light"]
        gate.set()
        await later
        return ran

    assert asyncio.run(main()) == ["light", "later"]


def test_an_error_reaches_the_caller_and_frees_the_thread():
    async def main():
        threads = FairThreads("test", 1, 1)
        with pytest.raises(ZeroDivisionError):
            await threads.run(FLOOD, lambda: 1 / 0)
        return await threads.run(FLOOD, lambda: 5)

    assert asyncio.run(main()) == 5
