"""When the loss of a worker is worth a warning, and how soon the worker is tried again."""

import asyncio
import logging
from contextlib import AsyncExitStack

import pytest
import trustme

from splitserve.gateway.cluster import worker_client
from splitserve.rpc import network
from tests.support.scripted import listening, watching
from tests.support.servers import until

HOST = "127.0.0.1"


@pytest.fixture
def retries(monkeypatch):
    """Record how long a client chooses to wait after each failed try: "quick" or "slow"."""
    names = {worker_client._RETRY_SECONDS: "quick", worker_client._SLOW_RETRY_SECONDS: "slow"}
    follow_until_lost = worker_client.WorkerClient._follow_until_lost
    chosen = []

    async def recording(client):
        seconds = await follow_until_lost(client)
        chosen.append(names[seconds])
        return seconds

    monkeypatch.setattr(worker_client.WorkerClient, "_follow_until_lost", recording)
    return chosen


@pytest.fixture
def tls(tmp_path):
    """Make a --cluster-tls folder, with a certificate from one authority that trusts another."""
    authorities = {"a": trustme.CA(), "b": trustme.CA()}

    def make_folder(issuer, trusted):
        folder = tmp_path / f"{issuer}-{trusted}"
        folder.mkdir(exist_ok=True)
        leaf = authorities[issuer].issue_cert("splitserve")
        leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
        leaf.private_key_pem.write_to_path(folder / "tls.key")
        bundle = b"".join(authorities[name].cert_pem.bytes() for name in trusted)
        (folder / "ca.crt").write_bytes(bundle)
        return {"cluster_tls": str(folder)}

    return make_folder


def warnings(caplog):
    """Return the warnings that worker clients have logged."""
    return [
        message
        for logger, level, message in caplog.record_tuples
        if logger == worker_client.logger.name and level >= logging.WARNING
    ]


@pytest.mark.parametrize("with_tls", [False, True])
def test_a_worker_that_is_loading_is_awaited_quietly(caplog, retries, tls, with_tls):
    security = tls(issuer="a", trusted="a") if with_tls else {}

    async def scenario():
        with network.bind(HOST, 0, "") as reservation:
            port = reservation.getsockname()[1]
            async with watching(f"{HOST}:{port}", **security) as fleet:
                await until(lambda: len(retries) >= 2)
                assert "loading" in fleet.workers[f"{HOST}:{port}"].problem
                async with listening(HOST, port, **security):
                    await until(lambda: fleet.ready)
                    assert set(retries) == {"quick"}
                    assert not warnings(caplog)

    asyncio.run(scenario())


@pytest.mark.parametrize("drains", [True, False])
def test_only_a_worker_that_stops_without_draining_is_warned_of(caplog, retries, drains):
    async def scenario():
        process = AsyncExitStack()
        worker = await process.enter_async_context(listening(HOST))
        async with watching(worker.address) as fleet:
            client = fleet.workers[worker.address]
            # A stream for requests is open too, and may be the first to break.
            assert client.generate_stream
            if drains:
                worker.info.draining = True
                worker.updates.put_nowait({"number": 1})
                await until(lambda: client.state == "draining")
            await process.aclose()
            await until(lambda: len(retries) >= 2)
            async with listening(HOST, worker.port):
                await until(lambda: fleet.ready)
                assert set(retries) == {"quick"}
                assert bool(warnings(caplog)) != drains

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "mistake", ["token", "worker's certificate", "gateway's certificate", "no TLS", "only TLS"]
)
def test_a_worker_that_rejects_the_gateway_is_named_and_tried_slowly(caplog, retries, tls, mistake):
    on_worker, on_gateway = {
        "token": ({"cluster_token": "right"}, {"cluster_token": "wrong"}),
        "worker's certificate": (tls(issuer="b", trusted="ab"), tls(issuer="a", trusted="a")),
        "gateway's certificate": (tls(issuer="b", trusted="b"), tls(issuer="a", trusted="ab")),
        "no TLS": (tls(issuer="a", trusted="a"), {}),
        "only TLS": ({}, tls(issuer="a", trusted="a")),
    }[mistake]
    cause = "the cluster token is missing or wrong" if mistake == "token" else "--cluster-tls"

    async def scenario():
        async with (
            listening(HOST, **on_worker) as worker,
            watching(worker.address, **on_gateway) as fleet,
        ):
            assert not fleet.ready
            assert set(retries) == {"slow"}
            assert f"not using the decode worker at {worker.address}" in warnings(caplog)[0]
            assert cause in warnings(caplog)[0]

    asyncio.run(scenario())
