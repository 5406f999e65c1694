"""Maps our errors to gRPC statuses on a server, and back again on a client."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from splitserve.errors import SplitserveError, from_grpc_status

# The message travels percent-encoded in a header, and clients drop headers of over 8 KiB.
_MAX_MESSAGE_BYTES = 2048


@asynccontextmanager
async def abort_on_error(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """End a call with the status and the message of any `SplitserveError` that the block raises."""
    try:
        yield
    except SplitserveError as error:
        message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        await context.abort(grpc.StatusCode[error.grpc_status], message)


def from_rpc_error(error: grpc.RpcError, prefix: str = "") -> SplitserveError:
    """Return our error for a call that failed, with `prefix` before the server's message."""
    status = error.code().name
    return from_grpc_status(status, prefix + (error.details() or status))
