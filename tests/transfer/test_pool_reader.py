import asyncio
from types import SimpleNamespace

from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.pool_reader import PoolReader


def test_reads_that_overlap_are_all_counted():
    async def slow_rank(method, order):
        await asyncio.sleep(0)
        return [pb.ReadResponse(bytes=100 * len(order.ours))]

    async def read_at_once():
        peer = pb.Pool(pages=8)
        await asyncio.gather(pools.read(peer, [0], [0]), pools.read(peer, [1, 2], [1, 2]))

    pools = PoolReader(SimpleNamespace(ask=slow_rank))
    asyncio.run(read_at_once())
    assert pools.totals.bytes == 300
