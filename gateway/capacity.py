"""Bounds what a gateway takes on, so that overload is a quick refusal and never a long wait."""

from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.config import GatewayConfig
from splitserve.errors import OverloadedError, UnavailableError
from splitserve.gateway.cluster.fleet import Fleet

_DEFAULT_QUEUE = 4  # times what the decode workers can run, or hold


class Capacity:
    """An empty gateway takes any one request, however large."""

    def __init__(self, fleet: Fleet, config: GatewayConfig) -> None:
        self._fleet, self._config = fleet, config
        self.choices = 0  # from admission to their last token
        self.queued_tokens = 0  # of prompts that have no token yet
        self.draining = False

    def check(self, choices: int = 1) -> None:
        if self.draining:
            raise UnavailableError("the server is shutting down")
        running, queue = self._fleet.size.running_requests, self._config.max_queued_requests
        queue = _DEFAULT_QUEUE * running if queue is None else queue
        if running and self.choices and self.choices + choices > running + queue:
            raise OverloadedError(f"the server is overloaded: it has {self.choices} requests")

    @contextmanager
    def holding(self, choices: int) -> Iterator[None]:
        self.check(choices)
        self.choices += choices
        try:
            yield
        finally:
            self.choices -= choices

    def check_tokens(self, tokens: int) -> None:
        most = self._config.max_queued_tokens or _DEFAULT_QUEUE * self._fleet.size.pool_tokens
        if self.queued_tokens and self.queued_tokens + tokens > most:
            raise OverloadedError(
                f"the server is overloaded: {self.queued_tokens} tokens are queued"
            )

    @contextmanager
    def queueing(self, tokens: int) -> Iterator[None]:
        self.queued_tokens += tokens
        try:
            yield
        finally:
            self.queued_tokens -= tokens
