"""Carries out fills by fetching pages from other workers, chunk by chunk."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.fill import Delivery, Fill
from splitserve.observability import logs, tracing
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.rpc import wire
from splitserve.rpc.security import Cluster
from splitserve.transfer.errors import DeclinedError, TransferError
from splitserve.transfer.peer import Lease, Peer
from splitserve.transfer.pool_reader import PoolReader

logger = logging.getLogger(__name__)
_UNUSED_PEER_SECONDS = 600


class PageClient:
    """The `Filler` that fetches pages from other workers.

    The engine's thread calls `start` and `cancel`. Each fill then runs as a task on the event loop
    that created this object.
    """

    engine: EngineCore  # Set after construction, because an engine needs its filler first.

    def __init__(
        self,
        reader: PoolReader,
        fingerprint: dict[str, str],
        parallel: str,
        timeout: float,
        cluster: Cluster,
        min_bytes_per_second: float = 0,
    ) -> None:
        """Fetch over TCP only from peers whose links give each rank `min_bytes_per_second`."""
        self._min_bytes_per_second = min_bytes_per_second
        self.totals = reader.totals
        self._reader = reader
        self._fingerprint = fingerprint
        self._parallel = parallel
        self._timeout = timeout
        self._cluster = cluster
        self._loop = asyncio.get_running_loop()
        self._peers: dict[str, Peer] = {}  # by address
        self._last_used: dict[str, float] = {}  # by address
        self._closing: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
        self._tasks: dict[Fill, asyncio.Task[None]] = {}

    def start(self, fill: Fill) -> None:
        self._loop.call_soon_threadsafe(self._start, fill)

    def cancel(self, fill: Fill) -> None:
        self._loop.call_soon_threadsafe(self._cancel, fill)

    def links(self) -> dict[str, float]:
        """Return the bytes per second of the links that have lately been timed, by address."""
        rates = {address: peer.link.bytes_per_second() for address, peer in self._peers.items()}
        return {address: rate for address, rate in rates.items() if rate}

    def _start(self, fill: Fill) -> None:
        logs.request_id.set(fill.source.context.get(tracing.REQUEST_ID, ""))
        peer = self._peer_at(fill.source.address)
        task = asyncio.create_task(self._fetch(peer, fill))
        task.add_done_callback(lambda _: self._end(fill))
        self._tasks[fill] = task

    def _cancel(self, fill: Fill) -> None:
        if fill in self._tasks:
            self._tasks[fill].cancel()

    def _end(self, fill: Fill) -> None:
        """Tell the engine that the fill will write no more pages, and log why if it fell short."""
        task = self._tasks.pop(fill)
        self.engine.post(self.engine.scheduler.fills.end, fill)
        error = None if task.cancelled() else task.exception()
        if error is None:
            return
        if isinstance(error, DeclinedError):
            level = logging.DEBUG
        else:
            level = logging.WARNING
            self.totals.failures += 1
        unexpected = None if isinstance(error, TransferError) else error
        logger.log(level, "no pages from %s: %s", fill.source.address, error, exc_info=unexpected)

    def _peer_at(self, address: str) -> Peer:
        if address not in self._peers:
            # A new address often replaces one that will never come back.
            self._close_unused_peers()
            self._peers[address] = Peer(
                address=address,
                reader=self._reader,
                fingerprint=self._fingerprint,
                timeout=self._timeout,
                cluster=self._cluster,
                min_bytes_per_second=self._min_bytes_per_second,
            )
        self._last_used[address] = time.monotonic()
        return self._peers[address]

    def _close_unused_peers(self) -> None:
        in_use = {fill.source.address for fill in self._tasks}
        for address, last_used in list(self._last_used.items()):
            if time.monotonic() - last_used > _UNUSED_PEER_SECONDS and address not in in_use:
                del self._last_used[address]
                closing = asyncio.create_task(self._peers.pop(address).close())
                self._closing.add(closing)
                closing.add_done_callback(self._closing.discard)

    async def _fetch(self, peer: Peer, fill: Fill) -> None:
        """Carry out a fill: open a lease, and fetch each chunk as the peer announces it.

        A chunk is read, then confirmed by the peer as unchanged, and then delivered to the
        scheduler.
        """
        fills = self.engine.scheduler.fills
        opening = self._opening_for(fill)
        # The engine answers only between steps, so it is asked while the peer computes.
        reserving = asyncio.ensure_future(self.engine.call(fills.reserve, fill))
        async with peer.lease(opening) as lease:
            next_chunk = partial(lease.next_chunk, lambda: fill.sequence.snapshot_places)
            chunk = await next_chunk()
            num_cached_tokens = chunk.end_tokens if opening.cached_only else chunk.cached_tokens
            self.engine.post(fills.record_hits, fill, num_cached_tokens, chunk.recomputed_tokens)
            unfilled_pages = await reserving
            tier_tokens = _cap_tier_tokens(chunk.tier_tokens, num_cached_tokens - fill.start)
            previous = pb.PrefillResponse()
            while unfilled_pages:
                started = time.monotonic()
                num_pages = len(chunk.pages)
                await self._read(
                    peer,
                    lease,
                    remote_pages=list(chunk.pages),
                    local_pages=unfilled_pages[:num_pages],
                )
                if chunk.state_pages:
                    await self._read_states(peer, lease, fill, chunk)
                await lease.confirm()
                delivery = Delivery(
                    end=chunk.end_tokens,
                    queue_seconds=chunk.queue_seconds - previous.queue_seconds,
                    encode_seconds=chunk.encode_seconds - previous.encode_seconds,
                    transfer_seconds=time.monotonic() - started,
                    scores=wire.decode_scores(chunk.scores),
                    tier_tokens=tier_tokens,
                    is_foreign=chunk.parallel != self._parallel,
                    state_end=chunk.end_tokens if chunk.state_pages else 0,
                )
                self.engine.post(fills.deliver, fill, delivery)
                if opening.cached_only:  # The peer announces all that it has in one chunk.
                    break
                tier_tokens = {}  # They count once, with the first chunk.
                previous = chunk
                unfilled_pages = unfilled_pages[num_pages:]
                if unfilled_pages:
                    chunk = await next_chunk()

    def _opening_for(self, fill: Fill) -> pb.Open:
        """Return the first message of the fill's lease."""
        # The peer may get the prompt's start from other workers. One of those is this worker,
        # which knows better than the gateway how much it holds.
        prefix_sources = (
            replace(source, cached_tokens=max(source.cached_tokens or 0, fill.start))
            for source in fill.source.prefix_sources
        )
        return pb.Open(
            tokens=fill.tokens,
            namespace=fill.namespace,
            have_tokens=fill.start,
            fingerprint=self._fingerprint,
            scoring=wire.encode_scoring(fill.scoring),
            cached_only=not fill.source.computes,
            lenders=wire.encode_sources(prefix_sources),
            context=fill.source.context,
            adapter=fill.sequence.adapter,
            images=wire.encode_images(fill.sequence.images),
            snapshot_places=fill.sequence.snapshot_places,
            precedence=pb.Precedence(tenant=fill.sequence.tenant, priority=fill.sequence.priority),
        )

    async def _read_states(
        self, peer: Peer, lease: Lease, fill: Fill, chunk: pb.PrefillResponse
    ) -> None:
        """Read those of a chunk's state pages that this worker needs, or has room for."""
        reserve = self.engine.scheduler.fills.reserve_states
        local = await self.engine.call(reserve, fill, chunk.end_tokens, list(chunk.state_pages))
        if local is None:
            raise DeclinedError("its state pages are not those that are needed")
        if local:
            remote_pages = [chunk.state_pages[index] for index in local]
            await self._read(peer, lease, remote_pages, list(local.values()), states=True)

    async def _read(
        self,
        peer: Peer,
        lease: Lease,
        remote_pages: list[int],
        local_pages: list[int],
        *,
        states: bool = False,
    ) -> None:
        """Read pages from a peer.

        However this ends, even by cancellation, either nothing will write to the local pages any
        more, or they are in quarantine.
        """
        reading = asyncio.create_task(
            self._read_or_quarantine(
                peer, lease.pool, remote_pages=remote_pages, local_pages=local_pages, states=states
            )
        )
        try:
            await asyncio.shield(reading)
        except asyncio.CancelledError:
            await asyncio.gather(reading, return_exceptions=True)
            raise

    async def _read_or_quarantine(
        self,
        peer: Peer,
        pool: pb.Pool,
        remote_pages: list[int],
        local_pages: list[int],
        *,
        states: bool,
    ) -> None:
        read = asyncio.create_task(
            self._reader.read(pool, remote_pages, local_pages, states=states)
        )
        await asyncio.wait([read], timeout=self._timeout)
        if read.done():
            error = read.exception()
            if not error:
                peer.link.record(*read.result())
        else:
            self._quarantine(read, local_pages, states=states)
            error = TransferError(f"a read did not end in {self._timeout:g} s")
        if error:
            peer.suspend_if_paired(pool)
            raise error

    def _quarantine(self, read: asyncio.Task[Any], pages: list[int], *, states: bool) -> None:
        """Keep a stalled read's pages out of use until it ends."""
        table = self.engine.scheduler.table
        pool = table.states.pool if states else table.cache

        def end_quarantine(read: asyncio.Task[Any]) -> None:
            if not read.cancelled():
                logger.info("a stalled read has ended: %s", read.exception() or "it completed")
                self.engine.post(pool.end_quarantine, pages)

        self.engine.post(pool.quarantine, pages)
        read.add_done_callback(end_quarantine)


def _cap_tier_tokens(tier_tokens: Mapping[str, int], max_tokens: int) -> dict[str, int]:
    """Limit the peer's counts of tokens loaded from each tier to `max_tokens` in all.

    The peer may have loaded pages that this worker already had, and those must not count twice.
    """
    max_tokens = max(0, max_tokens)
    from_host = min(tier_tokens.get("host", 0), max_tokens)
    from_storage = min(tier_tokens.get("storage", 0), max_tokens - from_host)
    return {"host": from_host, "storage": from_storage}
