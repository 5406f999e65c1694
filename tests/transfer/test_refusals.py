"""A caller tells a peer that declines a lease from one that has failed, whatever the wording."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.startup.loading import load_model
from splitserve.errors import InvalidRequestError, NotFoundError, UnavailableError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc import network
from splitserve.transfer.errors import DeclinedError, TransferError
from splitserve.transfer.peer import Lease
from splitserve.transfer.server import PageServer, serve_cached
from tests.support.release import export_release

RELEASE_CLIENT = """
import asyncio, sys, grpc
from splitserve.proto.worker.v1 import worker_pb2 as pb, worker_pb2_grpc as rpc
from splitserve.transfer.peer import Lease

async def main():
    async with grpc.aio.insecure_channel(sys.argv[1]) as channel:
        lease = Lease(rpc.PrefillServiceStub(channel).Prefill(), 30)
        try:
            await lease.ask(open=pb.Open(tokens=[1], cached_only=True))
        except Exception as error:
            print(type(error).__name__)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(WorkerConfig(str(tiny)))


@pytest.fixture
def engine(model):
    return model.create_engine(decode_policy(model.config, arrival_order))  # It never runs.


@asynccontextmanager
async def serving(engine, start=serve_cached):
    """Run a page server, and yield its address."""
    server = grpc.aio.server()
    page_server = PageServer(
        engine, pool=pb.Pool(), fingerprint={}, parallel="", lease_seconds=30, start=start
    )
    rpc.add_PrefillServiceServicer_to_server(page_server, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(grace=None)


async def error_from_opening(address):
    async with grpc.aio.insecure_channel(address) as channel:
        lease = Lease(rpc.PrefillServiceStub(channel).Prefill(), timeout=30)
        with pytest.raises(TransferError) as caught:
            await lease.send(pb.PrefillRequest(open=pb.Open(tokens=[1], cached_only=True)))
    return caught.value


@pytest.mark.parametrize(
    ("states", "refusal", "expected"),
    [
        (["draining"], UnavailableError("any other words"), DeclinedError),
        ([], NotFoundError("any other words"), DeclinedError),
        ([], UnavailableError("its battery is draining"), TransferError),
        (["draining"], InvalidRequestError("the request is wrong"), TransferError),
        (["draining", "stuck"], UnavailableError("its engine is stuck"), TransferError),
    ],
)
def test_only_draining_and_missing_pages_are_no_failure(engine, states, refusal, expected):
    def refuse(*args):
        raise refusal

    async def scenario():
        async with serving(engine, start=refuse) as address:
            return await error_from_opening(address)

    for state in states:
        setattr(engine, state, True)
    error = asyncio.run(scenario())
    assert type(error) is expected
    assert str(error) == str(refusal)


def test_a_peer_that_refuses_connections_has_failed():
    with network.bind("127.0.0.1", 0, flag="") as reserved:
        error = asyncio.run(error_from_opening(network.address(*reserved.getsockname())))
    assert type(error) is TransferError


def test_a_draining_engine_declines_in_the_words_that_the_release_looks_for(engine):
    async def scenario():
        async with serving(engine) as address:
            return await error_from_opening(address)

    engine.draining = True
    error = asyncio.run(scenario())
    assert type(error) is DeclinedError
    assert str(error).endswith("is draining")


@pytest.mark.thorough
def test_a_caller_of_the_release_sees_that_a_draining_engine_declines(engine, tmp_path):
    release = export_release(tmp_path)

    async def scenario():
        async with serving(engine) as address:
            command = *release.python, "-c", RELEASE_CLIENT, address
            caller = await asyncio.create_subprocess_exec(
                *command, env=release.environment, stdout=asyncio.subprocess.PIPE
            )
            output, _ = await caller.communicate()
        return output.decode().strip()

    engine.draining = True
    assert asyncio.run(scenario()) == "DeclinedError"
