"""How the HTTP server ends connections, tested with a reply larger than any buffer."""

import asyncio
import socket
import ssl
import time
from contextlib import asynccontextmanager

import pytest
import trustme
import uvloop
from fastapi import Response

from splitserve.config import GatewayConfig
from splitserve.gateway.api.http.connection import ConnectionLimits
from splitserve.gateway.api.http.server import HttpServer
from splitserve.gateway.budget import Budget
from splitserve.rpc import network
from tests.support.servers import until

BODY = bytes(24 << 20)


@asynccontextmanager
async def unread_reply(tls_folder=None, unread_seconds=60):
    """Give a server, and a client that has sent its request and read nothing."""
    config = GatewayConfig("")
    client = socket.socket()
    if tls_folder:
        authority = trustme.CA()
        pem = str(tls_folder / "pem")
        trust = ssl.create_default_context()
        authority.issue_cert("a").private_key_and_cert_chain_pem.write_to_path(pem)
        authority.configure_trust(trust)
        config = GatewayConfig("", ssl_certfile=pem, ssl_keyfile=pem)
        client = trust.wrap_socket(client, server_hostname="a")
    server = HttpServer(Response(BODY), config, ConnectionLimits(Budget(1 << 20), print))
    listener = network.bind("127.0.0.1", 0, "")
    address = listener.getsockname()
    serving = asyncio.create_task(server.serve_until_cancelled(listener, unread_seconds))
    await until(lambda: server.started)
    with client:
        # Otherwise the kernel may grow this buffer to hold all the rest of the reply.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        await asyncio.to_thread(client.connect, address)
        client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        await until(lambda: server.server_state.total_requests)
        yield server, client
        serving.cancel()
        await asyncio.wait([serving])


@pytest.mark.parametrize("tls", [False, True])
def test_a_server_is_busy_until_a_slow_reader_has_its_reply(tmp_path, tls):
    def read_slowly(client):
        received = 0
        while received < len(BODY) // 2:
            received += len(client.recv(1 << 20))
        time.sleep(0.2)
        return received

    async def scenario():
        async with unread_reply(tmp_path if tls else None) as (server, client):
            server.end_keep_alive()
            received = await asyncio.to_thread(read_slowly, client)
            assert server.busy
            rest = await asyncio.to_thread(client.makefile("rb").read)
            assert received + len(rest) > len(BODY)
            await until(lambda: not server.busy)

    uvloop.run(scenario())


def test_a_reader_that_takes_nothing_is_dropped():
    async def scenario():
        async with unread_reply(unread_seconds=0.5) as (server, _):
            assert server.server_state.connections
            await until(lambda: not server.server_state.connections)

    uvloop.run(scenario())
