"""Liveness, readiness and metrics on a plain port of their own, where no request is in the way."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from prometheus_client import CollectorRegistry, generate_latest

from splitserve.config import RoleConfig
from splitserve.rpc import network

logger = logging.getLogger(__name__)
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE_SECONDS = 10


@contextlib.asynccontextmanager
async def serving(
    config: RoleConfig,
    live: Callable[[], bool],
    ready: Callable[[], bool],
    registry: CollectorRegistry,
) -> AsyncIterator[None]:
    def answer(path: str) -> tuple[str, bytes]:
        if path == "/metrics":
            return "200 OK", generate_latest(registry)
        if not (check := {"/health": live, "/ready": ready}.get(path)):
            return "404 Not Found", b"this port has /health, /ready and /metrics\n"
        return ("200 OK", b"ok\n") if check() else ("503 Service Unavailable", b"no\n")

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        broken = OSError, EOFError, ValueError, asyncio.LimitOverrunError
        with contextlib.closing(writer), contextlib.suppress(*broken):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                _, target, *_ = (await reader.readuntil(b"\r\n\r\n")).decode().split()
                status, body = answer(target.partition("?")[0])
                head = f"Content-Type: {METRICS_TYPE}\r\nContent-Length: {len(body)}\r\n"
                writer.write(
                    f"HTTP/1.1 {status}\r\n{head}Connection: close\r\n\r\n".encode() + body
                )
                await writer.drain()

    if config.probe_port is None:
        yield
        return
    listener = network.bind(config.host, config.probe_port, "--probe-port")
    logger.info("probes on %s", network.address(config.host, listener.getsockname()[1]))
    with contextlib.closing(await asyncio.start_server(handle, sock=listener)):
        yield
