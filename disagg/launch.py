"""A server's whole life: check, start, serve, drain, and leave nothing behind."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop
from pydantic import ValidationError

from disagg import download
from disagg.cluster import machine
from disagg.cluster.ray_session import joined_ray, local_ray
from disagg.config.merge import Config
from router.api.app import create_app
from router.api.http_server import HttpServer
from router.api.service import Service
from router.dispatch.cluster import Cluster
from router.observability.tracker import RequestTracker
from router.request import SamplingDefaults
from router.text.preprocessor import Preprocessor
from router.text.tokenizer import Tokenizer
from workers.models import catalog
from workers.parallel.state import check_layout
from workers.settings import SetupError
from workers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from disagg.cluster.supervisor import Supervisor
    from router.observability.traces import Traces

log = logging.getLogger(__name__)

_Ready = Callable[[str], None]
_RUNTIME_ADDRESS_BYTES = 5 << 29
# A client that reads none of its response for this long is disconnected.
_UNREAD_MS = 300_000
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(config: Config, ready: _Ready) -> None:
    """Serve until a signal comes. `ready` is called with the URL. Needs the main thread."""
    machine.allow_more_files()
    with (
        _interruptible(),
        machine.blaming_memory(),
        _bind(config.host, config.port) as listener,
        _traces(config) as traces,
    ):
        folder = download.find(config.model)
        # Below this, Ray's own code aborts the process, or a worker cannot map the weights.
        largest_bytes = max(path.stat().st_size for path in catalog.weight_files(folder))
        if advice := machine.address_space_advice(at_least=_RUNTIME_ADDRESS_BYTES + largest_bytes):
            raise SetupError(f"too little memory for {config.model}: {advice}")
        log.info("Joining Ray" if config.ray_address else "Starting Ray")
        with joined_ray(config.ray_address) if config.ray_address else local_ray():
            try:
                _repeat_a_lost_interrupt()
                uvloop.run(_serve(config, folder, listener, traces, ready))
            finally:
                _on_stop_signal(signal.SIG_IGN)  # Nothing may interrupt the cleaning up.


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
    config: Config, folder: Path, listener: socket.socket, traces: "Traces | None", ready: _Ready
) -> None:
    # Ray reads its environment when it is imported, and that has only now been set.
    import ray

    from disagg.cluster.supervisor import Supervisor

    with contextlib.closing(Cluster(config.router, ray.util.get_node_ip_address())) as cluster:
        supervisor = Supervisor(config, cluster)
        log.info("Loading %s", config.model)
        preprocessor = await _load(config, folder, supervisor)
        tracker, loop = RequestTracker(cluster, config.model, traces), asyncio.get_running_loop()
        service = Service(config.model, preprocessor, cluster, tracker)
        app = create_app(service, supervisor.scale, config.api_key)
        http = HttpServer(app, cluster, config.router.drain_timeout_s)
        _repeat_a_lost_interrupt()
        _on_stop_signal(lambda *_: loop.call_soon_threadsafe(http.stop))
        supervisor.fatal_error.add_done_callback(lambda _: http.stop(at_once=True))
        machine.freeze_gc()
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        async with asyncio.TaskGroup() as tasks:
            listening = tasks.create_task(cluster.listen())
            loop.call_soon(ready, url)
            await http.serve([listener])
            listening.cancel()
        _on_stop_signal(signal.SIG_IGN)
        if supervisor.fatal_error.done():
            raise supervisor.fatal_error.result()


async def _load(config: Config, folder: Path, supervisor: "Supervisor") -> Preprocessor:
    await supervisor.launch()
    model, defaults = catalog.identify(folder), _defaults(folder)
    for settings in config.workers.values():
        check_layout(model.architecture, settings)
    vocabulary: asyncio.Future[Vocabulary] = asyncio.get_running_loop().create_future()

    async def read_tokenizer() -> Tokenizer:
        tokenizer = await asyncio.to_thread(_tokenizer, folder, config.router.trust_messages)
        vocabulary.set_result(tokenizer.vocabulary)
        return tokenizer

    tokenizer, _ = await asyncio.gather(read_tokenizer(), supervisor.start(model, vocabulary))
    return Preprocessor(tokenizer, defaults, model.architecture.vocabulary)


def _on_stop_signal(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in _STOP_SIGNALS:
        # Under nohup, a hang-up is to be ignored.
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def _bind(host: str, port: int) -> socket.socket:
    """Take the port first, so that a busy one is reported before anything slow."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0]
        raise SetupError(
            f"cannot listen on {host}:{port}: {reason}. Choose another with --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)
    return listener


def _traces(config: Config) -> contextlib.AbstractContextManager["Traces | None"]:
    if not (endpoint := config.router.otlp_traces_endpoint):
        return contextlib.nullcontext()
    from router.observability.traces import Traces

    try:
        return contextlib.closing(Traces(endpoint, config.model))
    except ValueError as error:
        raise SetupError(
            f"otlp_traces_endpoint: {error}. Write it as grpc://HOST:4317 or http://HOST:4318."
        ) from None


def _tokenizer(folder: Path, trust_messages: bool) -> Tokenizer:
    try:
        return Tokenizer(folder, trust_messages)
    except Exception as error:  # Each tokenizer format fails in its own way.
        reason = " ".join(str(error).split())
        raise SetupError(f"cannot read the tokenizer in {folder}: {reason}") from None


def _defaults(folder: Path) -> SamplingDefaults:
    path = folder / "generation_config.json"
    # Without that file, transformers too looks for these keys in the model's config.
    path = path if path.exists() else folder / "config.json"
    given = {key: value for key, value in catalog.read_json(path).items() if value is not None}
    try:
        return SamplingDefaults.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise SetupError(f"{path}: {error['loc'][0]}: {error['msg']}.") from None
