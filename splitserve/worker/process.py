"""Runs a worker with a loaded model until it has drained. With several ranks, this is rank 0."""

import asyncio
import contextlib
import gc
import logging
import sys

from prometheus_client import CollectorRegistry, ProcessCollector

from splitserve.decode.service import DecodeService
from splitserve.engine.scheduling.scheduler import DraftProposer
from splitserve.engine.startup.loading import LoadedModel
from splitserve.grammar.compiler import GrammarCompiler
from splitserve.observability import probes
from splitserve.observability.metrics import WorkerMetrics
from splitserve.prefill.service import start_prompt
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc import network
from splitserve.rpc.security import Cluster
from splitserve.transfer.client import PageClient
from splitserve.transfer.pool_reader import PoolReader
from splitserve.transfer.rank_group import RankGroup
from splitserve.transfer.server import PageServer
from splitserve.transfer.tiers.manager import TierManager
from splitserve.worker.embedding import EmbedService
from splitserve.worker.gauges import Gauges
from splitserve.worker.images import ImageService
from splitserve.worker.lora import LoraManager
from splitserve.worker.policies import policy_for
from splitserve.worker.rank import Rank
from splitserve.worker.role import Role
from splitserve.worker.service import WorkerService

logger = logging.getLogger(__name__)
# The engine's thread needs the GIL back after each kernel call. Python's default wait is 5 ms.
_GIL_SWITCH_SECONDS = 0.0005
# A large step makes and frees thousands of objects. With the default of 700, each step would start
# collections, some of which walk every sequence's tokens.
_GC_THRESHOLD = 20_000
_DRAIN_POLL_SECONDS = 0.05
_FLUSH_SECONDS = 0.3  # for the last errors to reach their callers before the server stops


def tune_interpreter() -> None:
    """Set how often Python switches threads and collects garbage, to suit a worker."""
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    gc.set_threshold(_GC_THRESHOLD)


def _min_useful_bandwidth(model: LoadedModel) -> float:
    """Return the bytes per second below which a worker computes pages and does not use TCP.

    A GPU can compute much faster than TCP delivers. Between CPUs any link is worth using.
    """
    if model.config.device != "cuda":
        return 0
    return model.pool[0].nbytes / model.compute_seconds_per_page()


class Worker:
    """An engine, with the services and the background tasks of both roles."""

    def __init__(
        self,
        role: str,
        model: LoadedModel,
        grammars: GrammarCompiler | None,
        proposer: DraftProposer | None,
    ) -> None:
        config = model.config
        rank = Rank(model)
        self._model = model
        self._grammars = grammars
        self._cluster = Cluster(config)
        followers = model.process_group.follower_addresses if model.process_group else ()
        self._rank_group = RankGroup(rank, followers, self._cluster)
        page_client = PageClient(
            reader=PoolReader(self._rank_group),
            fingerprint=model.fingerprint,
            parallel=model.shard.numerics,
            timeout=config.transfer_timeout,
            cluster=self._cluster,
            min_bytes_per_second=_min_useful_bandwidth(model),
        )
        self._tier_manager: TierManager | None = None
        if config.enable_hierarchical_cache:
            self._tier_manager = TierManager(
                rank_group=self._rank_group,
                peer_filler=page_client,
                recompute_seconds=model.compute_seconds_per_page(),
            )
        self.engine = model.create_engine(
            policy=policy_for(role, config),
            filler=self._tier_manager or page_client,
            proposer=proposer,
            rates=model.measure_rates(),
        )
        page_client.engine = self.engine
        if self._tier_manager:
            self._tier_manager.attach(self.engine)
        self._lora_manager = LoraManager(config, self.engine, self._rank_group)
        self._gauges = Gauges()
        self._worker_service = WorkerService(
            role=Role(role, config, self.engine),
            model=model,
            engine=self.engine,
            page_client=page_client,
            gauges=self._gauges,
            lora_manager=self._lora_manager,
            rank_group=self._rank_group,
        )

    async def serve(self, drain: asyncio.Event) -> None:
        """Answer calls until `drain` is set and the work has ended, or until cancelled."""
        tune_interpreter()
        config = self._model.config
        page_server = await self._prepare()
        server, port = self._cluster.server(config.host, config.port)
        rpc.add_WorkerServiceServicer_to_server(self._worker_service, server)
        rpc.add_AdapterServiceServicer_to_server(self._lora_manager, server)
        rpc.add_PrefillServiceServicer_to_server(page_server, server)
        rpc.add_EmbedServiceServicer_to_server(EmbedService(self.engine), server)
        rpc.add_DecodeServiceServicer_to_server(DecodeService(self.engine, self._grammars), server)
        if queue := self.engine.images:
            rpc.add_ImageServiceServicer_to_server(ImageService(self.engine, queue), server)
        probe_server = probes.serving(
            config, live=self._is_live, ready=self._is_ready, registry=self._metrics_registry()
        )
        await server.start()
        try:
            async with probe_server, asyncio.TaskGroup() as task_group:
                address = network.address(config.host, port)
                num_pool_tokens = self.engine.page_counts.total * config.page_size
                logger.info("ready on %s, with a pool of %d tokens", address, num_pool_tokens)
                tasks = self._start_tasks(task_group)
                await drain.wait()
                await self._drain()
                for task in tasks:
                    task.cancel()
        finally:
            await server.stop(grace=None)

    async def _prepare(self) -> PageServer:
        """Wait until the ranks, adapters and storage tier are ready. Return a `PageServer`."""
        model = self._model
        shards = await self._rank_group.assemble()
        await self._lora_manager.load_from_flags()
        if self._tier_manager:
            # Nothing is queued yet, but this also waits until each store has been measured.
            await self._tier_manager.finish_saving()
        return PageServer(
            engine=self.engine,
            pool=pb.Pool(
                boot_id=shards[0].agent_name,
                pages=len(model.pool),
                state_pages=len(model.pools.states),
                shards=shards,
            ),
            fingerprint=model.fingerprint,
            parallel=model.shard.numerics,
            # Between two messages a reader may wait for its own step, and then for a whole read.
            lease_seconds=3 * model.config.transfer_timeout,
            start=start_prompt,
        )

    def _metrics_registry(self) -> CollectorRegistry:
        registry = CollectorRegistry()
        registry.register(WorkerMetrics(lambda: {"": self._worker_service.info()}))
        ProcessCollector(registry=registry)
        return registry

    def _is_live(self) -> bool:
        return not self.engine.stuck

    def _is_ready(self) -> bool:
        return not self.engine.stuck and not self.engine.draining

    def _start_tasks(self, task_group: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        """Start the engine and the background tasks. If one of them fails, the worker ends."""
        coroutines = [
            self.engine.run(),
            self._worker_service.run_watchdog(),
            self._exit_if_a_rank_is_lost(),
            self._lora_manager.free_unused_forever(),
            self._gauges.sample_busy_share(self.engine.scheduler.timer),
        ]
        if self._tier_manager:
            coroutines.append(self._tier_manager.save_forever())
            coroutines.append(self._gauges.sample_tiers(self._rank_group))
        return [task_group.create_task(coroutine) for coroutine in coroutines]

    async def _exit_if_a_rank_is_lost(self) -> None:
        if process_group := self._model.process_group:
            lost_rank = await self._rank_group.wait_for_lost_rank()
            process_group.exit_after_rank_loss(f"rank {lost_rank} does not answer")

    async def _drain(self) -> None:
        """Refuse new requests, and let the running ones finish.

        Those still running at --drain-timeout fail as unavailable, so that they move to other
        workers.
        """
        self.engine.draining = True
        logger.info("draining %d requests", len(self.engine.live()))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._model.config.drain_timeout):
                while self.engine.live():
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)
                if self._tier_manager:
                    await self._tier_manager.finish_saving()
        self.engine.fail_all()
        await asyncio.sleep(_FLUSH_SECONDS)
