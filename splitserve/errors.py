"""The errors that users see. Each message names the cause."""

from typing import ClassVar


class StartupError(Exception):
    """A process cannot start. The command line prints the message as one line."""


class SplitserveError(Exception):
    """A request failed. The class decides the status on both HTTP and gRPC."""

    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidRequestError(SplitserveError):
    """The request cannot be served as it stands."""

    http_status = 400
    grpc_status = "INVALID_ARGUMENT"


class AuthenticationError(SplitserveError):
    """The key is missing or wrong."""

    http_status = 401
    grpc_status = "UNAUTHENTICATED"


class NotFoundError(SplitserveError):
    """The request names a model that is not served here."""

    http_status = 404
    grpc_status = "NOT_FOUND"


class OverloadedError(SplitserveError):
    """The queue is full. Retry after a pause."""

    http_status = 429
    grpc_status = "RESOURCE_EXHAUSTED"


class DeadlineError(SplitserveError):
    """The request ran out of time, and its work has been cancelled."""

    http_status = 504
    grpc_status = "DEADLINE_EXCEEDED"


class UnavailableError(SplitserveError):
    """The server cannot take the request now. It is safe to retry."""

    http_status = 503
    grpc_status = "UNAVAILABLE"


def from_grpc_status(status: str, message: str, field: str | None = None) -> SplitserveError:
    """The error for the name of a gRPC status."""
    kinds = {kind.grpc_status: kind for kind in SplitserveError.__subclasses__()}
    return kinds.get(status, SplitserveError)(message, field)


def from_http_status(status: int, message: str) -> SplitserveError:
    kinds = {kind.http_status: kind for kind in SplitserveError.__subclasses__()}
    return kinds.get(status, SplitserveError)(message)


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit in a line of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
