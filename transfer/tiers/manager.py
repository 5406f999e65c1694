"""Rank 0's part: it has every finished page copied to the tiers, and fills pages from them."""

import asyncio
import contextlib
import logging
import time

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.fill import TIERS, Delivery, Fill, Filler
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.rank_group import RankGroup

logger = logging.getLogger(__name__)
_PAGES_AT_ONCE = 64
_MAX_QUEUED = 4096


class TierManager:
    """A `Filler`, which leaves the fills from other workers to `peers`."""

    def __init__(
        self, rank_group: RankGroup, peers: Filler, compute_seconds_per_page: float
    ) -> None:
        self._rank_group, self._peers, self._recompute_seconds = (
            rank_group,
            peers,
            compute_seconds_per_page,
        )
        self._loop = asyncio.get_running_loop()
        self._unsaved: asyncio.Queue[tuple[bytes, list[bytes]]] = asyncio.Queue(_MAX_QUEUED)
        self._loading: dict[Fill, asyncio.Task[None]] = {}
        self._cancelled: set[Fill] = set()

    def attach(self, engine: EngineCore) -> None:
        """Not at once, because an engine needs its filler first."""
        self._engine, engine.first_sources = engine, [TIERS]
        engine.scheduler.table.note_pages = self._note_pages

    def start(self, fill: Fill) -> None:
        if fill.source is not TIERS:
            self._peers.start(fill)
        else:
            self._loop.call_soon_threadsafe(self._start, fill)

    def cancel(self, fill: Fill) -> None:
        if fill.source is not TIERS:
            self._peers.cancel(fill)
        else:  # A copy that has begun must end before its pages are let go.
            self._loop.call_soon_threadsafe(self._cancel, fill)

    async def save_forever(self) -> None:
        """Pages are copied as they are made, so that evicting one never waits for a copy."""
        while True:
            namespace, names = await self._unsaved.get()
            for end in range(len(names), 0, -_PAGES_AT_ONCE):
                await self._save(namespace, names[max(0, end - _PAGES_AT_ONCE) : end])
            self._unsaved.task_done()

    async def finish_saving(self) -> None:
        await self._unsaved.join()
        while any(each.writing for each in await self._rank_group.ask("Tiers", pb.TiersRequest())):
            await asyncio.sleep(0.02)

    def _note_pages(self, namespace: bytes, names: list[bytes]) -> None:
        """From the engine's thread: these are new, or have just been used."""
        self._loop.call_soon_threadsafe(self._enqueue, namespace, names)

    def _enqueue(self, namespace: bytes, names: list[bytes]) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._unsaved.put_nowait((namespace, names))

    async def _save(self, namespace: bytes, names: list[bytes]) -> None:
        locate = self._engine.scheduler.cache.locate
        places = {name: place for name in names if (place := locate(name))}
        pages = [page for page, _ in places.values()]
        await self._rank_group.ask("Stage", pb.StageRequest(names=places, pages=pages))
        intact = [name for name in names if locate(name) == places.get(name) or name not in places]
        await self._rank_group.ask("Keep", pb.KeepRequest(namespace=namespace, names=intact))

    def _start(self, fill: Fill) -> None:
        self._loading[fill] = asyncio.create_task(self._load(fill))
        self._loading[fill].add_done_callback(lambda _: self._end(fill))

    def _cancel(self, fill: Fill) -> None:
        if fill in self._loading:
            self._cancelled.add(fill)

    def _end(self, fill: Fill) -> None:
        task = self._loading.pop(fill)
        self._cancelled.discard(fill)
        self._engine.post(self._engine.scheduler.fills.end, fill)
        if not task.cancelled() and (error := task.exception()):
            logger.warning("no pages from the tiers: %s", error)

    async def _load(self, fill: Fill) -> None:
        fills, size = self._engine.scheduler.fills, self._engine.scheduler.cache.page_size
        # A page that the tiers lack is not yet a miss: another worker may have it.
        pages = await self._engine.call(fills.reserve, fill, fill.sequence.prompt_length) or []
        done = fill.start // size
        while pages and fill not in self._cancelled:
            began, own = time.monotonic(), pages[:_PAGES_AT_ONCE]
            names = fill.sequence.page_hashes[done : done + len(own)]
            tier, count = await self._ask_tiers(fill.namespace, names, own)
            if not count:
                return
            pages, done = pages[count:], done + count
            delivery = Delivery(done * size, 0, time.monotonic() - began, (), {tier: count * size})
            self._engine.post(fills.deliver, fill, delivery)

    async def _ask_tiers(
        self, namespace: bytes, names: list[bytes], pages: list[int]
    ) -> tuple[str, int]:
        """The nearest tier that gave every rank the first page, and how many it gave them all."""
        for tier in ("host", "storage"):
            order = pb.LoadRequest(
                tier=tier,
                namespace=namespace,
                names=names,
                pages=pages,
                rival_seconds=self._recompute_seconds,
            )
            if count := min(each.pages for each in await self._rank_group.ask("Load", order)):
                break
        return tier, count
