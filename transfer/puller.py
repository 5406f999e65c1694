"""Carries out fills by pulling pages from prefill workers, chunk by chunk."""

import asyncio
import logging
import time
from collections import Counter

from splitserve import wire
from splitserve.engine.fill import Delivery, Fill
from splitserve.engine.loop import Engine
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.peer import Lease, Peer
from splitserve.transfer.transport import TransferError, Transport

logger = logging.getLogger(__name__)


class Puller:
    """A `Filler`. The work runs on the event loop that creates it."""

    engine: Engine  # Set once the engine, which needs its filler first, exists.

    def __init__(self, transport: Transport, fingerprint: dict[str, str], timeout: float) -> None:
        self._transport, self._fingerprint, self._timeout = transport, fingerprint, timeout
        self._loop = asyncio.get_running_loop()
        self._peers: dict[str, Peer] = {}
        self._tasks: dict[Fill, asyncio.Task[None]] = {}
        self._stalled_reads: Counter[str] = Counter()  # by boot id

    def start(self, fill: Fill) -> None:
        self._loop.call_soon_threadsafe(self._start, fill)

    def cancel(self, fill: Fill) -> None:
        self._loop.call_soon_threadsafe(lambda: fill in self._tasks and self._tasks[fill].cancel())

    def _start(self, fill: Fill) -> None:
        if fill.source not in self._peers:
            self._peers[fill.source] = Peer(fill.source, self._transport, self._timeout)
        self._tasks[fill] = asyncio.create_task(self._pull(self._peers[fill.source], fill))
        self._tasks[fill].add_done_callback(lambda _: self._end(fill))

    def _end(self, fill: Fill) -> None:
        task = self._tasks.pop(fill)
        self.engine.post(self.engine.scheduler.fills.end, fill)
        if not task.cancelled() and (error := task.exception()):
            unexpected = None if isinstance(error, TransferError) else error
            logger.warning("no pages from %s: %s", fill.source, error, exc_info=unexpected)

    async def _pull(self, peer: Peer, fill: Fill) -> None:
        fills = self.engine.scheduler.fills
        order = pb.Open(
            tokens=fill.tokens,
            namespace=fill.namespace,
            have_tokens=fill.start,
            fingerprint=self._fingerprint,
            scoring=wire.encode_scoring(fill.scoring),
        )
        async with peer.lease(order) as lease:
            chunk = await _next_chunk(lease)
            ours = await self.engine.call(fills.reserve, fill, chunk.cached_tokens)
            queued = 0.0
            while ours:
                began, count = time.monotonic(), len(chunk.pages)
                await self._read(peer, lease, list(chunk.pages), ours[:count])
                await lease.ask(confirm=pb.Confirm())
                delivery = Delivery(
                    end=chunk.end_tokens,
                    queue_seconds=chunk.queue_seconds - queued,
                    transfer_seconds=time.monotonic() - began,
                    scores=wire.decode_scores(chunk.scores),
                )
                self.engine.post(fills.deliver, fill, delivery)
                ours, queued = ours[count:], chunk.queue_seconds
                if ours:
                    chunk = await _next_chunk(lease)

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
        read = asyncio.create_task(self._transport.read(pool, theirs, ours))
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


async def _next_chunk(lease: Lease) -> pb.PrefillResponse:
    while not (response := await lease.ask(wait=pb.Wait())).pages:
        pass  # A heartbeat.
    return response
