"""Rank 0's control of the tiers: it saves every full page to them, and loads pages from them."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from functools import partial

from splitserve.common.snapshots import deepest_snapshot
from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.fill import TIERS, Delivery, Fill, Filler
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.rank_group import RankGroup
from splitserve.transfer.tiers.fault_log import FaultLog
from splitserve.transfer.tiers.storage import PageChain

_PAGES_PER_CALL = 64
_MAX_QUEUED_CHAINS = 4096  # Beyond this, pages go unsaved.
_POLL_SECONDS = 0.02


class TierManager:
    """The `Filler` of a worker that has tiers. It loads pages from the tiers, and saves them there.

    A fill whose source is another worker is handed to `peer_filler`. `recompute_seconds` is the
    time to compute one page, and a tier is read only while it is faster than that.
    """

    def __init__(
        self, rank_group: RankGroup, peer_filler: Filler, recompute_seconds: float
    ) -> None:
        self._rank_group = rank_group
        self._peer_filler = peer_filler
        self._recompute_seconds = recompute_seconds
        self._loop = asyncio.get_running_loop()
        self._unsaved: asyncio.Queue[tuple[PageChain, bool]] = asyncio.Queue(_MAX_QUEUED_CHAINS)
        self._tasks: dict[Fill, asyncio.Task[None]] = {}
        self._cancelled: set[Fill] = set()
        self._faults = FaultLog("the tiers")

    def attach(self, engine: EngineCore) -> None:
        """Make the tiers the engine's first source of pages, and subscribe to its finished pages.

        This cannot be done at construction, because an engine needs its filler first.
        """
        self._engine = engine
        engine.first_sources = [TIERS]
        engine.scheduler.table.on_pages_used = self._note_pages
        engine.scheduler.table.states.on_snapshot = partial(self._note_pages, states=True)

    def start(self, fill: Fill) -> None:
        if fill.source is TIERS:
            self._loop.call_soon_threadsafe(self._start, fill)
        else:
            self._peer_filler.start(fill)

    def cancel(self, fill: Fill) -> None:
        if fill.source is TIERS:
            self._loop.call_soon_threadsafe(self._cancel, fill)
        else:
            self._peer_filler.cancel(fill)

    async def save_forever(self) -> None:
        """Copy pages to the tiers as they are finished, so that an eviction never waits."""
        while True:
            (namespace, page_hashes), states = await self._unsaved.get()
            try:
                # The chain's start is saved last, so that the tiers evict it last.
                for end in range(len(page_hashes), 0, -_PAGES_PER_CALL):
                    start = max(0, end - _PAGES_PER_CALL)
                    await self._save(namespace, page_hashes[start:end], states=states)
            except Exception as error:
                self._faults.warn("cannot save pages", error)
            self._unsaved.task_done()

    async def finish_saving(self) -> None:
        """Wait until every rank has written its queued pages to storage."""
        await self._unsaved.join()
        while True:
            responses = await self._rank_group.call_all("Tiers", pb.TiersRequest())
            if not any(response.writing for response in responses):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _note_pages(
        self, namespace: bytes, page_hashes: list[bytes], *, states: bool = False
    ) -> None:
        """Queue new or recently used pages for saving. The engine's thread calls this."""
        self._loop.call_soon_threadsafe(self._enqueue, PageChain(namespace, page_hashes), states)

    def _enqueue(self, chain: PageChain, states: bool) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._unsaved.put_nowait((chain, states))

    async def _save(self, namespace: bytes, page_hashes: Sequence[bytes], *, states: bool) -> None:
        """Have every rank save these pages, except any that the engine reuses during the copy."""
        # A location is a page of the pool, and a count of how often that has been emptied.
        scheduler = self._engine.scheduler
        cache = scheduler.table.states.pool if states else scheduler.cache
        locations = {}
        for page_hash in page_hashes:
            if location := cache.locate(page_hash):
                locations[page_hash] = location
        pages = [page for page, _ in locations.values()]
        request = pb.StageRequest(
            names=locations,
            pages=pages,
            foreign_pages=filter(cache.is_foreign, pages),
            states=states,
        )
        await self._rank_group.call_all("Stage", request)
        # A page that had left the pool was not copied, but the tiers may have it already.
        intact = [
            page_hash
            for page_hash in page_hashes
            if page_hash not in locations or cache.locate(page_hash) == locations[page_hash]
        ]
        await self._rank_group.call_all(
            "Keep", pb.KeepRequest(namespace=namespace, names=intact, states=states)
        )

    def _start(self, fill: Fill) -> None:
        task = asyncio.create_task(self._load(fill))
        task.add_done_callback(lambda _: self._end(fill))
        self._tasks[fill] = task

    def _cancel(self, fill: Fill) -> None:
        """Stop a fill after its present copy, which must end before the pages are released."""
        if fill in self._tasks:
            self._cancelled.add(fill)

    def _end(self, fill: Fill) -> None:
        task = self._tasks.pop(fill)
        self._cancelled.discard(fill)
        self._engine.post(self._engine.scheduler.fills.end, fill)
        if not task.cancelled() and (error := task.exception()):
            self._faults.warn("cannot load pages", error)

    async def _load(self, fill: Fill) -> None:
        """Load and deliver the fill's pages, a batch at a time, until the tiers lack one."""
        fills = self._engine.scheduler.fills
        page_size = self._engine.scheduler.cache.page_size
        unfilled_pages = await self._engine.call(fills.reserve, fill)
        if unfilled_pages is None:
            return
        num_filled = fill.start // page_size
        while unfilled_pages and fill not in self._cancelled:
            started = time.monotonic()
            pages = unfilled_pages[:_PAGES_PER_CALL]
            page_hashes = fill.sequence.page_hashes[num_filled : num_filled + len(pages)]
            tier, loaded = await self._load_from_nearest(
                fill.namespace, page_hashes, pages, self._recompute_seconds
            )
            num_loaded = loaded.pages
            if not num_loaded:
                break
            unfilled_pages = unfilled_pages[num_loaded:]
            num_filled += num_loaded
            delivery = Delivery(
                end=num_filled * page_size,
                queue_seconds=0,
                transfer_seconds=time.monotonic() - started,
                tier_tokens={tier: num_loaded * page_size},
                is_foreign=loaded.foreign,
            )
            self._engine.post(fills.deliver, fill, delivery)
        if self._engine.scheduler.table.states.snapshot_pages and fill not in self._cancelled:
            await self._load_snapshot(fill, num_filled)

    async def _load_snapshot(self, fill: Fill, num_filled: int) -> None:
        """Load and deliver the tiers' deepest snapshot within the pages that the fill has."""
        started = time.monotonic()
        scheduler = self._engine.scheduler
        states = scheduler.table.states
        page_size = scheduler.cache.page_size
        page_hashes = fill.sequence.page_hashes
        num_resumable = fill.sequence.num_matched_tokens // page_size
        if num_filled <= num_resumable:
            return
        first_index = max(0, num_resumable + 1 - states.snapshot_pages)
        request = pb.FindRequest(names=page_hashes[first_index:num_filled])
        responses = await self._rank_group.call_all("Find", request)
        found = set.intersection(*(set(response.names) for response in responses))
        place = deepest_snapshot(
            num_filled,
            states.snapshot_pages,
            lambda index: page_hashes[index] in found or bool(states.pool.find(page_hashes[index])),
        )
        if place <= num_resumable:
            return

        offered = range(max(0, place - states.snapshot_pages), place)
        end = place * page_size
        pages = await self._engine.call(scheduler.fills.reserve_states, fill, end, offered)
        if pages is None:
            return
        rival_seconds = self._recompute_seconds * (place - num_resumable) / len(offered)
        is_foreign = False
        tier = "host"
        indices = list(pages)
        while indices:
            batch = indices[:_PAGES_PER_CALL]
            tier, loaded = await self._load_from_nearest(
                fill.namespace,
                [page_hashes[index] for index in batch],
                [pages[index] for index in batch],
                rival_seconds,
                states=True,
            )
            if not loaded.pages or fill in self._cancelled:
                return
            is_foreign |= loaded.foreign
            del indices[: loaded.pages]
        delivery = Delivery(
            end=num_filled * page_size,
            queue_seconds=0,
            transfer_seconds=time.monotonic() - started,
            # The pages that the pool already had are of use only now.
            tier_tokens={tier: min(end, fill.start) - num_resumable * page_size},
            is_foreign=is_foreign,
            state_end=end,
        )
        self._engine.post(scheduler.fills.deliver, fill, delivery)

    async def _load_from_nearest(
        self,
        namespace: bytes,
        page_hashes: list[bytes],
        pages: list[int],
        rival_seconds: float,
        *,
        states: bool = False,
    ) -> tuple[str, pb.LoadResponse]:
        """Load pages from the first tier, host or else storage, that has the first on every rank.

        Return the tier, and the pages that all the ranks got from it.
        """
        for tier in ("host", "storage"):
            request = pb.LoadRequest(
                tier=tier,
                namespace=namespace,
                names=page_hashes,
                pages=pages,
                rival_seconds=rival_seconds,
                states=states,
            )
            responses = await self._rank_group.call_all("Load", request)
            num_loaded = min(response.pages for response in responses)
            if num_loaded:
                break
        is_foreign = any(response.foreign for response in responses)
        return tier, pb.LoadResponse(pages=num_loaded, foreign=is_foreign)
