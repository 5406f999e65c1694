"""uvicorn, with the end of its connections in our hands."""

import asyncio
import contextlib
import fcntl
import socket
import termios
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from splitserve.config import GatewayConfig

_LAST_WORDS_SECONDS = 1


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, config: GatewayConfig) -> None:
        settings = uvicorn.Config(
            app,
            log_config=None,
            lifespan="off",
            ws="none",
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            # Longer than clients keep a connection, so that none is closed just as it is reused.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=2 * _LAST_WORDS_SECONDS,
        )
        super().__init__(settings)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command line handles signals, the same way for every role.

    @property
    def busy(self) -> bool:
        """A reply that its route has finished may still be on its way to a slow reader."""
        state = self.server_state
        return bool(state.tasks) or any(_has_unsent(each.transport) for each in state.connections)

    async def serve_until_cancelled(self, listener: socket.socket, unread_seconds: float) -> None:
        # Connections inherit this, and the kernel ends those whose reader takes nothing.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(unread_seconds * 1e3))
        serving = asyncio.create_task(self.serve([listener]))
        try:
            await asyncio.shield(serving)
        finally:
            self.should_exit = True
            await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)  # for streams' error events
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await serving

    def end_keep_alive(self) -> None:
        """Each client's next request then makes a new connection, which goes to another gateway."""
        for connection in list(self.server_state.connections):
            connection.shutdown()


def _has_unsent(transport: asyncio.Transport) -> bool:
    """Asks the kernel, because TLS hides the buffer beneath it."""
    try:
        return any(fcntl.ioctl(transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4)))
    except (OSError, TypeError, ValueError):  # It has just closed.
        return False
