"""What the gRPC port does with a call before its method sees it."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from splitserve.config import GatewayConfig
from splitserve.gateway.api.grpc import service
from splitserve.gateway.api.grpc.guard import Guard
from splitserve.gateway.budget import Budget
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.images.loader import ImageLoader
from splitserve.gateway.metrics import Metrics
from splitserve.gateway.pipeline import Pipeline
from splitserve.gateway.tenants import ApiKeys
from splitserve.proto.v1 import inference_pb2 as pb
from splitserve.rpc import network
from tests.support.servers import until


@asynccontextmanager
async def serving():
    """Serve with no worker, and no preprocessor, so that using one is an unexpected error."""
    config = GatewayConfig("")
    budget = Budget(10**7)
    fleet = Fleet(config, {})
    capacity = Capacity(fleet, config)
    metrics = Metrics(fleet, capacity, budget)
    pipeline = Pipeline(
        model_name="m",
        preprocessor=None,
        images=ImageLoader(config),
        fleet=fleet,
        capacity=capacity,
        metrics=metrics,
        request_timeout=None,
    )
    guard = Guard(ApiKeys(GatewayConfig("", api_key="key")), budget=budget, metrics=metrics)
    server, port = network.grpc_server("127.0.0.1", 0, "", guard, None, service.SERVER_OPTIONS)
    task = asyncio.create_task(service.serve(server, pipeline, embedder=None, drain_timeout=0))
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel, asyncio.timeout(60):
        await channel.channel_ready()
        yield SimpleNamespace(channel=channel, port=port, registry=metrics.registry)
    await until(lambda: not budget.memory.used_bytes)
    task.cancel()
    await asyncio.wait([task])


def encoded(**fields):
    return pb.GenerateRequest(**fields).SerializeToString()


MANY_CALLS = {"messages": {"messages": [{"tool_calls": [{}] * 1000}] * 30}}
TOKENIZE = pb.TokenizeRequest(prompt={"text": "a"}).SerializeToString()


@pytest.mark.parametrize(
    ("method", "data", "key", "code", "cause", "outcome"),
    [
        ("Generate", b"\xff\xff", "key", "INVALID_ARGUMENT", "valid GenerateRequest", "invalid"),
        (
            "Fork",
            b"\x0a\x03\x12\x01\xff",
            "key",
            "INVALID_ARGUMENT",
            "valid ForkRequest",
            "invalid",
        ),
        ("Generate", encoded(prompt=MANY_CALLS), "key", "INVALID_ARGUMENT", "30032 val", "invalid"),
        ("Generate", encoded(), "no", "UNAUTHENTICATED", "API key", "unauthorized"),
        ("Unknown", b"", "key", "UNIMPLEMENTED", "no such method", None),
        ("Tokenize", TOKENIZE, "key", "INTERNAL", "see the gateway's log", None),
    ],
    ids=["malformed", "not UTF-8", "too many values", "wrong key", "no method", "unexpected"],
)
def test_a_bad_call_is_told_why(method, data, key, code, cause, outcome, caplog):
    async def scenario():
        async with serving() as server:
            start = server.channel.unary_stream(f"/splitserve.v1.InferenceService/{method}")
            call = start(data, metadata=[("authorization", f"Bearer {key}")])
            assert (await call.code()).name == code
            assert cause in await call.details()
            if outcome:
                labels = {"outcome": outcome}
                assert server.registry.get_sample_value("splitserve_requests_total", labels) == 1

    asyncio.run(scenario())
    assert ("Traceback" in caplog.text) == (code == "INTERNAL")


def test_a_client_may_ping_as_often_as_it_likes():
    settings, ping, go_away = 4, 6, 7  # types of HTTP/2 frames

    def frame(kind, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, 0, 0, 0, 0, 0]) + payload

    async def scenario():
        async with serving() as server:
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
            for number in range(1, 10):
                writer.write(frame(ping, number.to_bytes(8)))
                payload = b""
                while payload != number.to_bytes(8):
                    header = await reader.readexactly(9)
                    assert header[3] != go_away
                    payload = await reader.readexactly(int.from_bytes(header[:3]))
            writer.close()

    asyncio.run(scenario())
