"""The probe port, called by a real HTTP client and over bare sockets."""

import asyncio
import logging
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from splitserve.config import WorkerConfig
from splitserve.errors import StartupError
from splitserve.observability import probe_server, probes
from splitserve.rpc import network

HOST = "127.0.0.1"


@asynccontextmanager
async def probed_role():
    """Yield a role's state, which the test may change, with its port and a client for that."""
    role = SimpleNamespace(live=True, ready=True, registry=CollectorRegistry())
    with network.bind(HOST, 0, flag="") as reserved:
        role.port = reserved.getsockname()[1]
        config = WorkerConfig("", host=HOST, probe_port=role.port)
        async with (
            probes.serving(config, lambda: role.live, lambda: role.ready, role.registry),
            httpx.AsyncClient(base_url=f"http://{HOST}:{role.port}", trust_env=False) as role.http,
        ):
            yield role


async def reply_to(role, data):
    """Send bytes, and return all that the server sends before it closes the connection."""
    reader, writer = await asyncio.open_connection(HOST, role.port)
    with closing(writer):
        writer.write(data)
        return await asyncio.wait_for(reader.read(), 20)


@pytest.mark.parametrize(
    ("path", "live", "ready", "status", "body"),
    [
        ("/health", True, False, 200, "ok\n"),
        ("/health", False, True, 503, "no\n"),
        ("/ready?verbose=1", False, True, 200, "ok\n"),
        ("/ready", True, False, 503, "no\n"),
        ("/v1/models", True, True, 404, "this port has /health, /ready and /metrics\n"),
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_path_answers_with_its_check(method, path, live, ready, status, body):
    async def scenario():
        async with probed_role() as role:
            role.live = live
            role.ready = ready
            return await role.http.request(method, path)

    response = asyncio.run(scenario())
    assert (response.status_code, response.text) == (status, body)
    assert response.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert response.headers["connection"] == "close"


def test_metrics_are_those_of_the_registry():
    async def scenario():
        async with probed_role() as role:
            Gauge("answer", "A number.", registry=role.registry).set(42)
            response = await role.http.get("/metrics")
            assert response.status_code == 200
            assert "answer 42.0" in response.text
            assert response.content == generate_latest(role.registry)

    asyncio.run(scenario())


def test_requests_are_not_logged_even_if_they_are_malformed(caplog):
    async def scenario():
        async with probed_role() as role:
            caplog.clear()
            assert b" 200 " in await reply_to(role, b"GET /health HTTP/1.0\r\n\r\n")
            assert b" 400 " in await reply_to(role, b"not a request\r\n\r\n")
            assert b" 400 " in await reply_to(role, b"GET /health HTTP/1.1\r\nno colon\r\n\r\n")
            assert caplog.messages == []

    caplog.set_level(logging.DEBUG)
    asyncio.run(scenario())


def test_a_metric_that_cannot_be_collected_is_logged(caplog):
    async def scenario():
        async with probed_role() as role:
            Gauge("broken", "A number.", registry=role.registry).set_function(lambda: 1 / 0)
            assert (await role.http.get("/metrics")).status_code == 500

    asyncio.run(scenario())
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("data", [b"", b"GET /health HTTP/1.1\r\nHost: pro"], ids=["idle", "half"])
def test_a_connection_without_a_whole_request_is_closed(data, monkeypatch):
    async def scenario():
        async with probed_role() as role:
            assert await reply_to(role, data) == b""

    monkeypatch.setattr(probe_server, "_MAX_CONNECTION_SECONDS", 0.05)
    asyncio.run(scenario())


def test_an_idle_connection_delays_neither_other_probes_nor_shutdown(monkeypatch):
    async def scenario():
        async with asyncio.timeout(20):
            async with probed_role() as role:
                reader, writer = await asyncio.open_connection(HOST, role.port)
                assert (await role.http.get("/health")).status_code == 200
            with closing(writer):
                assert await reader.read() == b""

    monkeypatch.setattr(probe_server, "_MAX_CONNECTION_SECONDS", 3600)
    asyncio.run(scenario())


def test_a_busy_port_names_its_flag():
    async def scenario():
        async with probed_role() as role:
            config = WorkerConfig("", host=HOST, probe_port=role.port)
            with pytest.raises(StartupError, match="--probe-port"):
                async with probes.serving(config, lambda: True, lambda: True, role.registry):
                    pass

    asyncio.run(scenario())


def test_a_role_without_a_probe_port_does_not_import_aiohttp():
    script = """
import asyncio, sys
import splitserve.cli.commands
from splitserve.config import WorkerConfig
from splitserve.observability import probes

async def main():
    async with probes.serving(WorkerConfig(""), None, None, None):
        print("aiohttp" in sys.modules)

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
