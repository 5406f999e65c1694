"""A request that is too large and a server that is overloaded give different errors."""

import asyncio

import grpc
import pytest

from splitserve.client import connection
from splitserve.errors import InvalidRequestError, OverloadedError
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.proto.v1 import inference_pb2_grpc as rpc
from splitserve.rpc.network import grpc_server
from splitserve.rpc.security import RequireKey


class Service(rpc.InferenceServiceServicer):
    async def Tokenize(self, request, context):
        return pb.TokenizeResponse(token_ids=[1])

    async def GetModelInfo(self, request, context):
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is larger than max")


def call(method, request):
    """Call a server that has a gateway's limits, and return its response."""

    async def scenario():
        server, port = grpc_server("127.0.0.1", 0, "--grpc-port", RequireKey(None, ""), None)
        rpc.add_InferenceServiceServicer_to_server(Service(), server)
        await server.start()
        client = connection.Connection(f"127.0.0.1:{port}", api_key=None, tls=False, timeout=120)
        try:
            return await asyncio.to_thread(client.call, method, request)
        finally:
            client.close()
            await server.stop(grace=None)

    return asyncio.run(scenario())


def request_of(num_bytes):
    framing_bytes = 10  # a tag and a length, for the prompt and for its text
    request = pb.TokenizeRequest(prompt=pb.Prompt(text="a" * (num_bytes - framing_bytes)))
    assert request.ByteSize() == num_bytes
    return request


def test_the_client_refuses_exactly_the_requests_that_the_server_would(monkeypatch):
    limit = connection.MAX_REQUEST_BYTES
    assert call("Tokenize", request_of(limit)).token_ids == [1]
    too_large = request_of(limit + 1)
    with pytest.raises(InvalidRequestError, match="too large"):
        call("Tokenize", too_large)
    monkeypatch.setattr(connection, "MAX_REQUEST_BYTES", limit + 1)
    with pytest.raises(OverloadedError):  # This is how the server's own refusal looks.
        call("Tokenize", too_large)


def test_an_overload_stays_one_whatever_its_wording():
    with pytest.raises(OverloadedError):
        call("GetModelInfo", pb.GetModelInfoRequest())
