"""A worker from ready to drained."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable

import grpc
from prometheus_client import CollectorRegistry, ProcessCollector

from splitserve import network, probes
from splitserve.engine.loading import LoadedModel
from splitserve.engine.policy import Policy
from splitserve.engine.scheduler import Drafting
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.security import Cluster
from splitserve.transfer.lender import Lender, Starter
from splitserve.transfer.puller import Puller
from splitserve.transfer.transport import Transport
from splitserve.worker.status import Status
from splitserve.worker_metrics import WorkerMetrics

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
        config = self._config = model.config
        self._cluster = Cluster(config)
        transport = Transport(model.pool, config.host, config.transfer_interface)
        puller = Puller(transport, model.fingerprint, config.transfer_timeout, self._cluster)
        self.engine = puller.engine = model.engine(policy, puller, drafting)
        self._status = Status(role, config, model.fingerprint, self.engine, puller)
        # Between two messages a reader may wait for its own step, and then for a whole read.
        lease_seconds = 3 * config.transfer_timeout
        self._lender = Lender(self.engine, transport.local, model.fingerprint, lease_seconds, start)

    async def serve(
        self, drain: asyncio.Event, *add_services: Callable[[grpc.aio.Server], None]
    ) -> None:
        """Answer calls until drained or cancelled."""
        # The engine's thread needs the GIL back after each kernel call. The default wait is 5 ms.
        sys.setswitchinterval(0.0005)
        config, engine, status = self._config, self.engine, self._status
        server, port = self._cluster.server(config.host, config.port)
        rpc.add_WorkerServiceServicer_to_server(status, server)
        rpc.add_PrefillServiceServicer_to_server(self._lender, server)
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
                running = tasks.create_task(engine.run()), tasks.create_task(status.guard_engine())
                await drain.wait()
                await self._drain()
                for task in running:
                    task.cancel()
        finally:
            await server.stop(grace=None)

    async def _drain(self) -> None:
        """Take no new work, let the rest finish, and at the limit send it to other workers."""
        self.engine.draining = True
        logger.info("draining %d requests", len(self.engine.live()))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_timeout):
                while self.engine.live():
                    await asyncio.sleep(0.05)
        self.engine.turn_away_all()
        await asyncio.sleep(_FLUSH_SECONDS)
