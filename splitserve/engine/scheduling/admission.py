"""Who gets pages when there are not enough for all."""

from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.sequence import Sequence, SequenceStatus
from splitserve.engine.scheduling.sequence_table import SequenceTable
from splitserve.errors import UnavailableError

_RANKED = 128  # Only the oldest are looked at, so that a long queue makes no step slower.


class Admission:
    def __init__(self, table: SequenceTable, policy: Policy) -> None:
        self._table, self._cache, self._policy = table, table.cache, policy

    def grow(self) -> bool:
        """Find a page for each running sequence that has filled its last. The newest make way.

        False if some must wait for pages that are about to be released.
        """
        table = self._table
        for sequence in sorted(filter(table.pages_short, table.running), key=_arrival):
            while sequence.status is SequenceStatus.RUNNING and (
                short := table.pages_short(sequence)
            ):
                if short <= self._cache.available():
                    table.extend(sequence)
                elif table.releasing:
                    return False  # See what comes free before taking anyone's pages.
                else:
                    # A sequence without params is a lease: someone may be reading its pages.
                    victims = [each for each in reversed(table.admitted) if each.params]
                    table.requeue(max(victims, key=_arrival))
                    table.totals.preemptions += 1
        return True

    def admit(self) -> None:
        """Start waiting sequences in the policy's order, up to the first that does not fit."""
        table, policy = self._table, self._policy
        if not table.waiting or len(table.admitted) >= policy.max_running:
            return
        oldest = table.waiting[:_RANKED]
        for sequence in oldest:
            sequence.matched = self._cache.depth(sequence.cacheable_hashes) * self._cache.page_size
        for sequence in policy.ranked(oldest, table.clock()):
            if len(table.admitted) >= policy.max_running:
                return
            if table.awaited_by(sequence):
                continue
            if not self._has_slot(sequence):
                return  # Those behind it wait too, or the adapters in use would never make way.
            prefix = self._cache.match(sequence.cacheable_hashes)
            if self._fits(sequence, prefix, table.admitted):
                table.admit(sequence, prefix, self._min_fill_tokens(sequence))
            elif table.pages_in_use:
                return  # Those behind it wait too, or small requests would starve a large one.
            else:
                message = "the pool has too few usable pages: a stalled transfer holds the rest"
                table.fail(sequence, UnavailableError(message))

    def can_reserve(self, sequence: Sequence) -> bool:
        """Admission left room for a fill, but the running sequences may have grown into it."""
        return self._fits(sequence, sequence.pages, self._table.running)

    def _min_fill_tokens(self, sequence: Sequence) -> int:
        """Another worker would first have to load all that came from the tiers."""
        least, one_step = self._policy.min_fill_tokens, self._policy.prompt_budget_beside_streams
        return max(least, one_step) if sequence.stats.tier_tokens.total() else least

    def _has_slot(self, sequence: Sequence) -> bool:
        if not sequence.adapter:
            return True
        in_use = {each.adapter for each in self._table.admitted if each.adapter}
        return len(in_use | {sequence.adapter}) <= self._policy.max_adapters

    def _fits(self, sequence: Sequence, prefix: list[int], others: list[Sequence]) -> bool:
        """Whether there is room for all the rest of its tokens, without squeezing the others."""
        wanted = self._cache.pages_for(len(sequence.tokens)) - len(prefix)
        if others:
            wanted += sum(map(self._headroom, [sequence, *others]))
            wanted += sum(map(self._table.pages_short, others))
        return wanted <= self._cache.available(after_holding=prefix)

    def _headroom(self, sequence: Sequence) -> int:
        length, pages_for = len(sequence.tokens), self._cache.pages_for
        growth = min(self._policy.headroom_tokens, sequence.tokens_left)
        return pages_for(length + growth) - pages_for(length)


def _arrival(sequence: Sequence) -> float:
    return sequence.arrived
