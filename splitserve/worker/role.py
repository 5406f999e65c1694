"""A worker's role, which is only its scheduling policy, and so can change while it runs."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.config import ROLES, WorkerConfig
from splitserve.engine.core import EngineCore
from splitserve.errors import InvalidRequestError
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.worker.policies import policy_for

logger = logging.getLogger(__name__)


class Role:
    """The role that a worker reports, and the gateways whose presence bears on changing it."""

    def __init__(self, name: str, config: WorkerConfig, engine: EngineCore) -> None:
        self.name = name
        self.at_start = name
        self._config = config
        self._engine = engine
        self._num_older_gateways = 0
        self._elastic_gateways: Counter[int] = Counter()

    @property
    def elastic_gateways(self) -> list[int]:
        """The ids of the watching gateways that would change roles by themselves."""
        return sorted(self._elastic_gateways)

    @property
    def obstacle(self) -> str:
        """Why the role cannot change now, or "" if it can."""
        if self._engine.draining:
            return "it is draining"
        if self._num_older_gateways:
            return "a gateway of an older version uses it, and would stop doing so"
        return ""

    def change(self, name: str) -> None:
        """Take a role, or raise `InvalidRequestError`. Requests that are here simply finish."""
        if name not in ROLES:
            raise InvalidRequestError(f"a role is {' or '.join(ROLES)}")
        if name != self.name and self.obstacle:
            raise InvalidRequestError(f"it cannot change its role: {self.obstacle}")
        self._take(name)

    @contextmanager
    def watched_by(self, gateway: pb.WatchRequest) -> Iterator[None]:
        """Count a gateway while the block runs. An older one gets the role that it expects."""
        is_older = not gateway.follows_roles
        if is_older:
            self._take(self.at_start)
        ids = Counter([gateway.gateway_id] if gateway.gateway_id else [])
        self._num_older_gateways += is_older
        self._elastic_gateways += ids
        try:
            yield
        finally:
            self._num_older_gateways -= is_older
            self._elastic_gateways -= ids

    def _take(self, name: str) -> None:
        if name != self.name:
            logger.info("now a %s worker", name)
            self.name = name
            self._engine.post(self._engine.scheduler.change_policy, policy_for(name, self._config))
