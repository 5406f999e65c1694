"""The HTTP server: uvicorn, with the control over its connections that draining needs.

This uses uvicorn's internals (`capture_signals`, `server_state`, and each connection's `transport`
and `shutdown`), so pyproject.toml bounds its version.
"""

import asyncio
import contextlib
import fcntl
import socket
import termios
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from splitserve.config import GatewayConfig
from splitserve.gateway.api.http.connection import ConnectionLimits, LimitedConnection

# This is longer than clients keep an idle connection, so none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 120
_SHUTDOWN_GRACE_SECONDS = 1  # for open streams to send their error events


class HttpServer(uvicorn.Server):
    """A uvicorn server that runs as a task, and can tell when its replies have left the machine."""

    def __init__(self, app: ASGIApp, config: GatewayConfig, limits: ConnectionLimits) -> None:
        make_connection: Any = partial(LimitedConnection, limits)
        uvicorn_config = uvicorn.Config(
            app,
            http=make_connection,
            log_config=None,
            lifespan="off",
            ws="none",
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2 * _SHUTDOWN_GRACE_SECONDS,
        )
        super().__init__(uvicorn_config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command line, which handles them the same way for every role."""
        yield

    @property
    def busy(self) -> bool:
        """Return whether a route is running, or a finished reply is still being sent."""
        if self.server_state.tasks:
            return True
        connections = self.server_state.connections
        return any(_has_unsent_bytes(connection.transport) for connection in connections)

    async def serve_until_cancelled(self, listener: socket.socket, unread_seconds: float) -> None:
        """Serve on a bound socket, dropping any client that reads nothing for `unread_seconds`."""
        # Connections inherit this option, and the kernel enforces it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(unread_seconds * 1e3))
        serving = asyncio.create_task(self.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            self.should_exit = True
            await asyncio.wait([serving], timeout=_SHUTDOWN_GRACE_SECONDS)
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await serving

    def end_keep_alive(self) -> None:
        """Close each connection after its current reply.

        A client's next request then makes a new connection, which can go to another gateway.
        """
        for connection in list(self.server_state.connections):
            connection.shutdown()


def _has_unsent_bytes(transport: asyncio.Transport) -> bool:
    """Return whether a socket's send queue holds anything.

    This asks the kernel, because a TLS transport hides the buffer beneath it.
    """
    try:
        queue_size = fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
    except (OSError, TypeError, ValueError):  # The socket has just closed.
        return False
    return any(queue_size)  # These are the bytes of a C int.
