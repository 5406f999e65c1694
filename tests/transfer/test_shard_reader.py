"""One rank reads from real peers that freeze, vanish and die, over each transport."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.rpc.network import parse_address
from splitserve.transfer import net_device, tcp
from splitserve.transfer.errors import TransferError
from tests.support.servers import until, wait_until
from tests.transfer.shard_process import CONTENT, PAGES, as_released, make_reader, pool_of


class ShardProcess:
    """A rank in another process, which UCX can reach only over TCP."""

    def __init__(self):
        self.popen = subprocess.Popen(
            [sys.executable, "-m", "tests.transfer.shard_process"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"UCX_TLS": "tcp"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process = psutil.Process(self.popen.pid)
        self.pool = pb.Pool.FromString(bytes.fromhex(self.popen.stdout.readline()))

    def start_reading(self, pool):
        print(pool.SerializeToString().hex(), file=self.popen.stdin, flush=True)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    @contextmanager
    def frozen(self):
        self.process.suspend()
        wait_until(lambda: self.process.status() == psutil.STATUS_STOPPED)
        try:
            yield
        finally:
            self.process.resume()

    def has_unread_requests(self):
        ports = {connection.laddr.port for connection in self.process.net_connections()}
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        return any(int(row[1][-4:], 16) in ports and int(row[4][-8:], 16) for row in rows)


@contextmanager
def shard_process():
    rank = ShardProcess()
    with rank.popen:
        try:
            yield rank
        finally:
            rank.kill()


@pytest.fixture(scope="module")
def lender():
    with shard_process() as rank:
        yield rank


@pytest.fixture(scope="module")
def neighbour():
    """The pool of a healthy peer that NIXL reads directly."""
    reader = make_reader(CONTENT.clone())
    yield pool_of(reader)  # The reader must live as long as its pool is read.


async def check_reading(reader, target, peer):
    target.zero_()
    reader.connect(peer, rank=0)
    async with asyncio.timeout(20):
        await reader.read(peer.boot_id, PAGES, PAGES)
    assert torch.equal(target, CONTENT)


def test_a_frozen_lender_survives_the_death_of_a_reader_that_waits_for_it(lender):
    with shard_process() as doomed:
        doomed.start_reading(lender.pool)
        assert int(doomed.popen.stdout.readline()) == CONTENT.nbytes
        with lender.frozen():
            doomed.start_reading(lender.pool)
            wait_until(lender.has_unread_requests)
            doomed.kill()
        wait_until(lambda: lender.popen.poll() or not lender.has_unread_requests())
    target = torch.zeros_like(CONTENT)
    asyncio.run(check_reading(make_reader(target), target, lender.pool))

    # Its pool also serves the released workers of a fleet that is being upgraded.
    asyncio.run(check_reading(make_reader(target), target, as_released(lender.pool)))


@pytest.mark.parametrize("describe", [lambda pool: pool, as_released], ids=["tcp", "emulated"])
def test_a_frozen_peer_holds_up_only_its_own_reads(lender, neighbour, describe):
    target = torch.zeros_like(CONTENT)
    reader = make_reader(target)
    stuck = describe(lender.pool)

    async def scenario():
        await check_reading(reader, target, stuck)
        with lender.frozen():
            reading = asyncio.create_task(reader.read(stuck.boot_id, PAGES, PAGES))
            measuring = asyncio.create_task(reader.measure(stuck.boot_id))
            await until(lender.has_unread_requests)
            await check_reading(reader, target, neighbour)
            reader.disconnect(stuck.boot_id)
            reader.connect(stuck, rank=0)
            for _ in range(20):
                await check_reading(reader, target, neighbour)
            # It may still write its pages, so disconnecting must not make it look ended.
            assert not (await asyncio.wait([reading], timeout=0.3))[0]
            target.zero_()
        await asyncio.gather(reading, measuring)
        assert torch.equal(target, CONTENT)
        await check_reading(reader, target, stuck)

    asyncio.run(scenario())


def fill_backlog(address):
    """Connect to a frozen process until further connections hang, as they do in a partition."""
    with suppress(TimeoutError):
        while True:
            socket.create_connection(address, timeout=0.2).close()


@pytest.mark.thorough
def test_connecting_to_a_peer_that_is_cut_off_holds_up_no_other(neighbour):
    target = torch.zeros_like(CONTENT)
    reader = make_reader(target, timeout=0.5)

    async def scenario(cut_off):
        reader.connect(cut_off, rank=0)
        measuring = asyncio.create_task(reader.measure(cut_off.boot_id))
        await check_reading(reader, target, neighbour)
        with pytest.raises(TransferError, match="timed out"):
            await measuring

    with shard_process() as peer, peer.frozen():
        for connection in peer.process.net_connections():
            if connection.status == psutil.CONN_LISTEN:
                fill_backlog(connection.laddr)
        asyncio.run(scenario(peer.pool))


def test_a_tcp_read_that_has_timed_out_writes_nothing_later(lender):
    target = torch.zeros_like(CONTENT)
    reader = make_reader(target, timeout=1)

    async def scenario():
        await check_reading(reader, target, lender.pool)
        target.zero_()
        with lender.frozen(), pytest.raises(TransferError, match="timed out"):
            await reader.read(lender.pool.boot_id, PAGES, PAGES)
        await until(lambda: not lender.has_unread_requests())
        await reader.read(lender.pool.boot_id, remote_pages=[5], local_pages=[0])
        assert torch.equal(target[0], CONTENT[5])
        assert not target[1:].any()

    asyncio.run(scenario())


def test_nothing_is_left_of_a_peer_that_has_been_disconnected(lender):
    target = torch.zeros_like(CONTENT)
    reader = make_reader(target)

    async def scenario():
        await check_reading(reader, target, lender.pool)
        num_threads = threading.active_count()
        reader.disconnect(lender.pool.boot_id)
        for boot_id in "abcde":
            await until(lambda: not reader._closing)
            peer = pb.Pool(boot_id=boot_id, pages=len(PAGES), shards=lender.pool.shards)
            await check_reading(reader, target, peer)
            reader.disconnect(boot_id)
        await until(lambda: threading.active_count() < num_threads and not reader._closing)
        assert not reader._connections

    asyncio.run(scenario())


@pytest.mark.parametrize("transport", ["nixl", "tcp", "tcp, staged"])
def test_a_page_is_put_together_from_ranks_that_divide_it_otherwise(transport, monkeypatch):
    if transport == "tcp, staged":  # as a GPU's pool is
        monkeypatch.setattr(tcp, "_as_bytes", lambda pool: pool.view(-1).view(torch.uint8))
    stages = [
        make_reader(CONTENT[:, :, :2].clone()),
        make_reader(CONTENT[:, :, 2:].clone(), first_layer=2),
    ]
    peer = pool_of(*stages)
    for shard in peer.shards:
        shard.ClearField("tcp_key" if transport == "nixl" else "agent_metadata")
    target = torch.zeros_like(CONTENT[:, 1:])
    reader = make_reader(target, first_head=1)

    async def scenario():
        reader.connect(peer, rank=0)
        await reader.read(peer.boot_id, remote_pages=[7, 2], local_pages=[0, 1])

    asyncio.run(scenario())
    assert torch.equal(target[:2], CONTENT[[7, 2], 1:])
    assert not target[2:].any()


@pytest.mark.parametrize(
    ("has_key", "numbers", "num_bytes"),
    [
        (True, [1, CONTENT.nbytes - 8, 8], 8),
        (False, [1, 0, 8], 0),
        (True, [1, CONTENT.nbytes - 7, 8], 0),
        (True, [1, 2**64 - 1, 8], 0),
        (True, [2**62], 0),
        (True, [2, 0, 8], 0),
    ],
)
def test_the_tcp_server_answers_only_valid_requests(neighbour, has_key, numbers, num_bytes, capfd):
    (shard,) = neighbour.shards
    key = shard.tcp_key if has_key else bytes(len(shard.tcp_key))
    with socket.create_connection(parse_address(shard.tcp_address), timeout=20) as connection:
        connection.sendall(key + np.array(numbers, "<u8").tobytes())
        connection.shutdown(socket.SHUT_WR)
        assert len(connection.recv(100)) == num_bytes
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("devices", "expected"),
    [("lo", "127.0.0.1"), ("mlx5_0:1,lo", "127.0.0.1"), ("all", "127.0.0.1"), ("mlx5_0:1", None)],
)
def test_tcp_is_served_only_on_a_chosen_device(devices, expected):
    assert net_device.ip_address(devices, host="127.0.0.1") == expected
