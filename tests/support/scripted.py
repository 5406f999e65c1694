"""Workers that say what a test tells them to, and a gateway's view of them."""

import asyncio
from contextlib import asynccontextmanager

from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc.security import Cluster


class ScriptedWorker(rpc.WorkerServiceServicer):
    """A decode worker with no engine, whose attributes a test sets."""

    def __init__(self):
        self.info = pb.InfoResponse(
            role="decode", max_length_tokens=9, page_size_tokens=16, fingerprint={"config": "x"}
        )
        self.page_hashes = [b"a"]  # for each snapshot
        self.updates = asyncio.Queue()  # the fields of each WatchResponse after a snapshot
        self.reply = None  # the GenerateResponse for a stream's first request
        self.num_snapshots = 0

    async def Generate(self, requests, context):
        await anext(requests, None)
        if self.reply:  # Otherwise the stream breaks.
            yield self.reply
            await asyncio.Future()

    async def Watch(self, request, context):
        self.num_snapshots += 1
        yield pb.WatchResponse(snapshot=True, added=self.page_hashes, info=self.info)
        while True:
            yield pb.WatchResponse(info=self.info, **await self.updates.get())


@asynccontextmanager
async def listening(host, port=0, **security):
    """Serve a scripted worker while the block runs. `security` is its token and its TLS folder."""
    worker = ScriptedWorker()
    server, worker.port = Cluster(WorkerConfig("", **security)).server(host, port)
    rpc.add_WorkerServiceServicer_to_server(worker, server)
    rpc.add_DecodeServiceServicer_to_server(worker, server)
    worker.address = f"{host}:{worker.port}"
    await server.start()
    try:
        yield worker
    finally:
        await server.stop(None)


@asynccontextmanager
async def watching(*names, prefill=(), **security):
    """Give a fleet that follows these decode workers, once it has tried each of them."""
    config = GatewayConfig(
        "", decode_workers=names, prefill_workers=prefill, worker_timeout=60, **security
    )
    fleet = Fleet(config, {"config": "x"})
    task = asyncio.create_task(fleet.watch())
    await asyncio.wait_for(fleet.wait_for_workers(require_all=False), 20)
    try:
        yield fleet
    finally:
        task.cancel()
        await asyncio.wait([task])
