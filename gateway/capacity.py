"""Admission control: bounds the queue for the workers, so that overload is a quick refusal.

The gateway's own memory and CPU time are bounded by `budget`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

from splitserve.config import DEFAULT_QUEUE_FACTOR, GatewayConfig
from splitserve.errors import OverloadedError, UnavailableError
from splitserve.gateway.cluster.fleet import Fleet
from splitserve.gateway.tenants import current_tenant

_MAX_SHARE = 0.8  # of a limit that one admitted request uses up, however large it is


@dataclass(eq=False)
class Claim:
    """The work that one admitted request still has."""

    tenant: str
    num_choices: int
    num_queued_tokens: int = 0  # of its prompts that have no output token yet


class Capacity:
    """Counts the work that a gateway has admitted, and refuses what is over its limits.

    An idle gateway admits any one request, however large, and still has room for small ones. A
    tenant within its equal share of a limit is admitted even if others have filled the rest.
    """

    def __init__(self, fleet: Fleet, config: GatewayConfig) -> None:
        self._fleet = fleet
        self._config = config
        self._claims: set[Claim] = set()
        # These are the sums over the claims.
        self.num_choices = 0
        self.num_queued_tokens = 0
        self.draining = False

    def check_choices(self, num_choices: int = 1) -> None:
        """Raise if the gateway is draining, or cannot admit this many more choices."""
        if self.draining:
            raise UnavailableError("the server is shutting down")
        max_running = self._fleet.limits.max_running_requests
        max_queued = self._config.max_queued_requests
        if max_queued is None:
            max_queued = DEFAULT_QUEUE_FACTOR * max_running
        limit = max_running + max_queued
        if not max_running or self.num_choices + num_choices <= limit:
            return
        if self._is_over(limit, attrgetter("num_choices"), num_choices):
            raise OverloadedError(f"the server is overloaded: it has {self.num_choices} requests")

    def check_tokens(self, num_tokens: int = 1) -> None:
        """Raise if this many more prompt tokens cannot be queued."""
        default_limit = DEFAULT_QUEUE_FACTOR * self._fleet.limits.num_pool_tokens
        limit = self._config.max_queued_tokens or default_limit
        if self.num_queued_tokens + num_tokens <= limit:
            return
        if self._is_over(limit, attrgetter("num_queued_tokens"), num_tokens):
            raise OverloadedError(
                f"the server is overloaded: {self.num_queued_tokens} tokens are queued"
            )

    @contextmanager
    def admit(self, num_choices: int) -> Iterator[Claim]:
        """Check that a request can be admitted, and count its work while the block runs."""
        self.check_choices(num_choices)
        self.check_tokens()
        claim = Claim(current_tenant.get().name, num_choices)
        self._claims.add(claim)
        self.num_choices += num_choices
        try:
            yield claim
        finally:
            self._claims.remove(claim)
            self.num_choices -= num_choices
            self.dequeue_tokens(claim, claim.num_queued_tokens)

    def queue_tokens(self, claim: Claim, num_tokens: int) -> None:
        """Check that a request's prompt tokens can be queued, and count them."""
        self.check_tokens(num_tokens)
        claim.num_queued_tokens += num_tokens
        self.num_queued_tokens += num_tokens

    def dequeue_tokens(self, claim: Claim, num_tokens: int) -> None:
        """Stop counting the tokens of a prompt, since its output has begun."""
        claim.num_queued_tokens -= num_tokens
        self.num_queued_tokens -= num_tokens

    def backlog_share(self, claim: Claim) -> float:
        """Return the share of the other queued tokens that are of a claim's own tenant."""
        num_others = self.num_queued_tokens - claim.num_queued_tokens
        if not claim.tenant or not num_others:
            return 1
        own = (other for other in self._claims if other.tenant == claim.tenant)
        return sum(other.num_queued_tokens for other in own if other is not claim) / num_others

    def _is_over(self, limit: int, amount_of: Callable[[Claim], int], new: int) -> bool:
        """Return whether a new amount would pass a limit, beside those of the admitted requests."""
        max_share = math.ceil(_MAX_SHARE * limit)
        tenant = current_tenant.get().name
        used = Counter({tenant: 0})
        for claim in self._claims:
            used[claim.tenant] += min(amount_of(claim), max_share)
        is_within_share = used[tenant] + new <= limit / len(used)
        return used.total() > 0 and used.total() + new > limit and not is_within_share
