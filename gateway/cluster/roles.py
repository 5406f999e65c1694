"""Changes the roles of a fleet's workers: when an operator asks, and under --elastic by itself."""

import asyncio
import logging
import time
from collections.abc import Mapping

from splitserve.config import GatewayConfig
from splitserve.errors import InvalidRequestError, NotFoundError, SplitserveError
from splitserve.gateway.cluster.advice import advise
from splitserve.gateway.cluster.balancer import Balancer
from splitserve.gateway.cluster.reports import sample_of
from splitserve.gateway.cluster.worker_client import WorkerClient

logger = logging.getLogger(__name__)
_ROUND_SECONDS = 1.0
# Gateways that start together learn of each other within a report or two.
_ROUNDS_BEFORE_LEADING = 2


class RoleManager:
    """One gateway's part in the roles. Of several elastic gateways, the lowest id acts."""

    def __init__(
        self, config: GatewayConfig, workers: Mapping[str, WorkerClient], gateway_id: int
    ) -> None:
        self._balancer = Balancer(config.min_prefill_workers, config.min_decode_workers)
        self._workers = workers
        self._gateway_id = gateway_id  # 0 unless this gateway is elastic
        self._changing = asyncio.Lock()

    async def change(self, address: str, role: str) -> None:
        """Give a worker a role, or raise an error that says why it keeps its own."""
        async with self._changing:
            serving = self._serving()
            worker = self._workers.get(address)
            if not worker:
                raise NotFoundError("no worker has this address: see /server_info", "worker")
            if worker.info and worker.role == role:
                return
            if obstacle := _obstacle(worker, serving):
                raise InvalidRequestError(f"the worker keeps its role: {obstacle}", "worker")
            await worker.set_role(role)

    def advice(self) -> str:
        """Return a sentence on what limits the fleet now."""
        roles = [worker.role for worker in self._serving()]
        return advise(self._balancer.demand, roles.count("prefill"), roles.count("decode"))

    async def balance_forever(self) -> None:
        """Follow the demand, which the advice needs too, and act on it while leading."""
        num_rounds_led = 0
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            infos = {worker.address: worker.info for worker in self._serving() if worker.info}
            samples = {address: sample_of(info) for address, info in infos.items()}
            self._balancer.observe(samples, time.monotonic())
            ids = [id_ for info in infos.values() for id_ in info.elastic_gateways]
            num_rounds_led = num_rounds_led + 1 if ids and min(ids) == self._gateway_id else 0
            await self._apply(self._to_restore_decoding())
            if num_rounds_led > _ROUNDS_BEFORE_LEADING:
                await self._apply(self._balancer.changes())

    def _to_restore_decoding(self) -> dict[str, str]:
        """Give a worker its first role back if none decodes, as after a swap and a restart."""
        serving = self._serving()
        if any(worker.role == "decode" for worker in serving):
            return {}
        former = [
            each.address for each in serving if each.info and each.info.start_role == "decode"
        ]
        return {min(former): "decode"} if former else {}

    async def _apply(self, changes: dict[str, str]) -> None:
        for address, role in changes.items():
            try:
                await self.change(address, role)
            except SplitserveError as error:
                logger.debug("%s did not become a %s worker: %s", address, role, error)

    def _serving(self) -> list[WorkerClient]:
        return [worker for worker in self._workers.values() if worker.state == "up"]


def _obstacle(worker: WorkerClient, serving: list[WorkerClient]) -> str:
    """Return why a worker must not leave its role, or "" if it may."""
    if not worker.info:
        return f"it is down ({worker.problem})"
    if not worker.info.start_role:
        return "it is of an older version"
    others = [other for other in serving if other is not worker]
    if worker.role == "decode":
        decoders = [other for other in others if other.role == "decode"]
        features = frozenset(worker.info.features)
        if not decoders:
            return "it is the only decode worker"
        if not any(
            each.knows(features) and each.max_length >= worker.max_length for each in decoders
        ):
            return "no other decode worker has its features and its context length"
    if any(other.exact_numerics != worker.exact_numerics for other in others):
        return "the workers differ in their numerics or parallel sizes, so answers would change"
    return worker.info.role_obstacle
