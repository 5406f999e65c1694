"""Gives each request an id, and picks up its trace headers, over HTTP or gRPC."""

import re
import uuid
from collections.abc import Mapping

from splitserve.observability import logs, tracing

_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_W3C_TRACE_HEADERS = "traceparent", "tracestate"


def begin_request(headers: Mapping[str, str]) -> tracing.Context:
    """Put the request's id on this task's log lines, and return the request's trace context.

    The caller's own id is kept if it is safe in a log line. Otherwise a new one is made.
    """
    request_id = headers.get(tracing.REQUEST_ID, "")
    if not _SAFE_ID.fullmatch(request_id):
        request_id = uuid.uuid4().hex
    logs.request_id.set(request_id)
    trace_headers = {name: headers[name] for name in _W3C_TRACE_HEADERS if name in headers}
    return {tracing.REQUEST_ID: request_id, **trace_headers}
