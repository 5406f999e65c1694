"""Discovery and the Watch stream, against scripted workers."""

import asyncio
import socket
import threading
from contextlib import AsyncExitStack

import pytest

from tests.support.scripted import listening, watching
from tests.support.servers import until


@pytest.fixture
def dns(monkeypatch):
    """Replace the resolver with a dict from a name to its hosts, or to a function for them."""
    records = {}

    def resolve(name, port, **options):
        hosts = records[name]() if callable(records[name]) else records[name]
        if not hosts:
            raise socket.gaierror(socket.EAI_AGAIN, "the resolver is down")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port)) for host in hosts]

    monkeypatch.setattr("splitserve.gateway.cluster.discovery.socket.getaddrinfo", resolve)
    monkeypatch.setattr("splitserve.gateway.cluster.fleet._RESOLVE_SECONDS", 0.02)
    return records


def test_a_gap_in_the_updates_brings_a_snapshot():
    async def scenario():
        async with listening("127.0.0.1") as worker, watching(worker.address) as fleet:

            def matched(*page_hashes):
                return fleet.router.rank([worker.address], page_hashes, 16)[0].num_pages

            worker.updates.put_nowait({"number": 1, "added": [b"b"]})
            await until(lambda: matched(b"a", b"b") == 2)
            worker.page_hashes = [b"c"]
            worker.updates.put_nowait({"number": 3, "added": [b"d"]})
            await until(lambda: matched(b"c"))
            assert (worker.num_snapshots, matched(b"a"), matched(b"c", b"d")) == (2, 0, 1)

    asyncio.run(scenario())


def test_a_worker_that_is_stuck_or_different_is_not_used(caplog):
    async def scenario():
        async with listening("127.0.0.1") as worker, watching(worker.address) as fleet:
            worker.info.stuck = True
            worker.updates.put_nowait({"number": 1})
            await until(lambda: not fleet.ready)
            worker.info.stuck = False
            worker.info.fingerprint["config"] = "y"
            await until(lambda: "config differs" in caplog.text)
            assert not fleet.ready

    asyncio.run(scenario())


def test_a_name_is_followed_as_its_addresses_change(dns):
    hosts = ["127.0.0.2"]
    dns["decode.test"] = hosts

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
            await until(lambda: fleet.workers.keys() == {new.address})

    asyncio.run(scenario())


def test_an_address_can_pass_to_the_other_role_while_another_name_hangs(dns):
    async def scenario():
        dns.update(prefill=["127.0.0.2"], decode=["127.0.0.3"], slow=["127.0.0.4"])
        async with listening("127.0.0.2") as worker:
            names = {name: f"{name}:{worker.port}" for name in dns}
            answered = threading.Event()
            async with watching(
                names["decode"], prefill=(names["prefill"], names["slow"])
            ) as fleet:
                assert not fleet.ready
                dns["slow"] = lambda: answered.wait(30) and []
                await asyncio.sleep(0.1)
                dns.update(prefill=["127.0.0.3"], decode=["127.0.0.2"])
                await until(lambda: fleet.ready)
                answered.set()

    asyncio.run(scenario())


def test_a_silent_address_that_leaves_its_name_does_not_hold_up_the_start(dns):
    async def scenario():
        async with listening("127.0.0.2") as worker:
            with socket.create_server(("127.0.0.3", worker.port)):
                answers = [["127.0.0.2", "127.0.0.3"]]
                dns["decode"] = lambda: answers.pop() if answers else ["127.0.0.2"]
                async with watching(f"decode:{worker.port}") as fleet:
                    assert fleet.workers.keys() == {worker.address}

    asyncio.run(scenario())


def test_limits_outlast_the_workers_even_if_no_request_has_read_them():
    async def scenario():
        pod = AsyncExitStack()
        worker = await pod.enter_async_context(listening("127.0.0.1"))
        async with watching(worker.address) as fleet:
            await pod.aclose()
            await until(lambda: not fleet.ready)
            assert fleet.max_length == 9

    asyncio.run(scenario())


def test_decode_workers_that_differ_are_reported(caplog):
    async def scenario():
        async with listening("127.0.0.1") as one, listening("127.0.0.1") as other:
            one.info.fingerprint["dtype"] = "a"
            other.info.fingerprint["dtype"] = "b"
            async with watching(one.address, other.address):
                assert "cannot be paired: dtype differs" in caplog.text

    asyncio.run(scenario())
