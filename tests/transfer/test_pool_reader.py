"""The totals that a worker keeps of its reads from peers."""

import asyncio
from types import SimpleNamespace

from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.pool_reader import PoolReader


def test_reads_that_overlap_are_all_counted():
    async def slow_rank(method, request):
        await asyncio.sleep(0)
        return [pb.ReadResponse(bytes=100 * len(request.ours))]

    async def read_at_once():
        peer = pb.Pool(pages=8)
        await asyncio.gather(reader.read(peer, [0], [0]), reader.read(peer, [1, 2], [1, 2]))

    reader = PoolReader(SimpleNamespace(call_all=slow_rank))
    asyncio.run(read_at_once())
    assert reader.totals.bytes == 300
