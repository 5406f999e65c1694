"""Shares a worker among tenants, priorities and jobs. A job is all the sequences of one API call.

One order decides who is admitted, who is in a step, and who is preempted:

- Tenants take turns: every tenant's first sequence goes before any tenant's second. Within a
  turn, the tenant that has lately had the fewest tokens goes first.
- Within a tenant, a higher priority goes first.
- Within a priority, jobs take turns as tenants do.

So a lone job gets the whole worker, and jobs of one sequence are served in the policy's order.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from splitserve.engine.scheduling.sequence import Sequence
from splitserve.engine.scheduling.slice import Slice

_USAGE_HALF_LIFE_SECONDS = 10.0
_DOMINANT_SHARE = 2 / 3


class Turn(NamedTuple):
    """Where a sequence stands in the order."""

    tenant: str
    priority: float
    in_job: int  # how many sequences of its job come before it


class Usage:
    """How many tokens each tenant has lately had computed. Older ones count for less."""

    def __init__(self) -> None:
        self._tokens: dict[str, float] = {}
        self._updated_at = 0.0

    def add(self, slices: Mapping[Sequence, Slice], now: float) -> None:
        """Count a step's tokens. Those without a tenant have nobody to be compared with."""
        tokens = self._tokens
        if tokens:
            decay = 0.5 ** ((now - self._updated_at) / _USAGE_HALF_LIFE_SECONDS)
            for tenant in tokens:
                tokens[tenant] *= decay
        self._updated_at = now
        for sequence, slice_ in slices.items():
            if sequence.tenant:
                self.add_tokens(sequence, len(slice_.tokens))

    def add_tokens(self, sequence: Sequence, num_tokens: float) -> None:
        """Count work for a sequence's tenant that is worth so many tokens."""
        self._tokens[sequence.tenant] = self.of(sequence) + num_tokens

    def of(self, sequence: Sequence) -> float:
        """Return the usage of a sequence's tenant."""
        return self._tokens.get(sequence.tenant, 0)

    def is_dominant(self, sequence: Sequence) -> bool:
        """Return whether a sequence's tenant has lately had most of the tokens, but not all."""
        total = sum(self._tokens.values())
        return _DOMINANT_SHARE * total < self.of(sequence) <= total - 1


def in_turns(
    sequences: Iterable[Sequence], usage: Usage, earlier: Iterable[Sequence] = ()
) -> dict[Sequence, Turn]:
    """Return each sequence's turn, in the order of serving. Ties keep the order given.

    `earlier` are sequences that have already taken their turns.
    """
    earlier = list(earlier)
    num_by_job = count_by_job(earlier)
    turn_of = {}
    for sequence in sequences:
        turn_of[sequence] = Turn(sequence.tenant, sequence.priority, num_by_job[sequence.job])
        num_by_job[sequence.job] += 1
    num_by_tenant = Counter([sequence.tenant for sequence in earlier])
    keys = {}
    for sequence in sorted(turn_of, key=lambda item: (-item.priority, turn_of[item].in_job)):
        keys[sequence] = num_by_tenant[sequence.tenant], usage.of(sequence)
        num_by_tenant[sequence.tenant] += 1
    return {sequence: turn_of[sequence] for sequence in sorted(keys, key=keys.__getitem__)}


def num_ahead(turn: Turn, sequences: Iterable[Sequence]) -> int:
    """Return how many of these sequences go before a newcomer that has this turn."""
    num_by_peer_job: Counter[Hashable] = Counter()
    num_by_other_tenant: Counter[str] = Counter()
    num_own = 0
    for sequence in sequences:
        if sequence.tenant != turn.tenant:
            num_by_other_tenant[sequence.tenant] += 1
        elif sequence.priority == turn.priority:
            num_by_peer_job[sequence.job] += 1
        elif sequence.priority > turn.priority:
            num_own += 1
    num_own += sum([min(count, turn.in_job + 1) for count in num_by_peer_job.values()])
    return num_own + sum([min(count, num_own + 1) for count in num_by_other_tenant.values()])


def arrival_time(sequence: Sequence) -> float:
    """Return the key that sorts the oldest sequence first."""
    return sequence.arrival_time


def count_by_job(sequences: Iterable[Sequence]) -> Counter[Hashable]:
    """Return how many of these sequences each job has."""
    return Counter([sequence.job for sequence in sequences])
