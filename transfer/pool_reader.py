"""Reads whole pages from a peer's pool, by having each rank of this worker read its shard."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.errors import TransferError
from splitserve.transfer.rank_group import RankGroup


@dataclass
class TransferTotals:
    """Counts of this worker's reads from peers. The fields are those of `pb.Transfers`."""

    bytes: int = 0
    seconds: float = 0
    failures: int = 0
    bytes_per_second: float = 0  # as measured at the latest pairing


class PoolReader:
    """Rank 0's interface to the `ShardReader` of every rank, as if the worker had only one."""

    def __init__(self, rank_group: RankGroup) -> None:
        self._rank_group = rank_group
        self.totals = TransferTotals()

    async def connect(self, peer: pb.Pool) -> None:
        """Prepare every rank to read from a peer."""
        await self._rank_group.call_all("Connect", pb.ConnectRequest(peer=peer))

    async def disconnect(self, peer: pb.Pool) -> None:
        """Have every rank forget a peer, once its reads from that peer have ended."""
        await self._rank_group.call_all("Disconnect", pb.DisconnectRequest(boot_id=peer.boot_id))

    async def read(
        self,
        peer: pb.Pool,
        remote_pages: Sequence[int],
        local_pages: Sequence[int],
        *,
        states: bool = False,
    ) -> tuple[int, float]:
        """Copy a peer's pages, or its state pages, into the pool. Return the bytes and seconds.

        Do not cancel this, because the ranks would go on writing. Shield it, and hold the pages.
        """
        num_pages = peer.state_pages if states else peer.pages
        if len(remote_pages) != len(local_pages) or max(remote_pages) >= num_pages:
            raise TransferError("the peer announced pages that it cannot have")
        started = time.perf_counter()
        request = pb.ReadRequest(
            boot_id=peer.boot_id, theirs=remote_pages, ours=local_pages, states=states
        )
        responses = await self._rank_group.call_all("Read", request)
        num_bytes = sum(response.bytes for response in responses)
        seconds = time.perf_counter() - started
        self.totals.bytes += num_bytes
        self.totals.seconds += seconds
        return num_bytes, seconds

    async def measure(self, peer: pb.Pool) -> pb.MeasureResponse:
        """Measure the link from a peer. It is only as fast and direct as the worst rank's."""
        request = pb.MeasureRequest(boot_id=peer.boot_id)
        responses = await self._rank_group.call_all("Measure", request)
        slowest = min(response.bytes_per_second for response in responses)
        self.totals.bytes_per_second = float(slowest)
        is_direct = all(response.is_direct for response in responses)
        return pb.MeasureResponse(bytes_per_second=slowest, is_direct=is_direct)
