"""A worker's pool as a whole. Each rank reads its own part from the peer's ranks that have it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.nixl_agent import TransferError
from splitserve.transfer.rank_group import RankGroup


@dataclass
class TransferTotals:
    bytes: int = 0
    seconds: float = 0
    failures: int = 0
    bytes_per_second: float = 0  # at the latest pairing


class PoolReader:
    def __init__(self, rank_group: RankGroup) -> None:
        self._rank_group, self.totals = rank_group, TransferTotals()

    async def connect(self, peer: pb.Pool) -> None:
        await self._rank_group.ask("Connect", pb.ConnectRequest(peer=peer))

    async def disconnect(self, peer: pb.Pool) -> None:
        await self._rank_group.ask("Disconnect", pb.DisconnectRequest(boot_id=peer.boot_id))

    async def read(self, peer: pb.Pool, theirs: Sequence[int], ours: Sequence[int]) -> None:
        """Copy pages into our pool. Do not cancel this: shield it, and keep the pages held."""
        if len(theirs) != len(ours) or max(theirs) >= peer.pages:
            raise TransferError("the peer announced pages that it cannot have")
        began = time.perf_counter()
        order = pb.ReadRequest(boot_id=peer.boot_id, theirs=theirs, ours=ours)
        replies = await self._rank_group.ask(
            "Read", order
        )  # Other reads add to the totals meanwhile.
        self.totals.bytes += sum(each.bytes for each in replies)
        self.totals.seconds += time.perf_counter() - began

    async def measure(self, peer: pb.Pool) -> float:
        """Bytes per second, on the slowest rank's link."""
        rates = await self._rank_group.ask("Measure", pb.MeasureRequest(boot_id=peer.boot_id))
        self.totals.bytes_per_second = float(min(each.bytes_per_second for each in rates))
        return self.totals.bytes_per_second
