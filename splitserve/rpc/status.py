"""Maps our errors to gRPC statuses on a server, and back again on a client."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from splitserve.errors import SplitserveError, from_grpc_status


@asynccontextmanager
async def abort_on_error(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """End a call with the status and the message of any `SplitserveError` that the block raises."""
    try:
        yield
    except SplitserveError as error:
        await context.abort(grpc.StatusCode[error.grpc_status], str(error))


def from_rpc_error(error: grpc.RpcError, prefix: str = "") -> SplitserveError:
    """Return our error for a call that failed, with `prefix` before the server's message."""
    status = error.code().name
    return from_grpc_status(status, prefix + (error.details() or status))
