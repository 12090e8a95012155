"""A whole server in this process: real HTTP, ZeroMQ, UCX and engines, on threads, with no Ray."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import Future

import uvloop

from disagg import config, launch
from disagg.flags import Flags
from router.app import create_app
from router.cluster import Cluster
from router.http_server import HttpServer
from router.intake import Intake
from router.roster import Member
from router.tokenizer import Tokenizer
from tests.live import Live
from workers.assemble import Allowance
from workers.models.catalog import identify
from workers.worker import RankProcess

HOST = "127.0.0.1"


class _Stop(Exception):
    pass


@contextlib.contextmanager
def _worker(model, settings, vocabulary, router):
    process = RankProcess(HOST)
    info = process.load(model, settings, Allowance(1, 8 << 30), [process.card])
    process.index(vocabulary)

    def run():
        with contextlib.suppress(_Stop):
            process.run(router)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield info
    finally:
        process._mailbox.emit(_Stop())
        thread.join()
        for part in (process._rank, process._sockets, process._meeting):
            part.close()


@contextlib.contextmanager
def threaded(folder, **options):
    """Takes the options of `disagg.serve`. The client also has `cluster`, `call` and `stop`."""
    asked, started = config.load(Flags(folder, **{"split": "always"} | options)), Future()
    model, tokenizer = identify(folder), Tokenizer(folder, asked.router.trust_messages)

    async def serve(stack):
        cluster = stack.enter_context(contextlib.closing(Cluster(asked.router, HOST)))
        for role, count in asked.counts.items():
            for number in range(count):
                worker = _worker(model, asked.workers[role], tokenizer.vocabulary, cluster.address)
                cluster.join(Member(f"{role}-{number}", role, stack.enter_context(worker)))
        width, limits = model.architecture.vocabulary, cluster.roster.limits()
        intake = Intake(asked.model, tokenizer, launch._defaults(folder), width, limits)
        app = create_app(cluster, intake, None, asked.api_key)
        http = HttpServer(app, cluster, asked.router.drain_timeout_s)
        listener = socket.create_server((HOST, 0), backlog=2048)
        client = Live(f"http://{HOST}:{listener.getsockname()[1]}", folder, None, asked.api_key)
        client.cluster, client.call = cluster, asyncio.get_running_loop().call_soon_threadsafe
        client.stop = lambda: client.call(http.stop)
        listening = asyncio.create_task(cluster.listen())
        started.set_result(client)
        await http.serve([listener])
        listening.cancel()

    def run():
        try:
            with contextlib.ExitStack() as stack:
                uvloop.run(serve(stack))
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    client = started.result()
    try:
        with client.http, client.openai:
            yield client
    finally:
        with contextlib.suppress(RuntimeError):  # A test may have stopped it already.
            client.stop()
            client.stop()
        thread.join()
