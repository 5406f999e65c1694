"""The errors that users see. Each message names the cause."""

from typing import ClassVar

from grpc import StatusCode


class StartupError(Exception):
    """A process cannot start. The command line prints the message as one line."""


class SplitserveError(Exception):
    """A request failed. The class decides the status on both HTTP and gRPC."""

    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[StatusCode] = StatusCode.INTERNAL

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidRequestError(SplitserveError):
    """The request cannot be served as it stands."""

    http_status = 400
    grpc_status = StatusCode.INVALID_ARGUMENT


class NotFoundError(SplitserveError):
    """The request names a model that is not served here."""

    http_status = 404
    grpc_status = StatusCode.NOT_FOUND


class UnavailableError(SplitserveError):
    """The server cannot take the request now. It is safe to retry."""

    http_status = 503
    grpc_status = StatusCode.UNAVAILABLE


def from_grpc_status(code: int, message: str) -> SplitserveError:
    """The error for the number of a gRPC status."""
    kinds = {kind.grpc_status.value[0]: kind for kind in SplitserveError.__subclasses__()}
    return kinds.get(code, SplitserveError)(message)


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit in a line of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
