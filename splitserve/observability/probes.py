"""Serves liveness, readiness and metrics on --probe-port, apart from the traffic of requests."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from prometheus_client import CollectorRegistry, generate_latest

from splitserve.config import RoleConfig
from splitserve.rpc import network

logger = logging.getLogger(__name__)
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@contextlib.asynccontextmanager
async def serving(
    config: RoleConfig,
    live: Callable[[], bool],
    ready: Callable[[], bool],
    registry: CollectorRegistry,
) -> AsyncIterator[None]:
    """Serve /health, /ready and /metrics while the block runs, if the role has a probe port."""
    if config.probe_port is None:
        yield
        return
    # Imported here, so that a process without a probe port does not load aiohttp.
    from splitserve.observability import probe_server

    checks = {"/health": live, "/ready": ready}

    def answer(path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(registry)
        if path not in checks:
            return HTTPStatus.NOT_FOUND, b"this port has /health, /ready and /metrics\n"
        if checks[path]():
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, b"no\n"

    listener = network.bind(config.host, config.probe_port, "--probe-port")
    async with probe_server.serving(listener, answer, METRICS_TYPE):
        logger.info("probes on %s", network.address(config.host, listener.getsockname()[1]))
        yield
