"""Follows a request across the roles: its id in the logs, and OpenTelemetry spans if asked for."""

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


@contextmanager
def exporting(role: str, endpoint: str | None) -> Iterator[None]:
    """Outside this, and without an endpoint, spans record nothing."""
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
    exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=2)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


@contextmanager
def span(name: str, given: Context) -> Iterator[Context]:
    """One role's part of a request, within one task. Gives the context for the next role."""
    request_id = given.get(REQUEST_ID, "")
    logs.request_id.set(request_id)
    # An error's message may quote the request, so only its kind is recorded.
    with trace.get_tracer("splitserve", VERSION).start_as_current_span(
        name,
        propagate.extract(given),
        trace.SpanKind.SERVER,
        {"splitserve.request_id": request_id},
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        onward = {REQUEST_ID: request_id}
        propagate.inject(onward)
        try:
            yield onward
        except SplitserveError as error:
            current.set_status(trace.StatusCode.ERROR, error.grpc_status)
            raise


def note(facts: Mapping[str, str | float]) -> None:
    trace.get_current_span().set_attributes({f"splitserve.{k}": v for k, v in facts.items()})
