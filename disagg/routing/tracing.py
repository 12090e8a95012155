"""Opens the exporter of traces that the config asks for."""

import contextlib
from typing import TYPE_CHECKING

from disagg.config.merge import Config
from workers.settings import SetupError

if TYPE_CHECKING:
    from router.observability.traces import Traces


def traces(config: Config) -> contextlib.AbstractContextManager["Traces | None"]:
    """The exporter of spans, or None if there is no endpoint to send them to."""
    endpoint = config.router.otlp_traces_endpoint
    if not endpoint:
        return contextlib.nullcontext()
    from router.observability.traces import Traces  # OpenTelemetry is slow to import.

    try:
        return contextlib.closing(Traces(endpoint, config.names[0]))
    except ValueError as error:
        raise SetupError(
            f"otlp_traces_endpoint: {error}. Write it as grpc://HOST:4317 or http://HOST:4318."
        ) from None
