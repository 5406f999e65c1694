"""Carries out fills by pulling pages from other workers, chunk by chunk."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.fill import Delivery, Fill
from splitserve.observability import logs, tracing
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.rpc import wire
from splitserve.rpc.security import Cluster
from splitserve.transfer.nixl_agent import TransferError
from splitserve.transfer.peer import DeclinedError, Lease, Peer
from splitserve.transfer.pool_reader import PoolReader

logger = logging.getLogger(__name__)
_UNUSED_PEER_SECONDS = 600


class PageClient:
    """A `Filler`. The work runs on the event loop that creates it."""

    engine: EngineCore  # Set once the engine, which needs its filler first, exists.

    def __init__(
        self, pools: PoolReader, fingerprint: dict[str, str], timeout: float, cluster: Cluster
    ) -> None:
        self._pools, self._fingerprint, self._timeout = pools, fingerprint, timeout
        self._cluster, self.totals = cluster, pools.totals
        self._last_used: dict[str, float] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._peers: dict[str, Peer] = {}
        self._tasks: dict[Fill, asyncio.Task[None]] = {}
        self._stalled_reads: Counter[str] = Counter()  # by boot id

    def start(self, fill: Fill) -> None:
        self._loop.call_soon_threadsafe(self._start, fill)

    def cancel(self, fill: Fill) -> None:
        self._loop.call_soon_threadsafe(lambda: fill in self._tasks and self._tasks[fill].cancel())

    def _start(self, fill: Fill) -> None:
        logs.request_id.set(fill.source.context.get(tracing.REQUEST_ID, ""))
        self._tasks[fill] = asyncio.create_task(self._pull(self._peer(fill.source.address), fill))
        self._tasks[fill].add_done_callback(lambda _: self._end(fill))

    def _peer(self, address: str) -> Peer:
        if address not in self._peers:
            self._close_unused()  # A new address often replaces one that will never come back.
            self._peers[address] = Peer(address, self._pools, self._timeout, self._cluster)
        self._last_used[address] = time.monotonic()
        return self._peers[address]

    def _close_unused(self) -> None:
        busy = {fill.source.address for fill in self._tasks}
        for address, used in list(self._last_used.items()):
            unused = time.monotonic() - used > _UNUSED_PEER_SECONDS and address not in busy
            if unused and not self._stalled_reads:
                del self._last_used[address]
                self._closing.add(task := asyncio.create_task(self._peers.pop(address).close()))
                task.add_done_callback(self._closing.discard)

    def _end(self, fill: Fill) -> None:
        task = self._tasks.pop(fill)
        self.engine.post(self.engine.scheduler.fills.end, fill)
        if task.cancelled() or not (error := task.exception()):
            return
        failed = not isinstance(error, DeclinedError)
        self.totals.failures += failed
        level = logging.WARNING if failed else logging.DEBUG
        unexpected = None if isinstance(error, TransferError) else error
        logger.log(level, "no pages from %s: %s", fill.source.address, error, exc_info=unexpected)

    async def _pull(self, peer: Peer, fill: Fill) -> None:
        fills, order = self.engine.scheduler.fills, self._order(fill)
        async with peer.lease(order) as lease:
            chunk = await _next_chunk(lease)
            cached = chunk.end_tokens if order.cached_only else chunk.cached_tokens
            ours = await self.engine.call(fills.reserve, fill, cached)
            queued, from_tiers = 0.0, _within(chunk.tier_tokens, cached - fill.start)
            while ours:
                began, count = time.monotonic(), len(chunk.pages)
                await self._read(peer, lease, list(chunk.pages), ours[:count])
                await lease.ask(confirm=pb.Confirm())
                delivery = Delivery(
                    end=chunk.end_tokens,
                    queue_seconds=chunk.queue_seconds - queued,
                    transfer_seconds=time.monotonic() - began,
                    scores=wire.decode_scores(chunk.scores),
                    tier_tokens=from_tiers,
                )
                from_tiers = {}
                self.engine.post(fills.deliver, fill, delivery)
                ours, queued = [] if order.cached_only else ours[count:], chunk.queue_seconds
                if ours:
                    chunk = await _next_chunk(lease)

    def _order(self, fill: Fill) -> pb.Open:
        # One of the lenders is this worker, which knows better than a gateway what it holds.
        lenders = (
            replace(each, cached_tokens=max(each.cached_tokens or 0, fill.start))
            for each in fill.source.lenders
        )
        return pb.Open(
            tokens=fill.tokens,
            namespace=fill.namespace,
            have_tokens=fill.start,
            fingerprint=self._fingerprint,
            scoring=wire.encode_scoring(fill.scoring),
            cached_only=fill.source.cached_tokens is not None,
            lenders=wire.encode_sources(lenders),
            context=fill.source.context,
            adapter=fill.sequence.adapter,
        )

    async def _read(self, peer: Peer, lease: Lease, theirs: list[int], ours: list[int]) -> None:
        """When this ends, however it ends, the pages are at rest or in quarantine."""
        guarded = asyncio.create_task(self._read_or_quarantine(peer, lease.pool, theirs, ours))
        try:
            await asyncio.shield(guarded)
        except asyncio.CancelledError:
            await asyncio.gather(guarded, return_exceptions=True)
            raise

    async def _read_or_quarantine(
        self, peer: Peer, pool: pb.Pool, theirs: list[int], ours: list[int]
    ) -> None:
        if self._stalled_reads[pool.boot_id]:
            raise TransferError("an earlier read from it has not ended")
        read = asyncio.create_task(self._pools.read(pool, theirs, ours))
        await asyncio.wait([read], timeout=self._timeout)
        if not read.done():
            self._quarantine(read, pool.boot_id, ours)
            raise TransferError(f"a read did not end in {self._timeout:g} s")
        if error := read.exception():
            peer.unpair(pool)
            raise error

    def _quarantine(self, read: asyncio.Task[None], boot_id: str, pages: list[int]) -> None:
        def lift(read: asyncio.Task[None]) -> None:
            if not read.cancelled():
                logger.info("a stalled read has ended: %s", read.exception() or "it completed")
                self._stalled_reads -= Counter([boot_id])
                self.engine.post(self.engine.scheduler.cache.end_quarantine, pages)

        self._stalled_reads[boot_id] += 1
        self.engine.post(self.engine.scheduler.cache.quarantine, pages)
        read.add_done_callback(lift)


def _within(tier_tokens: Mapping[str, int], most: int) -> dict[str, int]:
    """A source may have loaded pages that we already had."""
    host = min(tier_tokens.get("host", 0), max(0, most))
    return {"host": host, "storage": min(tier_tokens.get("storage", 0), max(0, most - host))}


async def _next_chunk(lease: Lease) -> pb.PrefillResponse:
    while not (response := await lease.ask(wait=pb.Wait())).pages:
        pass  # A heartbeat.
    return response
