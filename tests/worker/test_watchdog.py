"""What a worker does when its engine is stuck in a step."""

import asyncio
import threading

import grpc
import pytest

from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.startup.loading import load_model
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.transfer.errors import TransferError
from splitserve.transfer.peer import Lease
from splitserve.transfer.server import PageServer, serve_cached
from splitserve.worker.service import WorkerService
from tests.support.servers import until


def test_a_stuck_engine_is_reported_and_then_ends_its_process(tiny, monkeypatch):
    model = load_model(WorkerConfig(str(tiny), watchdog_timeout=0.2))
    engine = model.create_engine(decode_policy(model.config, arrival_order))
    service = WorkerService(
        role="decode",
        model=model,
        engine=engine,
        page_client=None,
        gauges=None,
        lora_manager=None,
        rank_group=None,
    )
    go_on = threading.Event()
    exits = []
    monkeypatch.setattr("splitserve.worker.service._TICK_SECONDS", 0.02)
    monkeypatch.setattr("splitserve.worker.service.os._exit", exits.append)

    async def scenario():
        tasks = [asyncio.create_task(engine.run()), asyncio.create_task(service.run_watchdog())]
        await asyncio.sleep(0.5)
        assert not engine.stuck  # An idle engine is alive.
        engine.post(go_on.wait, 30)
        await until(lambda: engine.stuck)
        assert not exits
        await until(lambda: exits)
        go_on.set()
        await until(lambda: not engine.stuck)
        for task in tasks:
            task.cancel()

    asyncio.run(scenario())


def test_a_stuck_engine_ends_its_leases(tiny):
    model = load_model(WorkerConfig(str(tiny)))
    engine = model.create_engine(decode_policy(model.config, arrival_order))  # It never runs.

    async def scenario():
        server = grpc.aio.server()
        page_server = PageServer(
            engine,
            pool=pb.Pool(),
            fingerprint={},
            parallel="",
            lease_seconds=30,
            start=serve_cached,
        )
        rpc.add_PrefillServiceServicer_to_server(page_server, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            lease = Lease(rpc.PrefillServiceStub(channel).Prefill(), timeout=30)
            await lease.send(pb.PrefillRequest(open=pb.Open(tokens=[1], cached_only=True)))
            await lease.send(pb.PrefillRequest(wait=pb.Wait()))
            engine.stuck = True
            with pytest.raises(TransferError, match="stuck"):
                await lease.send(pb.PrefillRequest(wait=pb.Wait()))
        await server.stop(grace=None)

    asyncio.run(scenario())
