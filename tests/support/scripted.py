"""Workers that say what a test tells them to, and a gateway's view of them."""

import asyncio
from contextlib import asynccontextmanager

import grpc

from splitserve.config import GatewayConfig
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc


class Scripted(rpc.WorkerServiceServicer):
    reply = None

    def __init__(self):
        self.names, self.updates, self.snapshots = [b"a"], asyncio.Queue(), 0
        self.info = pb.InfoResponse(role="decode", max_length_tokens=9, fingerprint={"config": "x"})
        self.info.page_size_tokens = 16

    async def Generate(self, requests, context):
        await anext(requests)
        if self.reply:  # Otherwise the stream breaks.
            yield self.reply
            await asyncio.Future()

    async def Watch(self, request, context):
        self.snapshots += 1
        yield pb.WatchResponse(snapshot=True, added=self.names, info=self.info)
        while True:
            yield pb.WatchResponse(info=self.info, **await self.updates.get())


@asynccontextmanager
async def listening(host, port=0):
    worker, server = Scripted(), grpc.aio.server()
    rpc.add_WorkerServiceServicer_to_server(worker, server)
    rpc.add_DecodeServiceServicer_to_server(worker, server)
    worker.port = server.add_insecure_port(f"{host}:{port}")
    worker.address = f"{host}:{worker.port}"
    await server.start()
    try:
        yield worker
    finally:
        await server.stop(None)


@asynccontextmanager
async def watching(*names, prefill=()):
    config = GatewayConfig("", decode_workers=names, prefill_workers=prefill, worker_timeout=60)
    fleet = Fleet(config, {"config": "x"})
    task = asyncio.create_task(fleet.watch())
    await asyncio.wait_for(fleet.settle(wait_for_all=False), 20)
    try:
        yield fleet
    finally:
        task.cancel()
        await asyncio.wait([task])
