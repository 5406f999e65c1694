"""Who gets pages when there are not enough for all."""

from splitserve.engine.policy import Policy
from splitserve.engine.roster import Roster
from splitserve.engine.sequence import Sequence, Stage
from splitserve.errors import UnavailableError


class Admission:
    def __init__(self, roster: Roster, policy: Policy) -> None:
        self._roster, self._cache, self._policy = roster, roster.cache, policy

    def grow(self) -> None:
        """Find a page for each running sequence that has filled its last. The newest make way."""
        roster = self._roster
        for sequence in sorted(filter(roster.pages_short, roster.running), key=_arrival):
            while sequence.stage is Stage.RUNNING and (short := roster.pages_short(sequence)):
                if short <= self._cache.available():
                    roster.extend(sequence)
                elif roster.in_flight:
                    return  # A victim's pages would come free only when the step ends.
                else:
                    roster.requeue(max(reversed(roster.admitted), key=_arrival))

    def admit(self) -> None:
        """Start waiting sequences in the policy's order, up to the first that does not fit."""
        roster, policy = self._roster, self._policy
        if not roster.waiting or len(roster.admitted) >= policy.max_running:
            return
        for sequence in roster.waiting:
            sequence.matched = self._cache.depth(sequence.borrowable_names) * self._cache.page_size
        for sequence in policy.ranked(roster.waiting, roster.clock()):
            if len(roster.admitted) >= policy.max_running:
                return
            if roster.awaited_by(sequence):
                continue
            prefix = self._cache.match(sequence.borrowable_names)
            if self.fits(sequence, prefix):
                roster.admit(sequence, prefix, policy.min_fill_tokens)
            elif roster.pages_in_use:
                return  # Those behind it wait too, or small requests would starve a large one.
            else:
                message = "the pool has too few usable pages: a stalled transfer holds the rest"
                roster.fail(sequence, UnavailableError(message))

    def fits(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Whether there is room for all the rest of its tokens, without squeezing the others."""
        wanted = self._cache.pages_for(len(sequence.tokens)) - len(prefix)
        if others := [each for each in self._roster.admitted if self._has_reserved(each)]:
            wanted += sum(map(self._headroom, [sequence, *others]))
            wanted += sum(map(self._roster.pages_short, others))
        return wanted <= self._cache.available(after_holding=prefix)

    def _has_reserved(self, sequence: Sequence) -> bool:
        return sequence.stage is Stage.RUNNING or not self._roster.pages_short(sequence)

    def _headroom(self, sequence: Sequence) -> int:
        length, pages_for = len(sequence.tokens), self._cache.pages_for
        growth = min(self._policy.headroom_tokens, sequence.tokens_left)
        return pages_for(length + growth) - pages_for(length)


def _arrival(sequence: Sequence) -> float:
    return sequence.arrived
