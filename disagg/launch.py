"""A server's whole life: check, start, serve, drain, and leave nothing behind."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
import uvloop
from pydantic import ValidationError

from disagg import download
from disagg.config import Config
from disagg.machine import calm_collector
from disagg.ray_session import joined_ray, local_ray
from router.app import create_app
from router.cluster import Cluster
from router.intake import Intake
from router.schema import Defaults
from router.tokenizer import Tokenizer
from workers.models import catalog
from workers.parallel.place import check_layout
from workers.protocol import Role
from workers.settings import SetupError

if TYPE_CHECKING:
    from disagg.supervisor import Supervisor
    from router.traces import Traces

log = logging.getLogger(__name__)

DRAIN_S = 30
# A client that takes none of its answer for this long is cut off.
_UNREAD_MS = 300_000
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(config: Config, ready: Callable[[str], None]) -> None:
    """Serve until a signal comes. `ready` is called with the URL. Needs the main thread."""
    _on_stop_signal(signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        _bind(config.host, config.port) as listener,
        _traces(config) as traces,
    ):
        folder = download.find(config.model)
        log.info("Joining Ray" if config.ray_address else "Starting Ray")
        with joined_ray(config.ray_address) if config.ray_address else local_ray():
            try:
                uvloop.run(_serve(config, folder, listener, traces, ready))
            finally:
                _on_stop_signal(signal.SIG_IGN)  # Nothing may interrupt the cleaning up.


class _Http(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The first signal lets open requests finish, and the second does not."""

        def stop(*_: object) -> None:
            if not self.should_exit and self.server_state.tasks:
                log.info("Finishing open requests. Press Ctrl-C again to stop at once.")
            self.force_exit, self.should_exit = self.should_exit, True

        _on_stop_signal(stop)
        yield


async def _serve(
    config: Config,
    folder: Path,
    listener: socket.socket,
    traces: "Traces | None",
    ready: Callable[[str], None],
) -> None:
    # Ray reads its environment when it is imported, and that has only now been set.
    import ray

    from disagg.supervisor import Supervisor

    with contextlib.closing(Cluster(config.router, ray.util.get_node_ip_address())) as cluster:
        supervisor = Supervisor(config, cluster)
        log.info("Loading %s", config.model)
        intake = await _load(config, folder, cluster, supervisor)
        http = _Http(
            uvicorn.Config(
                create_app(cluster, intake, supervisor.scale, config.api_key, traces),
                lifespan="off",
                ws="none",
                log_level="warning",
                # Longer than clients keep a connection, so we never close one as it is reused.
                timeout_keep_alive=120,
                timeout_graceful_shutdown=DRAIN_S,
            )
        )
        calm_collector()
        host, port = listener.getsockname()[:2]
        async with asyncio.TaskGroup() as tasks:
            listening = tasks.create_task(cluster.listen())
            asyncio.get_running_loop().call_soon(
                ready, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            )
            await http.serve([listener])
            listening.cancel()


async def _load(config: Config, folder: Path, cluster: Cluster, supervisor: "Supervisor") -> Intake:
    model, defaults = catalog.identify(folder), _defaults(folder)
    for settings in config.workers.values():
        check_layout(model.architecture, settings)
    tokenizer, _ = await asyncio.gather(
        asyncio.to_thread(_tokenizer, folder), supervisor.start(model)
    )
    longest = cluster.roster.max_seq_len(Role.GENERATION) or 0
    readable = min(longest, cluster.roster.max_seq_len(Role.CONTEXT) or longest)
    vocabulary = model.architecture.vocabulary
    return Intake(config.model, tokenizer, defaults, vocabulary, longest, readable - 1)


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
    from router.traces import Traces

    try:
        return contextlib.closing(Traces(endpoint, config.model))
    except ValueError as error:
        raise SetupError(
            f"otlp_traces_endpoint: {error}. Write it as grpc://HOST:4317 or http://HOST:4318."
        ) from None


def _tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer(folder)
    except Exception as error:  # Each tokenizer format fails in its own way.
        reason = " ".join(str(error).split())
        raise SetupError(f"cannot read the tokenizer in {folder}: {reason}") from None


def _defaults(folder: Path) -> Defaults:
    path = folder / "generation_config.json"
    # Without that file, transformers too looks for these keys in the model's config.
    path = path if path.exists() else folder / "config.json"
    try:
        return Defaults.model_validate(catalog.read_json(path))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise SetupError(f"{path}: {error['loc'][0]}: {error['msg']}.") from None
