"""A worker from ready to drained. With several ranks, this is the first."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable

import grpc
from prometheus_client import CollectorRegistry, ProcessCollector

from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.scheduler import Drafting
from splitserve.engine.startup.loading import LoadedModel
from splitserve.observability import probes
from splitserve.observability.metrics import WorkerMetrics
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc import network
from splitserve.rpc.security import Cluster
from splitserve.transfer.client import PageClient
from splitserve.transfer.pool_reader import PoolReader
from splitserve.transfer.rank_group import RankGroup
from splitserve.transfer.server import PageServer, Starter
from splitserve.transfer.tiers.manager import TierManager
from splitserve.worker.lora import Adapters
from splitserve.worker.rank import Rank
from splitserve.worker.status import Status

logger = logging.getLogger(__name__)
_FLUSH_SECONDS = 0.3


class Worker:
    """Every worker can pull pages and lend them. Its role adds a policy and a service."""

    def __init__(
        self,
        role: str,
        model: LoadedModel,
        policy: Policy,
        start: Starter,
        drafting: Drafting | None = None,
    ) -> None:
        config, rank = model.config, Rank(model)
        self._model, self._start, self._cluster = model, start, Cluster(config)
        rank_group = self._rank_group = RankGroup(
            rank, model.process_group.followers if model.process_group else (), self._cluster
        )
        page_client = PageClient(
            PoolReader(rank_group), model.fingerprint, config.transfer_timeout, self._cluster
        )
        self._tier_manager = None
        if config.enable_hierarchical_cache:
            self._tier_manager = TierManager(
                rank_group, page_client, model.compute_seconds_per_page()
            )
        engine = self.engine = model.engine(policy, self._tier_manager or page_client, drafting)
        page_client.engine = engine
        if self._tier_manager:
            self._tier_manager.attach(engine)
        self._adapters = Adapters(config, engine, rank_group)
        self._status = Status(role, model, engine, page_client.totals, self._adapters, rank_group)

    async def serve(
        self, drain: asyncio.Event, *add_services: Callable[[grpc.aio.Server], None]
    ) -> None:
        """Answer calls until drained or cancelled."""
        # The engine's thread needs the GIL back after each kernel call. The default wait is 5 ms.
        sys.setswitchinterval(0.0005)
        config, engine, status = self._model.config, self.engine, self._status
        lender = await self._prepare()
        server, port = self._cluster.server(config.host, config.port)
        rpc.add_WorkerServiceServicer_to_server(status, server)
        rpc.add_PrefillServiceServicer_to_server(lender, server)
        for add_service in add_services:
            add_service(server)
        registry = CollectorRegistry()
        registry.register(WorkerMetrics(lambda: {"": status.info()}))
        ProcessCollector(registry=registry)
        checks = lambda: not engine.stuck, lambda: not engine.stuck and not engine.draining
        await server.start()
        try:
            async with probes.serving(config, *checks, registry), asyncio.TaskGroup() as tasks:
                address, tokens = network.address(config.host, port), engine.pages.total
                logger.info(
                    "ready on %s, with a pool of %d tokens", address, tokens * config.page_size
                )
                jobs = [engine.run(), status.guard_engine(), self._guard_ranks()]
                jobs.append(self._adapters.free_unused_forever())
                jobs += [self._tier_manager.save_forever()] if self._tier_manager else []
                running = list(map(tasks.create_task, jobs))
                await drain.wait()
                await self._drain()
                for task in running:
                    task.cancel()
        finally:
            await server.stop(grace=None)

    async def _prepare(self) -> PageServer:
        model, shards = self._model, await self._rank_group.assemble()
        await self._adapters.load_given()
        if self._tier_manager:
            await self._tier_manager.finish_saving()  # By then each store has been measured.
        pool = pb.Pool(boot_id=shards[0].agent_name, pages=len(model.pool), shards=shards)
        # Between two messages a reader may wait for its own step, and then for a whole read.
        lease_seconds = 3 * model.config.transfer_timeout
        return PageServer(self.engine, pool, model.fingerprint, lease_seconds, self._start)

    async def _guard_ranks(self) -> None:
        if process_group := self._model.process_group:
            process_group.leave(
                f"rank {await self._rank_group.until_one_is_lost()} does not answer"
            )

    async def _drain(self) -> None:
        """Take no new work, let the rest finish, and at the limit send it to other workers."""
        self.engine.draining = True
        logger.info("draining %d requests", len(self.engine.live()))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._model.config.drain_timeout):
                while self.engine.live():
                    await asyncio.sleep(0.05)
                if self._tier_manager:
                    await self._tier_manager.finish_saving()
        self.engine.turn_away_all()
        await asyncio.sleep(_FLUSH_SECONDS)
