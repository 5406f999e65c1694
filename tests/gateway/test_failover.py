"""Failover among more workers than a test can start."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from splitserve.config import GatewayConfig
from splitserve.errors import UnavailableError
from splitserve.gateway.attempt import CallContext
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.deadline import Deadline
from splitserve.gateway.failover import Dispatcher
from splitserve.gateway.metrics import Metrics
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import Request, SamplingParams, Token, Trace
from splitserve.rpc import wire
from tests.support.scripted import listening, watching


async def heartbeat(worker):
    for number in range(1, 10**6):
        worker.updates.put_nowait({"number": number})
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("at_once", [True, False])
def test_only_a_request_that_kills_its_workers_is_given_up(at_once):
    """Either four of five are dead and not yet missed, or each dies of the request."""

    async def scenario():
        async with AsyncExitStack() as stack:
            workers = [await stack.enter_async_context(listening("127.0.0.1")) for _ in range(5)]
            fleet = await stack.enter_async_context(watching(*(w.address for w in workers)))
            for worker in workers[4 * at_once :]:
                stack.callback(asyncio.create_task(heartbeat(worker)).cancel)
            if at_once:
                output = wire.encode_output(0, Token(7, 0, (), "length", Trace()))
                workers[4].reply = pb.GenerateResponse(outputs=[output])
                workers[4].info.load.running = 99  # So that it is the last choice.
                await asyncio.sleep(0.1)
            wanted = {0: Request((1,), b"", SamplingParams(1, 1, 1, 0, 0, frozenset()))}
            dispatcher = Dispatcher(fleet, Metrics(fleet, Capacity(fleet, GatewayConfig(""))))
            async for arrived in dispatcher.generate(wanted, CallContext({}, Deadline(), False)):
                wanted.clear()
                tokens = arrived[0]
            return [token.id for token in tokens]

    if at_once:
        assert asyncio.run(scenario()) == [7]
    else:
        with pytest.raises(UnavailableError, match="3 decode workers were lost"):
            asyncio.run(scenario())
