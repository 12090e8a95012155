"""Sends each prompt's stages to an OpenTelemetry collector.

Import this module only if a collector is configured: OpenTelemetry is slow to import.
"""

from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

from router.observability.timing import RequestArrival, RequestOutcome, Timing

_GRPC_PORT = 4317
_EXPORT_TIMEOUT_S = 3  # A collector that is down delays the server's exit by about this long.


class Traces:
    """Spans leave on a thread of their own, and are dropped if the collector cannot keep up."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        """Raises `ValueError` if the endpoint is not a collector's URL."""
        exporter = _exporter(endpoint)
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("disagg")
        self._model_name = model_name

    def send(self, timing: Timing, arrival: RequestArrival) -> None:
        headers = {"traceparent": arrival.traceparent, "tracestate": arrival.tracestate}
        at_ns = round(timing.arrived_at * 1e9)
        request_span = self._tracer.start_span(
            "llm_request",
            context=TraceContextTextMapPropagator().extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes=self._attributes(timing),
            start_time=at_ns,
        )
        if timing.outcome is RequestOutcome.FAILED:
            request_span.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(request_span)
        for stretch in timing.timeline:
            stage_span = self._tracer.start_span(stretch.stage.value, parent, start_time=at_ns)
            at_ns += round(stretch.took_s * 1e9)
            stage_span.end(at_ns)
        request_span.end(at_ns)

    def close(self) -> None:
        self._provider.shutdown()

    def _attributes(self, timing: Timing) -> Attributes:
        reasons = [attempt.reason.value for attempt in timing.attempts]
        return {
            "gen_ai.request.model": self._model_name,
            "gen_ai.response.id": timing.id,
            "gen_ai.usage.input_tokens": timing.prompt_tokens,
            "gen_ai.usage.output_tokens": timing.completion_tokens,
            "disagg.index": timing.index,
            "disagg.outcome": timing.outcome.value,
            "disagg.cached_tokens": timing.cached_tokens,
            **{f"disagg.cached_tokens.{t}": n for t, n in timing.cached_tokens_by_tier.items()},
            "disagg.prefilled_by": timing.prefilled_by or "",
            "disagg.decoded_by": timing.decoded_by,
            "disagg.path": timing.path,
            "disagg.split_reason": reasons[0] if reasons else "",
            "disagg.attempt_reasons": reasons,
            "disagg.recoveries": timing.recoveries,
        }


def _resource() -> Resource:
    """The service is called disagg, unless OpenTelemetry's own variables name it."""
    resource = Resource.create()
    is_unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
    return resource.merge(Resource({SERVICE_NAME: "disagg"})) if is_unnamed else resource


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    if url.scheme not in ("grpc", "grpcs", "http", "https") or not url.hostname:
        raise ValueError("it is not a grpc, grpcs, http or https URL")
    # OpenTelemetry's own documents spell a gRPC collector as http://host:4317.
    is_grpc = url.port == _GRPC_PORT or url.scheme in ("grpc", "grpcs")
    if is_grpc:
        target = url.netloc if url.port else f"{url.netloc}:{_GRPC_PORT}"
        is_plain = url.scheme in ("grpc", "http")
        return over_grpc.OTLPSpanExporter(target, insecure=is_plain, timeout=_EXPORT_TIMEOUT_S)
    has_path = bool(url.path.strip("/"))
    address = endpoint if has_path else url._replace(path="/v1/traces").geturl()
    return over_http.OTLPSpanExporter(address, timeout=_EXPORT_TIMEOUT_S)
