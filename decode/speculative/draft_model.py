"""Drafts from a model: a small one of its own, or a head on the target's hidden states."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from splitserve.decode.speculative.cost_model import Cost, Draft, DraftKind
from splitserve.engine.runner import Runner
from splitserve.engine.scheduling.sequence import Sequence, Slice
from splitserve.request import Score


class _Written(NamedTuple):
    table: list[int]  # the sequence's own list, which is replaced if it is preempted
    pages: list[int]  # a copy of it
    length: int  # of the sequence at the time
    draft: list[int]  # what was run beyond that


class OwnPool:
    """What a draft model has in its pool, whose pages have the same numbers as the target's.

    It is filled only for sequences that are drafted for, so the others pay nothing.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._names: dict[int, bytes] = {}
        self._written = WeakKeyDictionary[Sequence, _Written]()

    def length(self, sequence: Sequence) -> int:
        """How many of its tokens are there. The last is always run."""
        pages, written = sequence.pages, self._written.get(sequence)
        if written and written.table is pages and pages[: len(written.pages)] == written.pages:
            there = written.length + _agreeing(written.draft, sequence.tokens[written.length :])
        else:
            there = (
                _agreeing(list(map(self._names.get, pages)), sequence.page_hashes) * self._page_size
            )
        return min(there, len(sequence.tokens) - 1)

    def note(self, sequence: Sequence, start: int, draft: list[int]) -> None:
        """The tokens from `start` on have been run, and then these."""
        earlier, page_hashes = self._written.get(sequence), sequence.page_hashes
        first = min(start, earlier.length if earlier else start) // self._page_size
        for index, page in enumerate(sequence.pages[first:], first):
            self._names[page] = page_hashes[index] if index < len(page_hashes) else b""
        length = len(sequence.tokens)
        self._written[sequence] = _Written(sequence.pages, list(sequence.pages), length, draft)


def _agreeing(ours: list[int] | list[bytes | None], theirs: list[int] | list[bytes]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


@dataclass(frozen=True)
class ModelDrafter:
    """It samples with the request's own noise, penalties and grammar, so as to draw alike."""

    runners: list[Runner]  # for each token of a draft
    cost: Cost
    vocabulary: int  # of its embedding
    own_pool: OwnPool | None = None  # A head's context is in the target's pages.

    def guess(self) -> Draft:
        # A head's later tokens are worse than its first.
        clues = [DraftKind(f"depth {depth}", 0.7) for depth in range(len(self.runners))]
        return Draft(clues, cost=self.cost)

    def seconds_behind(self, sequence: Sequence) -> float:
        start, end = self._start(sequence), len(sequence.tokens) - 1
        return (end - start) * self.cost.of_row((start + end) // 2)

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        starts = {sequence: self._start(sequence) for sequence in lengths}
        share = self.runners[0].limits.rows // len(lengths)
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in lengths}
        unread = {each: self._catch_up(each, starts[each], share) for each in lengths}
        ran: dict[Sequence, list[int]] = {}
        for depth, runner in enumerate(self.runners):
            if not (live := [s for s in drafts if len(drafts[s]) == depth < lengths[s]]):
                break
            slices = [self._slice(each, unread[each], drafts[each]) for each in live]
            for sequence, output in zip(live, runner.launch(slices).wait(), strict=True):
                ran[sequence] = list(drafts[sequence])
                if isinstance(output, Score) and math.isfinite(output.logprob):
                    drafts[sequence].append(output.token)
        if self.own_pool:
            for sequence, draft in ran.items():
                self.own_pool.note(sequence, starts[sequence], draft)
        return drafts

    def _start(self, sequence: Sequence) -> int:
        return self.own_pool.length(sequence) if self.own_pool else len(sequence.tokens) - 1

    def _catch_up(self, sequence: Sequence, start: int, leaving: int) -> int:
        runner = self.runners[0]
        while len(sequence.tokens) - start > leaving:
            end = min(start + runner.limits.rows, len(sequence.tokens) - 1)
            tokens = self._known(sequence.tokens[start:end])
            runner.launch([Slice(tokens, start, sequence.pages_before(end), None)]).wait()
            start = end
        return start

    def _slice(self, sequence: Sequence, unread: int, draft: list[int]) -> Slice:
        end, tokens = len(sequence.tokens) + len(draft), draft[-1:] or sequence.tokens[unread:]
        pages, logits_processor = sequence.pages_before(end), sequence.logits_processor
        return Slice(
            self._known(tokens), end - len(tokens), pages, sequence.params, None, logits_processor
        )

    def _known(self, tokens: list[int]) -> list[int]:
        """A prompt may have padding ids that only the target has."""
        return [min(token, self.vocabulary - 1) for token in tokens]
