"""Drafts with a small separate model, or with a head on the target model's hidden states."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from splitserve.decode.speculative.cost_model import Draft, DraftKind, StepCost
from splitserve.engine.executor import Executor
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.engine.scheduling.slice import PageTable, Slice
from splitserve.request import Score

_PRIOR_ACCEPTANCE_RATE = 0.7


class _LastRun(NamedTuple):
    """What the draft model last computed for a sequence."""

    page_table: PageTable  # the sequence's own object, which preemption replaces
    page_table_copy: PageTable  # what it held at the time
    length: int  # of the sequence at the time
    draft: list[int]  # the tokens that were computed beyond that length


class DraftPoolTracker:
    """Tracks what is in a draft model's pool, whose pages have the same numbers as the target's.

    The draft model's keys and values are computed only for sequences that get drafts, so the other
    sequences pay nothing.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._hash_by_page: dict[int, bytes] = {}  # A page that is not full has an empty hash.
        self._last_runs = WeakKeyDictionary[Sequence, _LastRun]()

    def num_computed_tokens(self, sequence: Sequence) -> int:
        """Return how many of a sequence's first tokens are already in the draft model's pool.

        The last token never counts, because it must be computed to sample from.
        """
        last_run = self._last_runs.get(sequence)
        if last_run and _has_same_pages(sequence, last_run):
            new_tokens = sequence.tokens[last_run.length :]
            num_tokens = last_run.length + _common_prefix_length(last_run.draft, new_tokens)
        else:
            stored_hashes = [self._hash_by_page.get(page) for page in sequence.page_table]
            num_pages = _common_prefix_length(stored_hashes, sequence.page_hashes)
            num_tokens = num_pages * self._page_size
        return min(num_tokens, len(sequence.tokens) - 1)

    def record(self, sequence: Sequence, start: int, draft: list[int]) -> None:
        """Record that the draft model computed a sequence's tokens from `start`, then `draft`."""
        if last_run := self._last_runs.get(sequence):
            start = min(start, last_run.length)  # Accepted draft tokens may have filled a page.
        page_hashes = sequence.page_hashes
        first_page = start // self._page_size
        for index, page in enumerate(sequence.page_table[first_page:], start=first_page):
            self._hash_by_page[page] = page_hashes[index] if index < len(page_hashes) else b""
        self._last_runs[sequence] = _LastRun(
            page_table=sequence.page_table,
            page_table_copy=sequence.page_table[:],
            length=len(sequence.tokens),
            draft=draft,
        )


def _has_same_pages(sequence: Sequence, last_run: _LastRun) -> bool:
    """Return whether a sequence has held the same pages ever since the draft model's last run."""
    if sequence.page_table is not last_run.page_table:
        return False
    return sequence.page_table[: len(last_run.page_table_copy)] == last_run.page_table_copy


def _common_prefix_length(
    left: list[int] | list[bytes | None], right: list[int] | list[bytes]
) -> int:
    for index, (left_item, right_item) in enumerate(zip(left, right, strict=False)):
        if left_item != right_item:
            return index
    return min(len(left), len(right))


@dataclass(frozen=True)
class ModelDrafter:
    """Drafts with a model, one step of that model for each token.

    It samples with the request's own seed, penalties and grammar, so that it tends to draw the
    token that the target model will.
    """

    runners: list[Executor]  # one for each token of a draft
    cost: StepCost
    vocab_size: int  # of the draft model's embedding
    pool_tracker: DraftPoolTracker | None = None  # None for a head, which uses the target's pages

    def empty_draft(self) -> Draft:
        """Return a draft of the greatest length, with its `kinds` and `cost` but no tokens yet."""
        # Each depth is a kind of its own, since a head's later tokens are worse than its first.
        depths = range(len(self.runners))
        kinds = [DraftKind(f"depth {depth}", _PRIOR_ACCEPTANCE_RATE) for depth in depths]
        return Draft(kinds, cost=self.cost)

    def catch_up_seconds(self, sequence: Sequence) -> float:
        """Estimate the time to compute the tokens of a sequence that the draft model lacks."""
        start = self._num_computed_tokens(sequence)
        end = len(sequence.tokens) - 1
        return (end - start) * self.cost.row_seconds((start + end) // 2)

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Return a draft of the given length for each sequence, or a shorter one after a fault."""
        starts = {sequence: self._num_computed_tokens(sequence) for sequence in lengths}
        # The first step also computes what the model lacks, as far as each one's share of it goes.
        rows_per_sequence = self.runners[0].limits.max_rows // len(lengths)
        first_step_starts = {
            sequence: self._catch_up(sequence, starts[sequence], rows_per_sequence)
            for sequence in lengths
        }
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in lengths}
        computed_drafts: dict[Sequence, list[int]] = {}  # The newest token is not yet computed.
        for depth, runner in enumerate(self.runners):
            growing = [
                sequence
                for sequence, draft in drafts.items()
                if len(draft) == depth and depth < lengths[sequence]
            ]
            if not growing:
                break
            slices = [
                self._next_slice(sequence, first_step_starts[sequence], drafts[sequence])
                for sequence in growing
            ]
            for sequence, output in zip(growing, runner.launch(slices).wait(), strict=True):
                computed_drafts[sequence] = list(drafts[sequence])
                if isinstance(output, Score) and math.isfinite(output.logprob):
                    drafts[sequence].append(output.token)
        if self.pool_tracker:
            for sequence, draft in computed_drafts.items():
                self.pool_tracker.record(sequence, starts[sequence], draft)
        return drafts

    def _num_computed_tokens(self, sequence: Sequence) -> int:
        if self.pool_tracker:
            return self.pool_tracker.num_computed_tokens(sequence)
        return len(sequence.tokens) - 1

    def _catch_up(self, sequence: Sequence, start: int, max_left: int) -> int:
        """Run the draft model on a sequence's tokens from `start` until at most `max_left` remain.

        Return the position of the first token that remains.
        """
        runner = self.runners[0]
        while len(sequence.tokens) - start > max_left:
            end = min(start + runner.limits.max_rows, len(sequence.tokens) - 1)
            chunk = Slice(
                tokens=self._clamp_to_vocabulary(sequence.tokens[start:end]),
                start=start,
                page_table=sequence.pages_before(end),
                sampling_params=None,
            )
            runner.launch([chunk]).wait()
            start = end
        return start

    def _next_slice(self, sequence: Sequence, first_step_start: int, draft: list[int]) -> Slice:
        """Return the slice that samples the next token of a draft."""
        tokens = draft[-1:] if draft else sequence.tokens[first_step_start:]
        end = len(sequence.tokens) + len(draft)
        return Slice(
            tokens=self._clamp_to_vocabulary(tokens),
            start=end - len(tokens),
            page_table=sequence.pages_before(end),
            sampling_params=sequence.params,
            logits_processor=sequence.logits_processor,
        )

    def _clamp_to_vocabulary(self, tokens: list[int]) -> list[int]:
        """Replace each id beyond the draft model's vocabulary with its last id.

        The target's vocabulary may have more padding ids, and a prompt may contain them.
        """
        return [min(token, self.vocab_size - 1) for token in tokens]
