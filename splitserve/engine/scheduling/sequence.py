"""A request's state inside the engine.

    WAITING ──> RUNNING ──> DONE
      │  ^         ^
      v  │         │
     FILLING ──────┘

A sequence goes back to WAITING, with no pages, when it is preempted, when its fill fails, and
when the pool has too few pages for its fill. It can go to DONE from any status.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal, TypeAlias

from splitserve.common.arithmetic import ceil_div
from splitserve.common.page_hash import hash_pages
from splitserve.engine.scheduling.request_stats import RequestStats
from splitserve.engine.scheduling.slice import PageTable, Slice, new_page_table
from splitserve.errors import SplitserveError
from splitserve.request import (
    NO_PRECEDENCE,
    Embedding,
    ImageSpan,
    Precedence,
    Request,
    Retention,
    Score,
    Scoring,
    Source,
    Token,
)

if TYPE_CHECKING:
    from splitserve.engine.logits_processor import LogitsProcessor
    from splitserve.engine.pooler import Pooler

_PLACEHOLDER_TOKEN = 0


class SequenceStatus(Enum):
    """Where a sequence is in its life."""

    WAITING = auto()  # It is in the queue, and holds no pages.
    FILLING = auto()  # Its pages are coming from another worker or from the tiers.
    RUNNING = auto()  # Steps may compute it, whenever its turn gives it a place.
    DONE = auto()


@dataclass(frozen=True)
class Progress:
    """An event that says how much of a leased prompt is ready for another worker to read.

    A lease is a request of the kind "prefill". It generates nothing, and its pages stay held
    until it is cancelled.
    """

    end: int  # The tokens before this position are ready to be read.
    pages: tuple[int, ...]  # the pages that hold those tokens, none of which will change
    num_cached_tokens: int  # how many prompt tokens came from a cache
    queue_seconds: float
    scores: tuple[Score, ...]  # the prompt logprobs that it asked for, at positions before `end`
    tier_tokens: dict[str, int]  # how many tokens were loaded from each tier
    is_foreign: bool  # Some of the pages may differ from what this worker would compute.
    num_recomputed_tokens: int  # how many matched, but were computed for lack of a snapshot
    state_pages: dict[int, int]  # by page index. They come once all the tokens are ready.
    encode_seconds: float  # that the vision tower has spent on it


Event: TypeAlias = Token | Progress | Embedding | SplitserveError
Listener: TypeAlias = Callable[[Event], None]


class Sequence:
    """A request in the engine: its tokens, its page table, and how far it has been computed.

    The counts of tokens all start at position 0, and this always holds:

        tokens in published pages <= num_computed_tokens <= num_scheduled_tokens <= expected_length
    """

    def __init__(
        self,
        request: Request,
        listener: Listener,
        sources: list[Source],
        page_hashes: list[bytes],
        page_size: int,
        now: float,
        logits_processor: "LogitsProcessor | None" = None,
        job: Hashable = None,
        pooler: "Pooler | None" = None,
        precedence: Precedence = NO_PRECEDENCE,
    ) -> None:
        """Start a waiting sequence. `page_hashes` are those that the caller already knows.

        The sequences of one API call have equal `job`s. With None, it is a job of its own.
        """
        self.job = object() if job is None else job
        self.tenant = precedence.tenant
        self.priority = precedence.priority  # It is raised if the sequence starves.
        self.kind = request.kind
        self.params = request.params
        self.namespace = request.namespace
        self.adapter = request.adapter
        self.images = request.images
        self.listener = listener
        self.logits_processor = logits_processor
        self.pooler = pooler  # if its kind is "embed"
        self.sources = sources  # where a fill may still come from, in order of preference
        self.is_split = any(source.computes for source in sources)  # as it was sent
        self.retention: Retention | None = None
        self.arrival_time = now
        self.stats = RequestStats(len(request.prompt), now, request.images)

        self.status = SequenceStatus.WAITING
        self.is_cancelled = False  # Its fill may still go on, if others wait for those pages.
        self.prompt_length = len(request.prompt)
        self.tokens = [*request.prompt, *request.output]
        self.scores: list[Score] = []  # the prompt logprobs so far

        # One for each full page of `tokens`. Other threads read this list, so it only ever grows.
        self.page_hashes = list(page_hashes)
        self.page_table = new_page_table()  # vLLM calls it the block table
        self.state_table = new_page_table()  # It stays empty for a model with no state pool.
        # Where it is to take snapshots, as numbers of pages. Other threads read this.
        self.snapshot_places: frozenset[int] = frozenset()
        self.num_matched_tokens = 0  # that the cache could save it, when admission last looked
        self.num_scheduled_tokens = 0  # computed, or given to a step in flight
        self.num_computed_tokens = 0  # with their keys and values in the pool
        self.num_published_pages = 0  # entered in the prefix cache
        self.is_foreign = False  # It has used a foreign page, so all that it computes is foreign.

        self._page_size = page_size
        self._scoring = request.scoring
        self._max_length = request.max_length
        self._hash_full_pages()

    @property
    def max_cached_tokens(self) -> int:
        """How many of its tokens may come from a cache or a fill.

        Any sequence but a lease must compute its last token here, to get that token's output.
        """
        if self.kind == "prefill":
            return len(self.tokens)
        return len(self.tokens) - 1

    @property
    def prefix_hashes(self) -> list[bytes]:
        """The hashes of the full pages within `max_cached_tokens`."""
        return self.page_hashes[: self.max_cached_tokens // self._page_size]

    @property
    def cacheable_hashes(self) -> list[bytes]:
        """The hashes of the pages that may be taken from a cache.

        A cache holds no logits, so the list stops before the first position whose prompt logprob is
        still to be computed, or whose output is still to be pooled.
        """
        position = self.pooler.next_position if self.pooler else self._next_position_to_score
        if position is None:
            return self.prefix_hashes
        return self.page_hashes[: position // self._page_size]

    @property
    def num_tokens_left(self) -> int:
        """How many more tokens it may generate."""
        return self._max_length - len(self.tokens) if self.params else 0

    @property
    def expected_length(self) -> int:
        """The sequence's length, counting the token that a step in flight is sampling, if any.

        That token does not count if it is the last of the output, since the last token never goes
        through the model.
        """
        length = len(self.tokens)
        if self.num_scheduled_tokens >= length and self.params and length + 1 < self._max_length:
            return length + 1
        return length

    @property
    def num_missing_pages(self) -> int:
        """How many more pages it needs to hold `expected_length` tokens."""
        num_places = len(self.page_table) * self._page_size
        if len(self.tokens) < num_places:  # In most steps there is room.
            return 0
        return max(0, ceil_div(self.expected_length - num_places, self._page_size))

    @property
    def can_decode(self) -> bool:
        """True if a decoding sequence has a token that is not yet scheduled, and a page for it."""
        position = self.num_scheduled_tokens
        has_page = position < len(self.page_table) * self._page_size
        return has_page and position <= len(self.tokens) and position + 1 < self._max_length

    @property
    def is_decoding(self) -> bool:
        """True if it is past its prefill, so that each step computes only its newest token."""
        return self.params is not None and self.num_scheduled_tokens >= len(self.tokens) - 1

    @property
    def num_unscheduled_tokens(self) -> int:
        """How many of its known tokens no step has been given."""
        return len(self.tokens) - self.num_scheduled_tokens

    @property
    def images_left(self) -> list[ImageSpan]:
        """The tiles that have a token which no step has been given."""
        return [span for span in self.images if span.end > self.num_scheduled_tokens]

    @property
    def has_work_left(self) -> bool:
        """False for a lease whose pages are all ready, which only waits for its reader."""
        return self.params is not None or self.num_computed_tokens < len(self.tokens)

    @property
    def is_preemptible(self) -> bool:
        """False for a lease that has announced pages, since another worker may be reading them."""
        if self.kind != "prefill" or self.status is SequenceStatus.FILLING:
            return True
        return self.has_work_left and not self.num_computed_tokens

    def source_to_fill_from(self, start: int, min_tokens: int) -> Source | None:
        """Return the first source that can supply at least `min_tokens` from position `start`."""
        for source in self.sources:
            if self.tokens_from(source) - start >= max(min_tokens, source.min_tokens):
                return source
        return None

    def tokens_from(self, source: Source) -> int:
        """Return how many of the sequence's first tokens a source can supply.

        A source that serves only from its cache can supply only whole pages, and no prompt
        logprobs.
        """
        if source.cached_tokens is None:
            return self.max_cached_tokens
        num_pages = min(len(self.cacheable_hashes), source.cached_tokens // self._page_size)
        return num_pages * self._page_size

    def truncate_to_lease(self, num_pages: int) -> None:
        """Cut the sequence down to its first `num_pages` pages, for another worker to read.

        Their tokens do not count as prompt tokens in this worker's statistics.
        """
        self.page_hashes = self.page_hashes[:num_pages]
        del self.tokens[num_pages * self._page_size :]
        self.images = ()
        self.prompt_length = 0
        self.stats = RequestStats(0, self.arrival_time)

    def scoring_left(self, start: int, end: int) -> Scoring | None:
        """Return which prompt logprobs from `start` to `end` are still to be computed, if any."""
        if not self._scoring or self._next_position_to_score is None:
            return None
        return self._scoring.between(max(start, self._next_position_to_score), end)

    def tokens_within_budget(self, token_budget: int, score_budget: int) -> int:
        """Return how many tokens to schedule, given budgets of tokens and of prompt logprobs."""
        start = self.num_scheduled_tokens
        num_tokens = min(token_budget, self.num_unscheduled_tokens)
        scoring = self.scoring_left(start, start + num_tokens)
        if scoring and len(scoring.targets) > score_budget:
            return scoring.start + score_budget - start
        pooled = self._positions_to_pool(start, start + num_tokens)
        if len(pooled) > 1 + score_budget:
            return pooled.start + 1 + score_budget - start
        return num_tokens

    def take_prompt_slice(self, num_tokens: int, now: float) -> Slice:
        """Mark the next `num_tokens` of a prefill as scheduled, and return them as a `Slice`."""
        start = self.num_scheduled_tokens
        end = start + num_tokens
        self.stats.enter("prefill", now)
        self.num_scheduled_tokens = end
        reaches_end = end >= len(self.tokens)
        return Slice(
            tokens=self.tokens[start:end],
            start=start,
            page_table=self.pages_before(end),
            sampling_params=self.params if reaches_end else None,
            logits_processor=self.logits_processor if reaches_end else None,
            scoring=self.scoring_left(start, end),
            adapter=self.adapter,
            state_table=self._state_pages_before(end),
            pooled_positions=self._positions_to_pool(start, end),
            label_tokens=self.pooler.label_tokens if self.pooler else (),
            images=self.images,
        )

    def take_decode_slice(self, now: float, carried_from: int | None) -> Slice:
        """Mark a decoding sequence's newest token as scheduled, and return it as a `Slice`."""
        start = self.num_scheduled_tokens
        self.num_scheduled_tokens = start + 1
        is_output = start >= self.prompt_length
        self.stats.enter("decode" if is_output else "prefill", now)
        tokens = [self.tokens[start] if carried_from is None else _PLACEHOLDER_TOKEN]
        page_table = self.page_table[: start // self._page_size + 1]
        # This runs for every token, and keyword arguments would double its time.
        slice_ = Slice(tokens, start, page_table, self.params, carried_from, self.logits_processor)
        slice_.adapter = self.adapter
        slice_.images = self.images
        slice_.is_plain_decode = is_output
        if self.state_table:
            slice_.state_table = self.state_table[: len(page_table)]
        return slice_

    def with_draft(self, slice_: Slice, draft: list[int]) -> Slice:
        """Return a slice of this sequence with draft tokens added at its end.

        They do not count as scheduled, since only the commit shows how many are accepted.
        """
        end = slice_.end + len(draft)
        return replace(
            slice_,
            tokens=slice_.tokens + draft,
            page_table=self.pages_before(end),
            state_table=self._state_pages_before(end),
            num_draft_tokens=len(draft),
        )

    def append(self, token: int) -> Literal["stop", "length"] | None:
        """Add an output token, and return the finish reason if it is the last."""
        self.tokens.append(token)
        if len(self.tokens) % self._page_size == 0:
            self._hash_full_pages()
        if self.params and token in self.params.end_tokens:
            return "stop"
        return None if len(self.tokens) < self._max_length else "length"

    def pages_before(self, end: int) -> PageTable:
        """Return the pages that hold the tokens before position `end`."""
        return self.page_table[: ceil_div(end, self._page_size)]

    def progress(self, state_pages: dict[int, int]) -> Progress:
        """Return the pages and prompt logprobs that another worker may read by now."""
        end = self.num_computed_tokens
        if end != len(self.tokens):
            # A partly filled page is safe to read only once nothing more will be written to it.
            end -= end % self._page_size
        num_scores = max(0, end - self._scoring.start) if self._scoring else 0
        return Progress(
            end=end,
            pages=tuple(self.pages_before(end)),
            num_cached_tokens=self.stats.num_cached_tokens,
            queue_seconds=self.stats.trace().queue_ms / 1e3,
            scores=tuple(self.scores[:num_scores]),
            tier_tokens=dict(self.stats.tier_tokens),
            is_foreign=self.is_foreign,
            num_recomputed_tokens=self.stats.num_recomputed_tokens,
            state_pages=state_pages,
            encode_seconds=self.stats.encode_seconds,
        )

    def _positions_to_pool(self, start: int, end: int) -> range:
        return range(max(start, self.pooler.next_position), end) if self.pooler else range(0)

    def _state_pages_before(self, end: int) -> "PageTable | None":
        return self.state_table[: ceil_div(end, self._page_size)] or None

    @property
    def _next_position_to_score(self) -> int | None:
        if self._scoring and len(self.scores) < len(self._scoring.targets):
            return self._scoring.start + len(self.scores)
        return None

    def _hash_full_pages(self) -> None:
        if len(self.tokens) // self._page_size <= len(self.page_hashes):
            return
        parent_hash = self.page_hashes[-1] if self.page_hashes else self.namespace
        start = len(self.page_hashes) * self._page_size
        self.page_hashes += hash_pages(
            parent_hash, self.tokens[start:], self._page_size, self.images, first_position=start
        )
