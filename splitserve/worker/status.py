"""The Worker service: what gateways and probes learn of a worker, without waiting for a step."""

import asyncio
import itertools
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

import grpc

from splitserve.engine.core import EngineCore
from splitserve.engine.startup.loading import LoadedModel
from splitserve.errors import SplitserveError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.pool_reader import TransferTotals
from splitserve.transfer.rank_group import RankGroup
from splitserve.worker.lora import Adapters

logger = logging.getLogger(__name__)
_UPDATE_SECONDS = 0.1
_UPDATES_PER_HEARTBEAT = 5
_TICK_SECONDS = 0.5


class _Watcher:
    """The cache's changes that one gateway has not been sent. None asks for a snapshot."""

    def __init__(self, most: int) -> None:
        self.changes: dict[bytes, bool] | None = None
        self._most = most

    def note(self, changes: dict[bytes, bool]) -> None:
        if self.changes is not None:
            self.changes |= changes
            if len(self.changes) > self._most:  # The gateway has fallen far behind.
                self.changes = None


class Status:
    def __init__(
        self,
        role: str,
        model: LoadedModel,
        engine: EngineCore,
        transfers: TransferTotals,
        adapters: Adapters,
        rank_group: RankGroup,
    ) -> None:
        self._role, self._model, self._config = role, model, model.config
        self._engine, self._transfers = engine, transfers
        self._adapters, self._rank_group = adapters, rank_group

    def info(self) -> pb.InfoResponse:
        engine = self._engine
        return pb.InfoResponse(
            role=self._role,
            pid=os.getpid(),
            fingerprint=self._model.fingerprint,
            max_length_tokens=engine.max_length,
            max_running_requests=self._config.max_running_requests,
            page_size_tokens=self._config.page_size,
            draining=engine.draining,
            stuck=engine.stuck,
            pages=vars(engine.pages),
            load=vars(engine.load()),
            totals=vars(engine.scheduler.table.totals),
            transfers=vars(self._transfers),
            parallel=self._model.shard.numerics,
            adapters=self._adapters.named.values(),
            adapter_digests=sorted(engine.adapters),
        )

    async def Info(self, request: pb.InfoRequest, context: object) -> pb.InfoResponse:
        return self.info()

    async def Flush(self, request: pb.FlushRequest, context: object) -> pb.FlushResponse:
        pages = await self._engine.call(self._engine.scheduler.cache.flush)
        if self._config.enable_hierarchical_cache:
            await self._rank_group.ask("Tiers", pb.TiersRequest(clear_host=True))
        return pb.FlushResponse(pages=pages)

    async def SetAdapter(
        self, request: pb.SetAdapterRequest, context: Any
    ) -> pb.SetAdapterResponse:
        try:  # Shielded, so that the ranks agree even if the caller leaves.
            entry = await asyncio.shield(self._adapters.set(request.adapter))
        except SplitserveError as error:
            await context.abort(grpc.StatusCode[error.grpc_status], str(error))
        return pb.SetAdapterResponse(adapter=entry)

    async def Watch(self, request: object, context: object) -> AsyncIterator[pb.WatchResponse]:
        watcher = _Watcher(2 * self._engine.pages.total)
        self._engine.cache_listeners.append(watcher.note)
        try:
            for number in itertools.count():
                info = self.info()
                yield self._update(watcher, pb.WatchResponse(number=number, info=info))
                for _ in range(_UPDATES_PER_HEARTBEAT):
                    await asyncio.sleep(_UPDATE_SECONDS)
                    if watcher.changes != {} or self._engine.draining or self.info() != info:
                        break
        finally:
            self._engine.cache_listeners.remove(watcher.note)

    async def guard_engine(self) -> None:
        """Ticks are counted, not seconds: a process that was frozen whole is not stuck."""
        limit = self._config.watchdog_timeout / _TICK_SECONDS
        while True:
            turn = asyncio.ensure_future(self._engine.call(lambda: None))
            for ticks in itertools.count(1):
                await asyncio.sleep(_TICK_SECONDS)
                self._engine.stuck = ticks >= limit and not turn.done()
                if turn.done():
                    break
                if ticks >= 2 * limit:
                    logger.critical("the engine is stuck in a step: see --watchdog-timeout")
                    os._exit(1)  # Its thread cannot be stopped, or waited for.

    def _update(self, watcher: _Watcher, update: pb.WatchResponse) -> pb.WatchResponse:
        changes, watcher.changes = watcher.changes, {}
        if changes is None:
            # Changes from before this may still follow, and lead to the same result.
            update.snapshot = True
            changes = dict.fromkeys(self._engine.scheduler.cache.page_hashes(), True)
        update.added.extend(name for name, present in changes.items() if present)
        update.removed.extend(name for name, present in changes.items() if not present)
        return update
