"""Follows a request across the roles, by its id in the logs and by OpenTelemetry spans."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from opentelemetry import propagate, trace

from splitserve.errors import SplitserveError, StartupError
from splitserve.observability import logs
from splitserve.version import VERSION

Context: TypeAlias = Mapping[str, str]
"""What one role passes to the next: W3C trace headers, and the request's id."""

REQUEST_ID = "x-request-id"
_EXPORT_TIMEOUT_SECONDS = 2


@contextmanager
def exporting(role: str, endpoint: str | None) -> Iterator[None]:
    """Export spans to an OTLP endpoint for as long as the block runs.

    Outside the block, or without an endpoint, spans record nothing.
    """
    if not endpoint:
        yield
        return
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError as error:
        raise StartupError("--otlp-traces-endpoint needs splitserve's otel extra") from error
    provider = TracerProvider(resource=Resource.create({"service.name": f"splitserve-{role}"}))
    uses_tls = endpoint.startswith("https:")
    exporter = OTLPSpanExporter(endpoint, insecure=not uses_tls, timeout=_EXPORT_TIMEOUT_SECONDS)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


@contextmanager
def span(name: str, parent: Context) -> Iterator[Context]:
    """Record one role's work on a request as a span, and yield the context for the next role.

    The current asyncio task's log lines get the request's id, so the block must begin and end in
    that task.
    """
    request_id = parent.get(REQUEST_ID, "")
    logs.request_id.set(request_id)
    # An error's message may quote the request, so only its status is recorded.
    with trace.get_tracer("splitserve", VERSION).start_as_current_span(
        name,
        context=propagate.extract(parent),
        kind=trace.SpanKind.SERVER,
        attributes={"splitserve.request_id": request_id},
        record_exception=False,
        set_status_on_exception=False,
    ) as current_span:
        next_context = {REQUEST_ID: request_id}
        propagate.inject(next_context)
        try:
            yield next_context
        except SplitserveError as error:
            current_span.set_status(trace.StatusCode.ERROR, error.grpc_status)
            raise


def note(facts: Mapping[str, str | float]) -> None:
    """Add named values to the current span, as attributes prefixed with "splitserve."."""
    attributes = {f"splitserve.{name}": value for name, value in facts.items()}
    trace.get_current_span().set_attributes(attributes)
