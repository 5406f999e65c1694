"""Admits and preempts sequences, which decides who gets pages when there are too few for all."""

from splitserve.engine.scheduling.fairness import Turn, arrival_time, in_turns, num_ahead
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.sequence import Sequence, SequenceStatus
from splitserve.engine.scheduling.sequence_table import SequenceTable
from splitserve.errors import NotFoundError, UnavailableError
from splitserve.request import Source


class AdmissionController:
    """Shares out the pool's pages before each step: to running sequences, then to waiting ones."""

    def __init__(self, table: SequenceTable, policy: Policy) -> None:
        self._table = table
        self._cache = table.cache
        self.policy = policy

    def grow_running(self) -> bool:
        """Give a new page to each running sequence that needs one, preempting others if need be.

        The oldest are served first. Return False if some must wait for pages that are about to be
        released.
        """
        table = self._table
        growing = [sequence for sequence in table.running if sequence.num_missing_pages]
        for sequence in sorted(growing, key=arrival_time):
            while sequence.status is SequenceStatus.RUNNING:  # It may be preempted itself.
                num_missing = sequence.num_missing_pages
                if not num_missing:
                    break
                if table.can_grow(sequence, num_missing):
                    table.allocate_missing_pages(sequence)
                elif table.may_release_pages_soon:
                    return False  # See what comes free before taking anyone's pages.
                else:
                    self._preempt(self._last_in_turn())
        return True

    def admit_waiting(self) -> bool:
        """Admit waiting sequences in turn, up to the first that does not fit.

        Return False if that one can preempt others once the steps in flight have ended.
        """
        table = self._table
        policy = self.policy
        if not table.waiting or not any(
            map(self._has_place, table.waiting.next_turns(table.working))
        ):
            return True
        may_start_fill = True
        placeless_tenants = set()
        for sequence, turn in self._candidates().items():
            if turn.tenant in placeless_tenants:
                continue
            # A sequence that lacks only what one step computes need not wait to start a fill.
            if not may_start_fill and self._source(sequence, policy.short_prompt_tokens):
                continue
            if producer := table.awaited_producer(sequence):
                table.states.note_waiting(sequence, producer)
                continue  # Its next page will soon be in the cache.
            if not self._has_place(turn):
                placeless_tenants.add(turn.tenant)
                continue
            self._look_up(sequence)  # Those admitted before it may have evicted its prefix.
            source = self._source(sequence, self._min_fill_tokens(sequence))
            if source and not self._has_place_to_fill(sequence, turn):
                may_start_fill = False
                if self._source(sequence, policy.short_prompt_tokens):
                    continue
                source = None
            while not self._try_to_admit(sequence, source):
                victim = self._victim_for(sequence, turn)
                if not victim:
                    # Those behind it wait too, or small requests would starve a large one, and the
                    # adapters in use might never free a slot.
                    return True
                if table.may_release_pages_soon:
                    return False
                self._preempt(victim)
        return True

    def decline_lease(self, sequence: Sequence) -> bool:
        """Fail a waiting sequence if it is a lease that this role leaves to others, and say so."""
        # Two workers that had swapped roles could otherwise wait for each other's pages.
        is_declined = sequence.kind == "prefill" and not self.policy.computes_leases
        if is_declined:
            self._table.fail(sequence, NotFoundError("it is a decode worker"))
        return is_declined

    def can_reserve(self, sequence: Sequence) -> bool:
        """Return whether the pool still has the pages that a sequence's fill needs.

        It had them at admission, but the running sequences may have grown into them since.
        """
        return self._fits(sequence, sequence.page_table.tolist(), self._table.running)

    def _candidates(self) -> dict[Sequence, Turn]:
        """Return the next waiting sequences and their turns, by turn and then by the policy."""
        table = self._table
        working = table.working
        candidates = []
        for sequence in table.waiting.candidates(working):
            if not self.decline_lease(sequence):
                self._look_up(sequence)
                candidates.append(sequence)
        in_order = self.policy.in_order(candidates, table.clock())
        return in_turns(in_order, table.usage, earlier=working)

    def _look_up(self, sequence: Sequence) -> None:
        num_matched_pages = self._table.num_resumable_pages(sequence.cacheable_hashes)
        sequence.num_matched_tokens = num_matched_pages * self._cache.page_size

    def _has_place(self, turn: Turn) -> bool:
        """Return whether a step has a place for a newcomer, perhaps that of a later turn."""
        return num_ahead(turn, self._table.runnable) < self.policy.max_running

    def _has_place_to_fill(self, sequence: Sequence, turn: Turn) -> bool:
        """Return whether a sequence would still have a place if every fill ended now.

        Otherwise its pages would arrive only to wait. Younger running sequences do not count, since
        they have only borrowed their places from the fills.
        """
        rivals = [
            other
            for other in self._table.working
            if other.status is SequenceStatus.FILLING or other.arrival_time <= sequence.arrival_time
        ]
        return num_ahead(turn, rivals) < self.policy.max_running

    def _source(self, sequence: Sequence, min_tokens: int) -> Source | None:
        """Return the first source that has at least `min_tokens` that the cache lacks, if any."""
        if not self._table.filler:
            return None
        start = sequence.num_matched_tokens
        source = sequence.source_to_fill_from(start, min_tokens)
        if not source and self._table.images.missing(sequence, start):
            # However few tokens are left, another worker may have encoded their image already.
            return next((other for other in sequence.sources if other.computes), None)
        return source

    def _try_to_admit(self, sequence: Sequence, source: Source | None) -> bool:
        """Admit a sequence, or fail it if it will never fit. Return False if it must wait."""
        table = self._table
        if not self._has_adapter_slot(sequence, table.admitted):
            return False
        prefix_pages = table.cached_prefix(sequence, source)
        if self._fits(sequence, prefix_pages, table.admitted):
            table.admit(sequence, prefix_pages, source)
        elif table.may_hold_pages:
            return False
        else:
            message = "the pool has too few usable pages: a stalled transfer holds the rest"
            table.fail(sequence, UnavailableError(message))
        return True

    def _victim_for(self, sequence: Sequence, turn: Turn) -> Sequence | None:
        """Return a sequence of a later turn that should give its pages to a newcomer, if any."""
        admitted = self._table.admitted
        in_order = self._working_in_turns()
        later = {other for other in in_order[num_ahead(turn, in_order) :] if other.is_preemptible}
        staying = [other for other in admitted if other not in later]
        if not later or not self._has_adapter_slot(sequence, staying):
            return None
        return self._last_in_turn()

    def _last_in_turn(self) -> Sequence:
        """Return the preemptible sequence with the latest turn, and of several the newest."""
        in_order = self._working_in_turns()
        return next(sequence for sequence in reversed(in_order) if sequence.is_preemptible)

    def _working_in_turns(self) -> list[Sequence]:
        return list(in_turns(sorted(self._table.working, key=arrival_time), self._table.usage))

    def _preempt(self, sequence: Sequence) -> None:
        """Send an admitted sequence back to the queue, to free its pages."""
        self._table.requeue(sequence)
        self._table.totals.preemptions += 1

    def _min_fill_tokens(self, sequence: Sequence) -> int:
        """Return how many tokens a sequence must lack to make fetching them worthwhile."""
        policy = self.policy
        if sequence.stats.tier_tokens.total():
            # Another worker would first have to load all that came from the tiers, so what fits
            # in one step is computed here.
            return max(policy.min_fill_tokens, policy.short_prompt_tokens)
        return policy.min_fill_tokens

    def _has_adapter_slot(self, sequence: Sequence, others: list[Sequence]) -> bool:
        if not sequence.adapter:
            return True
        adapters_in_use = {other.adapter for other in others if other.adapter}
        return len(adapters_in_use | {sequence.adapter}) <= self.policy.max_adapters

    def _fits(self, sequence: Sequence, prefix_pages: list[int], others: list[Sequence]) -> bool:
        """Return whether the pool has pages for a sequence's tokens beyond `prefix_pages`.

        If there are `others`, there must also be room for them and for it to keep generating.
        """
        num_pages = self._cache.num_pages_for(len(sequence.tokens))
        if not self._table.states.fits(sequence, num_pages, leaves_room=bool(others)):
            return False
        num_needed = num_pages - len(prefix_pages)
        if others:
            num_needed += sum(map(self._num_headroom_pages, [sequence, *others]))
            num_needed += sum(other.num_missing_pages for other in others)
        return num_needed <= self._cache.num_available_pages(after_holding=prefix_pages)

    def _num_headroom_pages(self, sequence: Sequence) -> int:
        """Return how many more pages a sequence needs to generate `Policy.headroom_tokens`."""
        length = len(sequence.tokens)
        growth = min(self.policy.headroom_tokens, sequence.num_tokens_left)
        return self._cache.num_pages_for(length + growth) - self._cache.num_pages_for(length)
