"""A server's whole life: check, start, serve, drain, and leave nothing behind."""

import asyncio
import atexit
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import uvloop

from disagg import download, logs
from disagg.cluster import machine
from disagg.cluster.blocking import in_thread
from disagg.cluster.ray_session import joined_ray, local_ray
from disagg.cluster.ray_watch import RayWatch
from disagg.config.merge import Config
from disagg.routing.host import RouterHost, bind
from disagg.routing.process import traces
from disagg.stop_deadline import STOP_SIGNALS, StopDeadline
from router.dispatch.cluster import Cluster
from workers.models import catalog
from workers.settings import SetupError

log = logging.getLogger(__name__)

_Ready = Callable[[str], None]
_RUNTIME_ADDRESS_BYTES = 5 << 29


def run(config: Config, ready: _Ready) -> None:
    """Serve until a signal comes. `ready` is called with the URL.

    It needs the main thread, and the process must exit once it has returned or raised.
    """
    machine.allow_more_files()
    logs.configure(config.log_level, config.log_format, "supervisor")
    with _interruptible(), machine.blaming_memory(), bind(config.host, config.port) as listener:
        with traces(config):  # Each router makes its own. This one only checks the endpoint.
            folder = download.find(config.model, config.revision)
        # Below this, Ray's own code aborts the process, or a worker cannot map the weights.
        largest_bytes = max(path.stat().st_size for path in catalog.weight_files(folder))
        if advice := machine.address_space_advice(at_least=_RUNTIME_ADDRESS_BYTES + largest_bytes):
            raise SetupError(f"too little memory for {config.model}: {advice}")
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = replace(config, port=port)
        with contextlib.closing(RouterHost(config, listener)) as routers, _exiting_past_ray():
            deadline = StopDeadline(routers.close)
            routers.start()
            log.info("Joining Ray" if config.ray_address else "Starting Ray")
            with joined_ray(config.ray_address) if config.ray_address else local_ray() as raylet:
                try:
                    watch = RayWatch(raylet, config.router.replace_after_s)
                    uvloop.run(_serve(config, routers, watch, deadline, lambda: ready(url)))
                finally:
                    _on_stop_signal(signal.SIG_IGN)  # Nothing may interrupt the cleaning up.


@contextlib.contextmanager
def _exiting_past_ray() -> Iterator[None]:
    """Skip Ray's own exit handlers: they wait for its head, which may be gone or frozen."""

    def exit_at_once(status: int) -> None:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)

    status = 1
    try:
        # Ray's start sets a handler of its own for SIGTERM, which raises SystemExit.
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            yield
        status = 0
    finally:
        sys.excepthook = sys.__excepthook__
        atexit.register(exit_at_once, status)  # The last to be registered is the first to run.


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The first signal ends the block. No other may interrupt the cleaning up, or what follows."""

    def interrupt(*_: object) -> None:
        _on_stop_signal(signal.SIG_IGN)
        raise KeyboardInterrupt

    _on_stop_signal(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        _on_stop_signal(signal.SIG_IGN)


def _repeat_a_lost_interrupt() -> None:
    """Ray's start, and any finalizer, can swallow it. Every later signal would then be ignored."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        raise KeyboardInterrupt


async def _serve(
    config: Config,
    routers: RouterHost,
    watch: RayWatch,
    deadline: StopDeadline,
    ready: Callable[[], None],
) -> None:
    # Ray reads its environment when it is imported, and that has only now been set.
    import ray

    from disagg.cluster.supervisor import Supervisor
    from disagg.routing.pool import RouterPool

    signals = 0

    async def start() -> None:
        log.info("Loading %s", config.model)
        await supervisor.start(in_thread(routers.describe))
        await pool.start(config.routers or supervisor.usual_routers)
        machine.freeze_gc()
        deadline.drain_s = config.router.drain_timeout_s
        ready()

    def stop(at_once: bool) -> None:
        starting.cancel()
        pool.stop(at_once)

    def on_signal() -> None:
        nonlocal signals
        signals += 1
        # A signal to the whole control group ends Ray too, and that is then no failure.
        supervisor.fatal_error.cancel()
        stop(at_once=signals > 1)

    def on_fatal_error(error: asyncio.Future[SetupError]) -> None:
        if not error.cancelled():
            deadline.begin()
        stop(at_once=False)

    async def until_stopped() -> None:
        await asyncio.wait([starting])
        if not starting.cancelled():
            starting.result()
        await pool.until_stopped()

    address = ray.util.get_node_ip_address()
    loop = asyncio.get_running_loop()
    with (
        contextlib.closing(routers),
        contextlib.closing(Cluster(config.router, address, dispatches=False)) as cluster,
        contextlib.closing(RouterPool(config, cluster, routers, address)) as pool,
    ):
        supervisor = Supervisor(config, cluster, pool)
        supervisor.fatal_error.add_done_callback(on_fatal_error)
        _repeat_a_lost_interrupt()
        deadline.listen()
        _on_stop_signal(lambda *_: loop.call_soon_threadsafe(on_signal))
        starting = asyncio.create_task(start())
        listening = asyncio.gather(
            cluster.listen(), pool.listen(supervisor.change), supervisor.watch(watch)
        )
        try:
            either: list[asyncio.Future[Any]] = [listening, asyncio.create_task(until_stopped())]
            for done in (await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))[0]:
                done.result()
        finally:
            _on_stop_signal(signal.SIG_IGN)
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)
        if supervisor.fatal_error.done() and not supervisor.fatal_error.cancelled():
            raise supervisor.fatal_error.result()


def _on_stop_signal(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        # Under nohup, a hang-up is to be ignored.
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)
