"""The workers behind a gateway, and which of them can take a request."""

import asyncio
import itertools
import logging
import secrets
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from splitserve.config import GatewayConfig
from splitserve.errors import InvalidRequestError, UnavailableError
from splitserve.gateway.cluster.discovery import WorkerName
from splitserve.gateway.cluster.lora_registry import LoraRegistry
from splitserve.gateway.cluster.lora_retention import LoraRetention
from splitserve.gateway.cluster.pixel_supply import PixelSupply
from splitserve.gateway.cluster.placement import Placer
from splitserve.gateway.cluster.roles import RoleManager
from splitserve.gateway.cluster.router import Router
from splitserve.gateway.cluster.worker_client import ClientSettings, WorkerClient
from splitserve.pretrained import fingerprint
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.request import IMAGES
from splitserve.rpc.security import Cluster

logger = logging.getLogger(__name__)
_RESOLVE_SECONDS = 2.0
_POLL_SECONDS = 0.1
# Past this, the oldest program is forgotten. Its pages are then retained until their time is up.
_MAX_PROGRAMS = 1 << 16


class FleetLimits(NamedTuple):
    """The limits of the decode workers together. While none is usable, the last values stay."""

    max_length: int = 0  # of a prompt and its completion, on the largest worker
    max_running_requests: int = 0
    num_pool_tokens: int = 0


class Fleet:
    """The gateway's workers: a client for each, the router, and the LoRA adapters."""

    def __init__(
        self, config: GatewayConfig, model_fingerprint: Mapping[str, str], vision: str = ""
    ) -> None:
        self._names = [WorkerName("prefill", name) for name in config.prefill_workers]
        self._names += [WorkerName("decode", name) for name in config.decode_workers]
        self._names += [WorkerName("", name) for name in config.workers]
        self.router = Router()
        self.placer = Placer(self.router)
        self.pixels = PixelSupply()
        self.follows_load = config.placement == "load"
        gateway_id = 1 + secrets.randbits(63) if config.elastic else 0
        self._client_settings = ClientSettings(
            model_fingerprint=model_fingerprint,
            vision=vision,
            pixels=self.pixels,
            cluster=Cluster(config),
            router=self.router,
            placer=self.placer,
            gateway_id=gateway_id,
            timeout_seconds=config.worker_timeout,
            on_change=self._update_limits,
        )
        self.workers: dict[str, WorkerClient] = {}  # by address, whether up or down
        self.adapters = LoraRegistry(self.workers)
        self.adapter_retention = LoraRetention(self.adapters, self.workers)
        self.roles = RoleManager(config, self.workers, gateway_id)
        self.limits = FleetLimits()
        self.stopped = False
        self._watch_tasks: dict[str, asyncio.Task[None]] = {}  # by address
        self._reported_mismatches: set[frozenset[str]] = set()  # pairs of `WorkerClient.numerics`
        # The addresses of the workers that retain each program's pages, the latest program last.
        self._program_workers: OrderedDict[str, set[str]] = OrderedDict()

    @property
    def ready(self) -> bool:
        """Return whether any decode worker takes new requests."""
        return bool(self.usable("decode"))

    @property
    def max_length(self) -> int:
        """Return the most tokens that a prompt and its completion may have together.

        Raise `UnavailableError` if no decode worker has been ready yet.
        """
        if not self.limits.max_length:
            raise UnavailableError("no decode worker is ready")
        return self.limits.max_length

    def infos(self) -> dict[str, pb.InfoResponse]:
        """Return the latest report of each worker that is up or draining, by address."""
        return {address: worker.info for address, worker in self.workers.items() if worker.info}

    def usable(
        self,
        role: str,
        *,
        length: int = 1,
        numerics: str = "",
        adapter: str = "",
        features: frozenset[str] = frozenset(),
    ) -> list[WorkerClient]:
        """Return the workers of a role that take a new sequence of `length` tokens.

        If `numerics` is given, only workers whose `WorkerClient.numerics` (the fingerprint) or
        `exact_numerics` (that and the parallel sizes) equals it are returned. If `adapter` is
        given, only those that have the LoRA adapter with that digest are. All know `features`.
        """
        return [
            worker
            for worker in self.workers.values()
            if worker.role == role
            and worker.max_length >= length
            and worker.has_adapter(adapter)
            and worker.knows(features)
            and numerics in ("", worker.numerics, worker.exact_numerics)
        ]

    def check_features(self, features: frozenset[str]) -> None:
        """Raise if decode workers are up, but none of them has these features."""
        if features and self.ready and not self.usable("decode", features=features):
            if IMAGES in features and not self.usable("decode", features=frozenset({IMAGES})):
                raise InvalidRequestError(
                    "the workers take only text: they have --language-only, are of an older"
                    " version, or have found no vision tower in the checkpoint"
                )
            names = " and ".join(sorted(features))
            raise UnavailableError(f"the decode workers are of a version that lacks {names}")

    async def refresh(self) -> None:
        """Get a fresh report from every worker. One that does not answer keeps its last report."""
        refreshes = [worker.refresh() for worker in self.workers.values()]
        await asyncio.gather(*refreshes, return_exceptions=True)

    async def flush(self) -> int:
        """Drop the unused pages from every worker's prefix cache, and return how many."""
        flushes = [worker.flush() for worker in self.workers.values() if worker.info]
        return sum(await asyncio.gather(*flushes))

    def record_program(self, program: str, address: str) -> None:
        """Remember that the worker at this address retains a program's pages."""
        self._program_workers.setdefault(program, set()).add(address)
        self._program_workers.move_to_end(program)
        if len(self._program_workers) > _MAX_PROGRAMS:
            self._program_workers.popitem(last=False)

    def release_program(self, program: str) -> None:
        """Tell the workers that retain a program's pages that the program has ended."""
        for address in self._program_workers.pop(program, ()):
            worker = self.workers.get(address)
            if worker and worker.info:
                worker.generate_stream.release_program(program)

    async def watch(self) -> None:
        """Keep resolving the workers' host names and watching each worker, until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.adapters.sync_forever())
                tasks.create_task(self.adapter_retention.renew_forever())
                tasks.create_task(self.roles.balance_forever())
                for name in self._names:
                    tasks.create_task(self._resolve_forever(name, tasks))
                while True:
                    await asyncio.sleep(_RESOLVE_SECONDS)
                    self._report_mismatches()
        finally:
            self.stopped = True

    async def wait_for_workers(self, *, require_all: bool) -> None:
        """Wait until the first connection to each worker has succeeded or failed.

        With `require_all`, also wait until each HOST:PORT in the flags has a worker that is up.
        """
        for name in self._names:
            await name.tried.wait()
        for worker in list(self.workers.values()):
            await worker.tried.wait()
        while require_all and not all(map(self._has_live_worker, self._names)):
            await asyncio.sleep(_POLL_SECONDS)
        self._report_mismatches()

    def _has_live_worker(self, name: WorkerName) -> bool:
        return not name.addresses.isdisjoint(self.infos())

    def _report_mismatches(self) -> None:
        """Warn about workers that cannot share pages, once for each pair of fingerprints."""
        examples = {
            worker.numerics: (worker.address, worker.info.fingerprint)
            for worker in self.workers.values()
            if worker.info
        }
        for first, second in itertools.combinations(examples, 2):
            pair = frozenset((first, second))
            if pair in self._reported_mismatches:
                continue
            self._reported_mismatches.add(pair)
            first_address, first_fingerprint = examples[first]
            second_address, second_fingerprint = examples[second]
            logger.warning(
                "the workers at %s and %s cannot be paired: %s",
                first_address,
                second_address,
                fingerprint.difference(first_fingerprint, second_fingerprint),
            )

    def _update_limits(self) -> None:
        infos = [worker.info for worker in self.usable("decode") if worker.info]
        if infos:
            self.limits = FleetLimits(
                max_length=max(info.max_length_tokens for info in infos),
                max_running_requests=sum(info.max_running_requests for info in infos),
                num_pool_tokens=sum(info.pages.total * info.page_size_tokens for info in infos),
            )

    async def _resolve_forever(self, name: WorkerName, tasks: asyncio.TaskGroup) -> None:
        while True:
            await name.resolve()
            self._match_workers_to_names(tasks)
            name.tried.set()
            await asyncio.sleep(_RESOLVE_SECONDS)

    def _match_workers_to_names(self, tasks: asyncio.TaskGroup) -> None:
        """Drop the clients of addresses that have gone, and start one for each new address."""
        roles = {address: name.role for name in self._names for address in name.addresses}
        for address, worker in list(self.workers.items()):
            # A worker that is being replaced leaves DNS before it has drained, so it stays until
            # it is down.
            if roles.get(address) != worker.listed_role and not worker.info:
                del self.workers[address]
                self._watch_tasks.pop(address).cancel()
                worker.tried.set()
        for address in roles.keys() - self.workers.keys():
            worker = WorkerClient(roles[address], address, self._client_settings)
            self.workers[address] = worker
            self._watch_tasks[address] = tasks.create_task(worker.watch())
