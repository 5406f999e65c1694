"""Sends one request over HTTP, raw TCP or gRPC, and says how it ended."""

import asyncio
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import grpc
import orjson
from google.protobuf.message import Message

from benchmarks.abuse.server import API_KEY, Server
from splitserve.rpc.status import from_rpc_error

LEFT = 0  # the status of a request whose client gave up, as it had meant to

_AUTHORIZATION = f"Bearer {API_KEY}"
_TAIL_BYTES = 4096


class Outcome(NamedTuple):
    """How a request ended. A gRPC status is given as the HTTP status of the same error."""

    status: int
    message: str = ""


class Client:
    """A client that leaves after `patience` seconds, unless its reply has ended by then."""

    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server = server
        self._session = session

    async def post(self, path: str, body: object, *, patience: float | None = None) -> Outcome:
        """Send JSON, or the bytes of it, and read the reply."""
        data = body if isinstance(body, bytes) else orjson.dumps(body)
        headers = {"authorization": _AUTHORIZATION}
        try:
            async with (
                asyncio.timeout(patience),
                self._session.post(path, data=io.BytesIO(data), headers=headers) as response,
            ):
                tail = b""
                async for part in response.content.iter_any():
                    tail = (tail + part[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        except TimeoutError:
            return Outcome(LEFT)
        except aiohttp.ClientError as error:
            return Outcome(500, repr(error))
        if event := re.search(rb'^data: (\{"error".*)', tail, re.MULTILINE):
            error = orjson.loads(event[1])["error"]
            return Outcome(500 if error["type"] == "server_error" else 400, error["message"])
        if response.ok:
            return Outcome(response.status)
        return Outcome(response.status, orjson.loads(tail)["error"]["message"])

    async def call(
        self,
        method: str,
        request: Message | bytes,
        *,
        patience: float | None = None,
        compression: grpc.Compression | None = None,
    ) -> Outcome:
        """Make a gRPC call on a new connection, and read its responses."""
        data = request if isinstance(request, bytes) else request.SerializeToString()
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(self.server.grpc_address, options) as channel:
            start = channel.unary_stream(f"/splitserve.v1.InferenceService/{method}")
            metadata = [("authorization", _AUTHORIZATION)]
            try:
                async with asyncio.timeout(patience):
                    async for _ in start(data, metadata=metadata, compression=compression):
                        pass
            except TimeoutError:
                return Outcome(LEFT)
            except grpc.aio.AioRpcError as rpc_error:
                error = from_rpc_error(rpc_error)
                return Outcome(error.http_status, str(error))
        return Outcome(200)

    async def open_silent_calls(self, num_calls: int, *, patience: float) -> Outcome:
        """Start health checks, which need no key, and never send their messages."""
        async with grpc.aio.insecure_channel(self.server.grpc_address) as channel:
            start = channel.stream_stream("/grpc.health.v1.Health/Check")
            calls = [start() for _ in range(num_calls)]
            await asyncio.sleep(patience)
            for call in calls:
                call.cancel()
        return Outcome(LEFT)

    async def send_raw(
        self, parts: Iterable[bytes], *, patience: float | None = None, read: bool = True
    ) -> Outcome:
        """Send bytes to the HTTP port, and wait for a reply. Without `read`, take none of it."""
        reader, writer = await asyncio.open_connection(self.server.host, self.server.port)
        sending = asyncio.create_task(_send_all(writer, parts))
        try:
            async with asyncio.timeout(patience):
                if not read:
                    await asyncio.Future()
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readuntil(b"}}")
        except TimeoutError:
            return Outcome(LEFT)
        except (asyncio.IncompleteReadError, ConnectionError):
            return Outcome(500, "the connection was closed without a reply")
        finally:
            sending.cancel()
            writer.transport.abort()
        return Outcome(int(head.split()[1]), orjson.loads(body)["error"]["message"])


def request_head(path: str, content_length: int) -> bytes:
    """Return the first line and the headers of a POST."""
    headers = f"host: a\r\nauthorization: {_AUTHORIZATION}\r\ncontent-length: {content_length}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


async def _send_all(writer: asyncio.StreamWriter, parts: Iterable[bytes]) -> None:
    with suppress(ConnectionError):
        for part in parts:
            writer.write(part)
            await writer.drain()
            await asyncio.sleep(0)  # `drain` returns at once while the buffer has room.
