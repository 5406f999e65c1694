"""The HTTP server behind --probe-port. It answers one request on each connection."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from aiohttp import web
from aiohttp.http import HttpProcessingError

_MAX_CONNECTION_SECONDS = 10


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filter aiohttp's log: drop the tracebacks of malformed requests and lost connections."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError)


logger = logging.getLogger(__name__)
logger.setLevel(logging.WARNING)  # aiohttp's debug lines are about single connections.
logger.addFilter(_is_our_fault)


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket, answer: Callable[[str], tuple[HTTPStatus, bytes]], content_type: str
) -> AsyncIterator[None]:
    """Serve HTTP on a socket while the block runs. `answer` returns a path's status and body.

    At the end of the block, open connections are closed without waiting for their clients.
    """
    loop = asyncio.get_running_loop()

    async def handle(request: web.BaseRequest) -> web.Response:
        status, body = answer(request.path)
        response = web.Response(status=status, body=body, headers={"Content-Type": content_type})
        response.force_close()
        return response

    http_server = web.Server(handle, access_log=None, logger=logger)

    def accept() -> web.RequestHandler:
        connection = http_server()
        # One deadline covers a client that sends nothing, or only some of its request.
        loop.call_later(_MAX_CONNECTION_SECONDS, connection.force_close)
        return connection

    tcp_server = await loop.create_server(accept, sock=listener)
    try:
        yield
    finally:
        tcp_server.close()
        for connection in http_server.connections:
            connection.force_close()
