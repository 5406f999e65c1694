"""The Worker service: what gateways and probes learn of a worker, without waiting for a step."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from splitserve.engine.core import EngineCore
from splitserve.engine.scheduling.pacing import target_gap
from splitserve.engine.startup.loading import LoadedModel
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import FEATURES, IMAGES
from splitserve.rpc.status import abort_on_error
from splitserve.transfer.client import PageClient
from splitserve.transfer.rank_group import RankGroup
from splitserve.worker.gauges import Gauges
from splitserve.worker.lora import LoraManager
from splitserve.worker.role import Role

logger = logging.getLogger(__name__)
# Watch looks for news at this interval, and after this many looks sends an update in any case.
_POLL_SECONDS = 0.1
_POLLS_PER_HEARTBEAT = 5
_TICK_SECONDS = 0.5  # of the watchdog


class _UnsentChanges:
    """The changes to the prefix cache that one gateway has not been sent."""

    def __init__(self, max_changes: int) -> None:
        # Whether each page hash was added or removed. None means that a snapshot is due.
        self.changes: dict[bytes, bool] | None = None
        self._max_changes = max_changes

    def add(self, changes: dict[bytes, bool]) -> None:
        if self.changes is not None:
            self.changes |= changes
            if len(self.changes) > self._max_changes:  # The gateway has fallen far behind.
                self.changes = None

    def take(self) -> dict[bytes, bool] | None:
        changes = self.changes
        self.changes = {}
        return changes

    @property
    def has_news(self) -> bool:
        return self.changes is None or bool(self.changes)


class WorkerService:
    """Reports a worker's state and cache, takes its admin calls, and watches for a stuck engine."""

    def __init__(
        self,
        role: Role,
        model: LoadedModel,
        engine: EngineCore,
        page_client: PageClient,
        gauges: Gauges,
        lora_manager: LoraManager,
        rank_group: RankGroup,
    ) -> None:
        self._role = role
        self._model = model
        self._config = model.config
        self._engine = engine
        self._page_client = page_client
        self._gauges = gauges
        self._lora_manager = lora_manager
        self._rank_group = rank_group

    def info(self) -> pb.InfoResponse:
        """Return the worker's present state."""
        engine = self._engine
        timer = engine.scheduler.timer
        tower = self._model.tower
        return pb.InfoResponse(
            role=self._role.name,
            pid=os.getpid(),
            fingerprint=self._model.fingerprint,
            max_length_tokens=engine.max_length,
            max_running_requests=self._config.max_running_requests,
            page_size_tokens=self._config.page_size,
            draining=engine.draining,
            stuck=engine.stuck,
            pages=vars(engine.page_counts),
            state_pages=vars(engine.state_page_counts),
            snapshot_pages=engine.scheduler.table.states.snapshot_pages,
            load=vars(engine.load()),
            totals=vars(engine.scheduler.table.totals),
            transfers=vars(self._page_client.totals),
            parallel=self._model.shard.numerics,
            adapters=self._lora_manager.entries.values(),
            adapter_digests=sorted(engine.adapters),
            features=(*FEATURES, IMAGES) if tower else FEATURES,
            vision=tower.spec.digest() if tower else "",
            wanted_tiles=self._wanted_tiles(),
            start_role=self._role.at_start,
            role_obstacle=self._role.obstacle,
            elastic_gateways=self._role.elastic_gateways,
            rates=timer.rates._asdict(),
            timing=pb.Timing(
                busy_seconds=timer.busy_seconds,
                prompt_seconds=timer.prompt_seconds,
                decode_seconds=timer.decode_seconds,
                busy_share=self._gauges.busy_share,
            ),
            links=self._page_client.links(),
            page_bytes=self._model.layout.pages.page_bytes,
            chunk_tokens=self._config.chunked_prefill_size,
            target_gap_seconds=target_gap(engine.scheduler.policy, timer.rates),
            core_table=self._config.core_table,
            tiers=self._gauges.tiers,
        )

    async def Info(self, request: pb.InfoRequest, context: object) -> pb.InfoResponse:
        return self.info()

    async def Flush(self, request: pb.FlushRequest, context: object) -> pb.FlushResponse:
        num_pages = await self._engine.call(self._engine.scheduler.flush)
        if self._config.enable_hierarchical_cache:
            await self._rank_group.call_all("Tiers", pb.TiersRequest(clear_host=True))
        return pb.FlushResponse(pages=num_pages)

    async def SetAdapter(
        self, request: pb.SetAdapterRequest, context: Any
    ) -> pb.SetAdapterResponse:
        async with abort_on_error(context):
            # Shielded, so that the ranks agree even if the caller leaves.
            entry = await asyncio.shield(self._lora_manager.set(request.adapter))
        return pb.SetAdapterResponse(adapter=entry)

    async def SetRole(self, request: pb.SetRoleRequest, context: Any) -> pb.SetRoleResponse:
        async with abort_on_error(context):
            self._role.change(request.role)
        return pb.SetRoleResponse()

    async def Watch(
        self, request: pb.WatchRequest, context: object
    ) -> AsyncIterator[pb.WatchResponse]:
        num_pages = self._engine.page_counts.total + self._engine.state_page_counts.total
        unsent = _UnsentChanges(max_changes=2 * num_pages)
        wants_more = asyncio.Event()

        def listen(changes: dict[bytes, bool]) -> None:
            unsent.add(changes)
            if any(tile not in info.wanted_tiles for tile in self._wanted_tiles()):
                wants_more.set()

        info = self.info()
        self._engine.cache_listeners.append(listen)
        try:
            with self._role.watched_by(request):
                for number in itertools.count():
                    info = self.info()
                    wants_more.clear()
                    yield self._watch_response(number, info, unsent.take())
                    await self._wait_for_news(info, unsent, wants_more)
        finally:
            self._engine.cache_listeners.remove(listen)

    async def run_watchdog(self) -> None:
        """Mark the engine as stuck once a step has taken --watchdog-timeout. At twice that, exit.

        Time is counted in turns of this loop and not by the clock, so a pause of the whole process
        does not count.
        """
        max_ticks = self._config.watchdog_timeout / _TICK_SECONDS
        while True:
            ping = asyncio.ensure_future(self._engine.call(lambda: None))  # It runs between steps.
            for num_ticks in itertools.count(1):
                await asyncio.sleep(_TICK_SECONDS)
                self._engine.stuck = num_ticks >= max_ticks and not ping.done()
                if ping.done():
                    break
                if num_ticks >= 2 * max_ticks:
                    logger.critical("the engine is stuck in a step: see --watchdog-timeout")
                    os._exit(1)  # The engine's thread can be neither stopped nor waited for.

    def _wanted_tiles(self) -> list[pb.WantedTile]:
        wants = self._engine.images.wants if self._engine.images else {}
        return [pb.WantedTile(key=key, number=want.number) for key, want in wants.items()]

    async def _wait_for_news(
        self, last_info: pb.InfoResponse, unsent: _UnsentChanges, is_urgent: asyncio.Event
    ) -> None:
        for _ in range(_POLLS_PER_HEARTBEAT):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_urgent.wait(), _POLL_SECONDS)
            if unsent.has_news or self._engine.draining or self.info() != last_info:
                return

    def _watch_response(
        self, number: int, info: pb.InfoResponse, changes: dict[bytes, bool] | None
    ) -> pb.WatchResponse:
        """Return a `Watch` update of the cache's `changes`, or of all its page hashes if None."""
        update = pb.WatchResponse(number=number, info=info)
        if changes is None:
            # Changes from before the snapshot may still follow it, and lead to the same result.
            update.snapshot = True
            table = self._engine.scheduler.table
            names = table.cache.page_hashes() + table.states.pool.state_keys()
            names += table.images.tile_keys()
            changes = dict.fromkeys(names, True)
        update.added.extend(page_hash for page_hash, added in changes.items() if added)
        update.removed.extend(page_hash for page_hash, added in changes.items() if not added)
        return update
