"""The JSON that reports an error. Every HTTP route uses OpenAI's shape for it."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from splitserve.errors import SplitserveError
from splitserve.gateway.api.http.body import Json

_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_RETRYABLE_STATUSES = 429, 503


def error_body(status: int, message: str, field: str | None = None) -> Json:
    """Return the body of an error with this HTTP status. `field` is the request field at fault."""
    error_type = "invalid_request_error" if status < 500 else "server_error"
    code = _ERROR_CODES.get(status)
    return {"error": {"message": message, "type": error_type, "param": field, "code": code}}


def describe_error(error: Exception) -> tuple[int, Json]:
    """Return the status and the body for an exception. An unexpected one is not quoted."""
    if isinstance(error, SplitserveError):
        return error.http_status, error_body(error.http_status, str(error), error.field)
    return 500, error_body(500, "internal error: see the gateway's log")


async def error_response(request: Request, error: Exception) -> Response:
    """Return the response for an exception that a route has raised."""
    if isinstance(error, HTTPException):
        status = error.status_code
        body = error_body(status, f"{error.detail}: {request.scope['path']}")
    else:
        status, body = describe_error(error)
    headers = {"retry-after": "1"} if status in _RETRYABLE_STATUSES else None
    return JSONResponse(body, status_code=status, headers=headers)
