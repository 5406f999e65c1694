"""A decode engine in this process fetches pages from a real prefill worker over NIXL or TCP."""

import asyncio
import os
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from splitserve.common.page_hash import hash_pages
from splitserve.config import WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.startup.loading import load_model
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.request import Request, SamplingParams, Source
from splitserve.rpc.network import parse_address
from splitserve.rpc.security import Cluster
from splitserve.transfer.client import PageClient
from splitserve.transfer.errors import TransferError
from splitserve.transfer.peer import Lease
from splitserve.transfer.pool_reader import PoolReader
from splitserve.transfer.rank_group import RankGroup
from splitserve.transfer.tcp import TcpClient
from splitserve.worker.rank import Rank
from tests.support.release import export_release
from tests.support.servers import COMMAND, Process, until
from tests.transfer.shard_process import as_released

PARAMS = SamplingParams(
    max_tokens=8, temperature=1.0, top_p=1.0, top_k=0, seed=0, end_tokens=frozenset()
)


@contextmanager
def prefill_worker(model, transfer_timeout, command=COMMAND, environment=os.environ, port=0):
    flags = "--model", model, "--port", port, "--transfer-timeout", transfer_timeout
    # Over TCP a read needs the source's help, so freezing the source stalls it.
    environment = environment | {"UCX_TLS": "tcp"}
    with Process(
        "prefill", *flags, "--poison-freed-pages", command=command, env=environment
    ) as process:
        process.address = process.wait_for(r"ready on (\S+),")[1]
        yield process


@pytest.fixture
def prefill(tiny):
    with prefill_worker(tiny, transfer_timeout=1) as process:
        yield process


class Decode:
    """A decode engine whose only source of pages is the worker at `source_address`."""

    def __init__(self, folder, source_address, timeout, min_bytes_per_second=0):
        config = WorkerConfig(
            str(folder), max_total_tokens=512, poison_freed_pages=True, transfer_timeout=timeout
        )
        self.model = load_model(config)
        self.source_address = source_address
        self.cluster = Cluster(config)
        self.rank = Rank(self.model)
        self.reader = PoolReader(RankGroup(self.rank, followers=(), cluster=self.cluster))
        page_client = PageClient(
            reader=self.reader,
            fingerprint=self.model.fingerprint,
            parallel=self.model.shard.numerics,
            timeout=timeout,
            cluster=self.cluster,
            min_bytes_per_second=min_bytes_per_second,
        )
        self.engine = self.model.create_engine(decode_policy(config, arrival_order), page_client)
        page_client.engine = self.engine

    def before_next_read(self, fault):
        async def read(*args, **options):
            del self.reader.read
            await fault()
            return await self.reader.read(*args, **options)

        self.reader.read = read

    def submit(self, namespace, listener=lambda event: None, remote=True):
        request = Request(prompt=tuple(range(100)), namespace=namespace, params=PARAMS)
        sources = [Source(self.source_address)] if remote else []
        return self.engine.submit(request, listener, sources)

    async def generate(self, namespace, remote=True):
        """Return the output's ids and logprobs, and how many tokens were transferred for it."""
        events = asyncio.Queue()
        self.submit(namespace, events.put_nowait, remote=remote)
        tokens = [await events.get() for _ in range(8)]
        return [(token.id, token.logprob) for token in tokens], tokens[-1].trace.transferred

    async def until_it_fetches_again(self):
        async with asyncio.timeout(30):
            while True:
                answer, num_transferred = await self.generate(os.urandom(16))
                assert answer == self.expected
                if num_transferred:
                    return
                await asyncio.sleep(0.1)

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition(self.engine.page_counts):
                await asyncio.sleep(0.01)


@asynccontextmanager
async def running(folder, prefill, timeout=1):
    """Yield a `Decode` that is paired with the prefill worker. It must end with no page held."""
    decode = Decode(folder, prefill.address, timeout)
    task = asyncio.create_task(decode.engine.run())
    try:
        decode.expected, _ = await decode.generate(b"local", remote=False)
        assert await decode.generate(b"paired") == (decode.expected, 99)
        yield decode
        await decode.until(lambda pages: not pages.held and not pages.quarantined)
    finally:
        task.cancel()


@pytest.fixture
def emulated_reads(monkeypatch):
    """Hide peers' TCP addresses, so that NIXL does the reads, which then cannot be cancelled."""
    connect = PoolReader.connect
    monkeypatch.setattr(PoolReader, "connect", lambda self, peer: connect(self, as_released(peer)))


@pytest.mark.parametrize("ending", ["resume", "kill"])
def test_a_stalled_read_is_quarantined_until_it_ends(tiny, prefill, ending, emulated_reads):
    source = psutil.Process(prefill.popen.pid)

    async def freeze():
        source.suspend()
        await asyncio.sleep(0.1)

    async def scenario():
        async with running(tiny, prefill) as decode:
            decode.before_next_read(freeze)
            assert await decode.generate(b"stalled") == (decode.expected, 0)
            await asyncio.sleep(2)  # No timer frees the pages.
            assert decode.engine.page_counts.quarantined == 7
            getattr(source, ending)()
            await decode.until(lambda pages: not pages.quarantined)
            assert await decode.generate(b"stalled") == (decode.expected, 0)
            if ending == "resume":
                await decode.until_it_fetches_again()
            else:
                assert await decode.generate(b"later") == (decode.expected, 0)

    asyncio.run(scenario())


def test_only_one_fill_waits_for_a_silent_peer_and_its_boot_id_is_forgotten(tiny, prefill):
    source = psutil.Process(prefill.popen.pid)

    async def scenario(stack):
        async with running(tiny, prefill) as decode:
            source.suspend()
            for namespace in (b"first", b"second", b"third"):
                assert await decode.generate(namespace) == (decode.expected, 0)
            assert decode.reader.totals.failures == 1
            source.resume()
            await decode.until_it_fetches_again()

            async def kill():
                prefill.popen.kill()
                prefill.popen.wait()

            decode.before_next_read(kill)
            assert await decode.generate(b"killed") == (decode.expected, 0)
            _, port = parse_address(prefill.address)
            await asyncio.to_thread(stack.enter_context, prefill_worker(tiny, 1, port=port))
            await decode.until_it_fetches_again()
            shard_reader = decode.rank._reader
            await until(lambda: len(shard_reader._connections) + len(shard_reader._closing) == 1)

    with ExitStack() as stack:
        asyncio.run(scenario(stack))


def test_a_dead_peer_is_disconnected_although_no_fill_wants_it(tiny, prefill):
    async def scenario():
        async with running(tiny, prefill) as decode:
            disconnected = asyncio.Event()
            disconnect = decode.reader.disconnect

            async def note_disconnect(pool):
                await disconnect(pool)
                disconnected.set()

            decode.reader.disconnect = note_disconnect
            prefill.popen.kill()
            await until(disconnected.is_set)

    asyncio.run(scenario())


@pytest.mark.parametrize("change", ["faster", "direct", "replaced"])
def test_a_tcp_link_that_is_slower_than_computing_is_not_used_until_it_changes(
    tiny, prefill, change, monkeypatch, caplog
):
    async def measure_changed_link(pool):
        is_direct = change != "faster"
        return pb.MeasureResponse(bytes_per_second=1 if is_direct else 1e16, is_direct=is_direct)

    async def scenario(stack):
        decode = Decode(tiny, prefill.address, timeout=5, min_bytes_per_second=1e15)
        task = asyncio.create_task(decode.engine.run())
        decode.expected, _ = await decode.generate(b"local", remote=False)
        await decode.generate(b"measured")
        await until(lambda: "computing is faster than fetching" in caplog.text)
        assert await decode.generate(b"declined") == (decode.expected, 0)
        assert decode.reader.totals.failures == 0

        decode.reader.measure = measure_changed_link
        if change == "replaced":  # The event loop is held meanwhile, so it sees no gap.
            prefill.popen.kill()
            prefill.popen.wait()
            _, port = parse_address(prefill.address)
            stack.enter_context(prefill_worker(tiny, transfer_timeout=1, port=port))
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)
        monkeypatch.setattr("splitserve.transfer.peer.time", later)
        await decode.until_it_fetches_again()
        task.cancel()

    with ExitStack() as stack:
        asyncio.run(scenario(stack))


def test_a_peer_that_answers_but_cannot_be_read_stays_suspended(tiny, prefill, monkeypatch):
    blocked = []

    def block(client, target, spans, known_failures):
        blocked.append(client)
        raise TransferError("a firewall is in the way")

    async def scenario():
        async with running(tiny, prefill) as decode:
            monkeypatch.setattr(TcpClient, "_read_or_hang_up", block)
            assert await decode.generate(b"blocked") == (decode.expected, 0)
            await until(lambda: len(blocked) >= 3)
            assert await decode.generate(b"skipped") == (decode.expected, 0)
            assert decode.reader.totals.failures == 1
            monkeypatch.undo()
            await decode.until_it_fetches_again()

    asyncio.run(scenario())


def test_a_cancelled_fill_keeps_its_pages_until_its_read_ends(tiny, prefill):
    async def scenario():
        reading = asyncio.Event()
        may_go_on = asyncio.Event()

        async def pause():
            reading.set()
            await may_go_on.wait()

        async with running(tiny, prefill) as decode:
            decode.before_next_read(pause)
            sequence = decode.submit(b"cancelled")
            await reading.wait()
            decode.engine.cancel(sequence)
            await asyncio.sleep(0.3)
            assert (list(sequence.page_table), decode.engine.page_counts.held) == ([], 7)
            may_go_on.set()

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


async def are_pages_foreign(folder, prefill):
    """Fetch a prompt's pages, and return the set of whether each is foreign."""
    async with running(folder, prefill, timeout=30) as decode:
        cache = decode.engine.scheduler.cache
        pages = cache.match(hash_pages(b"paired", range(100), cache.page_size))
        return set(map(cache.is_foreign, pages))


def test_pages_from_a_worker_of_equal_sizes_are_not_foreign(tiny, prefill):
    assert asyncio.run(are_pages_foreign(tiny, prefill)) == {False}


@pytest.mark.thorough
def test_pages_from_a_worker_of_the_release_are_foreign(tiny, tmp_path):
    """Its sizes are ours, but it may have fetched the pages from a worker of other sizes."""
    release = export_release(tmp_path)
    with prefill_worker(
        tiny, transfer_timeout=30, command=release.command, environment=release.environment
    ) as prefill:
        assert asyncio.run(are_pages_foreign(tiny, prefill)) == {True}


async def failures_when_the_source_drains(folder, prefill):
    """Check that a request is answered without a draining source. Return the failures counted."""
    async with (
        running(folder, prefill, timeout=30) as decode,
        decode.cluster.channel(prefill.address) as channel,
    ):
        # The worker goes on draining for as long as this lease is open.
        lease = Lease(rpc.PrefillServiceStub(channel).Prefill(), timeout=30)
        opening = pb.Open(tokens=[1], fingerprint=decode.model.fingerprint)
        await lease.send(pb.PrefillRequest(open=opening))
        prefill.popen.terminate()
        await until(lambda: "draining 1 requests" in prefill.log)
        assert await decode.generate(b"refused") == (decode.expected, 0)
        return decode.reader.totals.failures


def test_a_source_that_is_draining_is_a_miss_and_no_failure(tiny):
    with prefill_worker(tiny, transfer_timeout=30) as prefill:
        assert asyncio.run(failures_when_the_source_drains(tiny, prefill)) == 0


@pytest.mark.thorough
def test_a_source_of_the_release_serves_pages_until_it_is_draining(tiny, tmp_path, caplog):
    release = export_release(tmp_path)
    with prefill_worker(
        tiny, transfer_timeout=30, command=release.command, environment=release.environment
    ) as prefill:
        # The release does not mark its refusal, so that counts like any other UNAVAILABLE.
        assert asyncio.run(failures_when_the_source_drains(tiny, prefill)) == 1
    assert "the worker is draining" in caplog.text
