"""A decode engine in this process, pulling from a real prefill worker over real NIXL."""

import asyncio
import os
from contextlib import asynccontextmanager

import psutil
import pytest

from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.startup.loading import load_model
from splitserve.request import Request, SamplingParams, Source
from splitserve.rpc.security import Cluster
from splitserve.transfer.client import PageClient
from splitserve.transfer.pool_reader import PoolReader
from splitserve.transfer.rank_group import RankGroup
from splitserve.worker.rank import Rank
from tests.support.servers import Process


@pytest.fixture
def prefill(tiny):
    # Over TCP a read needs the source's help, so freezing the source stalls it.
    flags = "--model", tiny, "--port", 0, "--transfer-timeout", 1, "--poison-freed-pages"
    with Process("prefill", *flags, env=os.environ | {"UCX_TLS": "tcp"}) as process:
        process.address = process.wait_for(r"ready on (\S+),")[1]
        yield process


class Decode:
    def __init__(self, folder, source, timeout):
        config = WorkerConfig(str(folder), max_total_tokens=512, poison_freed_pages=True)
        self.model, self.source = load_model(config), source
        self.transport = PoolReader(RankGroup(Rank(self.model), (), Cluster(config)))
        page_client = PageClient(self.transport, self.model.fingerprint, timeout, Cluster(config))
        self.engine = page_client.engine = self.model.engine(
            decode_policy(config, arrival_order), page_client
        )

    def before_next_read(self, fault):
        async def read(*args):
            del self.transport.read
            await fault()
            await self.transport.read(*args)

        self.transport.read = read

    def submit(self, salt, listener=lambda event: None, remote=True):
        request = Request(tuple(range(100)), salt, SamplingParams(8, 1.0, 1.0, 0, 0, frozenset()))
        return self.engine.submit(request, listener, [Source(self.source)] * remote)

    async def generate(self, salt, remote=True):
        events = asyncio.Queue()
        self.submit(salt, events.put_nowait, remote)
        tokens = [await events.get() for _ in range(8)]
        return [(token.id, token.logprob) for token in tokens], tokens[-1].trace.transferred

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition(self.engine.pages):
                await asyncio.sleep(0.01)


@asynccontextmanager
async def running(folder, prefill, timeout=1):
    decode = Decode(folder, prefill.address, timeout)
    task = asyncio.create_task(decode.engine.run())
    try:
        decode.expected, _ = await decode.generate(b"local", remote=False)
        assert await decode.generate(b"paired") == (decode.expected, 99)
        yield decode
        await decode.until(lambda pages: not pages.held and not pages.quarantined)
    finally:
        task.cancel()


@pytest.mark.parametrize("ending", ["resume", "kill"])
def test_a_stalled_read_is_quarantined_until_it_ends(tiny, prefill, ending):
    source = psutil.Process(prefill.popen.pid)

    async def freeze():
        source.suspend()
        await asyncio.sleep(0.1)

    async def scenario():
        async with running(tiny, prefill) as decode:
            decode.before_next_read(freeze)
            assert await decode.generate(b"stalled") == (decode.expected, 0)
            await asyncio.sleep(2)  # No timer frees them.
            assert decode.engine.pages.quarantined == 7
            getattr(source, ending)()
            await decode.until(lambda pages: not pages.quarantined)
            assert await decode.generate(b"stalled") == (decode.expected, 0)
            moved = 99 if ending == "resume" else 0
            assert await decode.generate(b"later") == (decode.expected, moved)

    asyncio.run(scenario())


def test_a_cancelled_fill_keeps_its_pages_until_its_read_ends(tiny, prefill):
    async def scenario():
        async with running(tiny, prefill) as decode:
            reading, go_on = asyncio.Event(), asyncio.Event()
            decode.before_next_read(lambda: reading.set() or go_on.wait())
            sequence = decode.submit(b"cancelled")
            await reading.wait()
            decode.engine.cancel(sequence)
            await asyncio.sleep(0.3)
            assert (sequence.pages, decode.engine.pages.held) == ([], 7)
            go_on.set()

    asyncio.run(scenario())


def test_pages_read_after_the_lease_expired_are_not_used(tiny, prefill, caplog):
    async def scenario():
        async with running(tiny, prefill, timeout=10) as decode:
            decode.before_next_read(lambda: asyncio.sleep(3.5))
            assert await decode.generate(b"late") == (decode.expected, 0)

    asyncio.run(scenario())
    assert "the lease has expired" in caplog.text


def test_a_worker_gives_no_pages_to_a_different_model(tiny, prefill, caplog):
    async def scenario():
        async with running(tiny, prefill) as decode:
            decode.model.fingerprint["weights"] = "others"
            assert await decode.generate(b"mismatched") == (decode.expected, 0)

    asyncio.run(scenario())
    assert "weights differs" in caplog.text
