"""Discovery and the event stream, against workers that say what the test tells them to."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import grpc

from splitserve.config import GatewayConfig
from splitserve.gateway.fleet import Fleet
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc


class Scripted(rpc.WorkerServiceServicer):
    def __init__(self):
        self.names, self.updates, self.snapshots = [b"a"], asyncio.Queue(), 0
        self.info = pb.InfoResponse(role="decode", max_length_tokens=9, fingerprint={"config": "x"})

    async def Watch(self, request, context):
        self.snapshots += 1
        yield pb.WatchResponse(snapshot=True, added=self.names, info=self.info)
        while True:
            yield pb.WatchResponse(info=self.info, **await self.updates.get())


@asynccontextmanager
async def listening(host, port=0):
    worker, server = Scripted(), grpc.aio.server()
    rpc.add_WorkerServiceServicer_to_server(worker, server)
    worker.port = server.add_insecure_port(f"{host}:{port}")
    worker.address = f"{host}:{worker.port}"
    await server.start()
    try:
        yield worker
    finally:
        await server.stop(None)


@asynccontextmanager
async def watching(name):
    fleet = Fleet(GatewayConfig("", decode_workers=(name,), worker_timeout=60), {"config": "x"})
    task = asyncio.create_task(fleet.watch())
    await fleet.settle(wait_for_all=False)
    try:
        yield fleet
    finally:
        task.cancel()
        await asyncio.wait([task])


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def test_a_gap_in_the_events_brings_a_snapshot():
    async def scenario():
        async with listening("127.0.0.1") as worker, watching(worker.address) as fleet:

            def depth(*names):
                return fleet.router.rank([worker.address], names, 16)[0].pages

            worker.updates.put_nowait({"number": 1, "added": [b"b"]})
            await until(lambda: depth(b"a", b"b") == 2)
            worker.names = [b"c"]
            worker.updates.put_nowait({"number": 3, "added": [b"d"]})
            await until(lambda: depth(b"c"))
            assert (worker.snapshots, depth(b"a"), depth(b"c", b"d")) == (2, 0, 1)

    asyncio.run(scenario())


def test_a_worker_that_is_stuck_or_different_is_not_used(caplog):
    async def scenario():
        async with listening("127.0.0.1") as worker, watching(worker.address) as fleet:
            worker.info.stuck = True
            worker.updates.put_nowait({"number": 1})
            await until(lambda: not fleet.ready)
            worker.info.stuck, worker.info.fingerprint["config"] = False, "y"
            await until(lambda: "config differs" in caplog.text)
            assert not fleet.ready

    asyncio.run(scenario())


def test_a_name_is_followed_as_its_addresses_change(monkeypatch):
    hosts = ["127.0.0.2"]

    def resolve(name, port, *rest):
        assert name == "decode.test"
        if not hosts:
            raise socket.gaierror(socket.EAI_AGAIN, "the resolver is down")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port)) for host in hosts]

    monkeypatch.setattr("splitserve.gateway.discovery.socket.getaddrinfo", resolve)
    monkeypatch.setattr("splitserve.gateway.fleet._RESOLVE_SECONDS", 0.02)

    async def scenario():
        old_pod = AsyncExitStack()
        old = await old_pod.enter_async_context(listening(hosts[0]))
        async with (
            watching(f"decode.test:{old.port}") as fleet,
            listening("127.0.0.3", old.port) as new,
        ):
            hosts[:] = ["127.0.0.3"]
            await until(lambda: fleet.infos().keys() == {old.address, new.address})
            hosts.clear()
            await old_pod.aclose()
            await until(lambda: fleet.links.keys() == {new.address})

    asyncio.run(scenario())
