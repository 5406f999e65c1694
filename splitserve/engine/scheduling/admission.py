"""Admits and preempts sequences, which decides who gets pages when there are too few for all."""

from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.sequence import Sequence, SequenceStatus
from splitserve.engine.scheduling.sequence_table import SequenceTable
from splitserve.errors import UnavailableError

# Only this many of the oldest waiting sequences are considered, so a long queue slows no step.
_MAX_CANDIDATES = 128


class AdmissionController:
    """Shares out the pool's pages before each step: to running sequences, then to waiting ones."""

    def __init__(self, table: SequenceTable, policy: Policy) -> None:
        self._table = table
        self._cache = table.cache
        self._policy = policy

    def grow_running(self) -> bool:
        """Give a new page to each running sequence that needs one, preempting others if need be.

        The oldest are served first. Return False if some must wait for pages that are about to be
        released.
        """
        table = self._table
        growing = filter(table.num_missing_pages, table.running)
        for sequence in sorted(growing, key=_arrival_time):
            while sequence.status is SequenceStatus.RUNNING:  # It may be preempted itself.
                num_missing = table.num_missing_pages(sequence)
                if not num_missing:
                    break
                if num_missing <= self._cache.num_available_pages():
                    table.allocate_missing_pages(sequence)
                elif table.may_release_pages_soon:
                    return False  # See what comes free before taking anyone's pages.
                else:
                    self._preempt_newest()
        return True

    def admit_waiting(self) -> None:
        """Admit waiting sequences in the policy's order, up to the first that does not fit."""
        table = self._table
        policy = self._policy
        if not table.waiting or len(table.admitted) >= policy.max_running:
            return
        candidates = table.waiting[:_MAX_CANDIDATES]
        for sequence in candidates:
            num_matched_pages = self._cache.num_matched_pages(sequence.cacheable_hashes)
            sequence.num_matched_tokens = num_matched_pages * self._cache.page_size
        for sequence in policy.in_order(candidates, table.clock()):
            if len(table.admitted) >= policy.max_running:
                return
            if table.awaited_producer(sequence):
                continue  # Its next page will soon be in the cache.
            if not self._has_adapter_slot(sequence):
                return  # Those behind it wait too, or the adapters in use might never free a slot.
            prefix_pages = self._cache.match(sequence.cacheable_hashes)
            if self._fits(sequence, prefix_pages, table.admitted):
                table.admit(sequence, prefix_pages, self._min_fill_tokens(sequence))
            elif table.may_hold_pages:
                return  # Those behind it wait too, or small requests would starve a large one.
            else:
                message = "the pool has too few usable pages: a stalled transfer holds the rest"
                table.fail(sequence, UnavailableError(message))

    def can_reserve(self, sequence: Sequence) -> bool:
        """Return whether the pool still has the pages that a sequence's fill needs.

        It had them at admission, but the running sequences may have grown into them since.
        """
        return self._fits(sequence, sequence.page_table, self._table.running)

    def _preempt_newest(self) -> None:
        """Send the admitted sequence that arrived last back to the queue, to free its pages."""
        table = self._table
        # A sequence without params is a lease: another worker may be reading its pages.
        preemptible = [sequence for sequence in reversed(table.admitted) if sequence.params]
        table.requeue(max(preemptible, key=_arrival_time))
        table.totals.preemptions += 1

    def _min_fill_tokens(self, sequence: Sequence) -> int:
        """Return how many tokens a sequence must lack to make fetching them worthwhile."""
        policy = self._policy
        if sequence.stats.tier_tokens.total():
            # Another worker would first have to load all that came from the tiers, so what fits
            # in one step is computed here.
            return max(policy.min_fill_tokens, policy.prompt_budget_while_decoding)
        return policy.min_fill_tokens

    def _has_adapter_slot(self, sequence: Sequence) -> bool:
        if not sequence.adapter:
            return True
        adapters_in_use = {other.adapter for other in self._table.admitted if other.adapter}
        return len(adapters_in_use | {sequence.adapter}) <= self._policy.max_adapters

    def _fits(self, sequence: Sequence, prefix_pages: list[int], others: list[Sequence]) -> bool:
        """Return whether the pool has pages for a sequence's tokens beyond `prefix_pages`.

        If there are `others`, there must also be room for them and for it to keep generating.
        """
        num_needed = self._cache.num_pages_for(len(sequence.tokens)) - len(prefix_pages)
        if others:
            num_needed += sum(map(self._num_headroom_pages, [sequence, *others]))
            num_needed += sum(map(self._table.num_missing_pages, others))
        return num_needed <= self._cache.num_available_pages(after_holding=prefix_pages)

    def _num_headroom_pages(self, sequence: Sequence) -> int:
        """Return how many more pages a sequence needs to generate `Policy.headroom_tokens`."""
        length = len(sequence.tokens)
        growth = min(self._policy.headroom_tokens, sequence.num_tokens_left)
        return self._cache.num_pages_for(length + growth) - self._cache.num_pages_for(length)


def _arrival_time(sequence: Sequence) -> float:
    return sequence.arrival_time
