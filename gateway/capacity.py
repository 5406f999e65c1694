"""Admission control: bounds a gateway's work, so that overload is a quick refusal, not a wait."""

from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.config import DEFAULT_QUEUE_FACTOR, GatewayConfig
from splitserve.errors import OverloadedError, UnavailableError
from splitserve.gateway.cluster.fleet import Fleet


class Capacity:
    """Counts the work that a gateway has admitted, and refuses what is over its limits.

    An idle gateway admits any one request, however large.
    """

    def __init__(self, fleet: Fleet, config: GatewayConfig) -> None:
        self._fleet = fleet
        self._config = config
        self.num_choices = 0  # of the requests that have been admitted and have not ended
        self.num_queued_tokens = 0  # of the prompts that have no output token yet
        self.draining = False

    def check_choices(self, num_choices: int = 1) -> None:
        """Raise if the gateway is draining, or cannot admit this many more choices."""
        if self.draining:
            raise UnavailableError("the server is shutting down")
        max_running = self._fleet.limits.max_running_requests
        if not max_running or not self.num_choices:
            return
        max_queued = self._config.max_queued_requests
        if max_queued is None:
            max_queued = DEFAULT_QUEUE_FACTOR * max_running
        if self.num_choices + num_choices > max_running + max_queued:
            raise OverloadedError(f"the server is overloaded: it has {self.num_choices} requests")

    @contextmanager
    def admit_choices(self, num_choices: int) -> Iterator[None]:
        """Check that these choices can be admitted, and count them while the block runs."""
        self.check_choices(num_choices)
        self.num_choices += num_choices
        try:
            yield
        finally:
            self.num_choices -= num_choices

    def check_tokens(self, num_tokens: int = 1) -> None:
        """Raise if this many more prompt tokens cannot be queued."""
        default_limit = DEFAULT_QUEUE_FACTOR * self._fleet.limits.num_pool_tokens
        limit = self._config.max_queued_tokens or default_limit
        if self.num_queued_tokens and self.num_queued_tokens + num_tokens > limit:
            raise OverloadedError(
                f"the server is overloaded: {self.num_queued_tokens} tokens are queued"
            )

    @contextmanager
    def queue_tokens(self, num_tokens: int) -> Iterator[None]:
        """Count prompt tokens as queued while the block runs. Call `check_tokens` first."""
        self.num_queued_tokens += num_tokens
        try:
            yield
        finally:
            self.num_queued_tokens -= num_tokens
