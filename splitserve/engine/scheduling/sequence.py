"""A request inside the engine.

    WAITING ──> RUNNING ──> DONE
      │  ^         ^
      v  │         │
     FILLING ──────┘

Preemption, and a fill that fails or finds no room, send a sequence back to WAITING with no
pages. It can go to DONE from any stage.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal, TypeAlias

from splitserve.common.page_hash import hash_pages
from splitserve.engine.scheduling.request_stats import RequestStats
from splitserve.errors import SplitserveError
from splitserve.request import Request, Retention, SamplingParams, Score, Scoring, Source, Token

if TYPE_CHECKING:
    from splitserve.engine.logits_processor import LogitsProcessor


class SequenceStatus(Enum):
    WAITING = auto()
    FILLING = auto()
    RUNNING = auto()
    DONE = auto()


@dataclass(frozen=True)
class Slice:
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int
    pages: list[int]
    sample: SamplingParams | None  # how to draw the next token, if this slice reaches it
    # If its one token is still being sampled: which of the samples of the step in flight it is.
    carry: int | None = None
    logits_processor: "LogitsProcessor | None" = None  # only with `sample`
    scoring: Scoring | None = None
    drafted: int = 0  # Its last tokens are guesses, and one is sampled in the place of each.
    adapter: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def lengths_at_samples(self) -> range:
        return range(self.end - self.drafted, self.end + 1) if self.sample else range(0)

    @property
    def output_positions(self) -> list[int]:
        """Where logits are wanted: to score the prompt, and then to sample."""
        scored = range(self.scoring.start, self.scoring.end) if self.scoring else ()
        return [*scored, *(length - 1 for length in self.lengths_at_samples)]


@dataclass(frozen=True)
class Progress:
    """How far a request without `params` has come. Its pages stay held until it is cancelled."""

    end: int
    pages: tuple[int, ...]  # those that hold the tokens before `end`, none of which will change
    cached: int
    queue_seconds: float
    scores: tuple[Score, ...]  # those that it asked for, at positions before `end`
    tier_tokens: dict[str, int]


Event: TypeAlias = Token | Progress | SplitserveError
Listener: TypeAlias = Callable[[Event], None]


class Sequence:
    """Always: published pages' tokens <= computed <= scheduled <= length."""

    def __init__(
        self,
        request: Request,
        listener: Listener,
        sources: list[Source],
        page_hashes: list[bytes],
        page_size: int,
        now: float,
        logits_processor: "LogitsProcessor | None" = None,
    ) -> None:
        """`page_hashes` are those of its first pages, as far as the caller knows them."""
        self.params, self.namespace, self.listener = request.params, request.namespace, listener
        self.sources = sources  # where a fill may still come from, in order of preference
        self.arrived, self.adapter = now, request.adapter
        self.stats = RequestStats(len(request.prompt), now)
        self.status = SequenceStatus.WAITING
        self.abandoned = False  # cancelled, though its fill may go on for the sake of others
        self.retention: Retention | None = None
        self.prompt_length = len(request.prompt)
        self.tokens = [*request.prompt, *request.output]
        self.page_hashes = list(page_hashes)
        self.scores: list[Score] = []
        self.pages: list[int] = []
        self.matched = 0  # tokens found in the cache when it was last looked at
        self.scheduled = 0  # tokens given to a step
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.published = 0  # pages that have their name
        self._page_size, self.logits_processor, self._scoring = (
            page_size,
            logits_processor,
            request.scoring,
        )
        self._name_pages()

    @property
    def max_cached_tokens(self) -> int:
        """How many tokens may come from a cache or a fill. Sampling must run the last one."""
        return len(self.tokens) - (self.params is not None)

    @property
    def prefix_hashes(self) -> list[bytes]:
        return self.page_hashes[: self.max_cached_tokens // self._page_size]

    @property
    def cacheable_hashes(self) -> list[bytes]:
        """A cache holds no logits, so a position that is still to be scored must be computed."""
        end = self._next_to_score
        return self.prefix_hashes if end is None else self.page_hashes[: end // self._page_size]

    def tokens_from(self, source: Source) -> int:
        """How many tokens to ask a source for. One that only lends has whole pages, unscored."""
        if source.cached_tokens is None:
            return self.max_cached_tokens
        pages = min(len(self.cacheable_hashes), source.cached_tokens // self._page_size)
        return pages * self._page_size

    def cut_to(self, pages: int) -> None:
        """Make it a loan of its first pages, which is no prompt of this worker's."""
        del self.page_hashes[pages:], self.tokens[pages * self._page_size :]
        self.prompt_length, self.stats = 0, RequestStats(0, self.arrived)

    def unscored(self, start: int, end: int) -> Scoring | None:
        if not self._scoring or self._next_to_score is None:
            return None
        return self._scoring.between(max(start, self._next_to_score), end)

    def tokens_within_budget(self, tokens: int, scores: int) -> int:
        """How many tokens to schedule, within a budget of tokens and one of scores."""
        count = min(tokens, len(self.tokens) - self.scheduled)
        scoring = self.unscored(self.scheduled, self.scheduled + count)
        if scoring and len(scoring.targets) > scores:
            return scoring.start + scores - self.scheduled
        return count

    @property
    def tokens_left(self) -> int:
        """How many more it may generate."""
        return self.prompt_length + self.params.max_tokens - len(self.tokens) if self.params else 0

    @property
    def length(self) -> int:
        """Its tokens, and the one that a step in flight is sampling unless that is its last."""
        return len(self.tokens) + (self.scheduled >= len(self.tokens) and self.tokens_left > 1)

    @property
    def decoding(self) -> bool:
        return self.params is not None and self.scheduled >= self.max_cached_tokens

    def take_slice(self, count: int, now: float, carry: int | None = None) -> Slice:
        """Schedule the next `count` tokens. `carry` says where one not yet sampled will be."""
        start, end = self.scheduled, self.scheduled + count
        generating = self.decoding and start >= self.prompt_length
        self.stats.enter("decode" if generating else "prefill", now)
        self.scheduled = end
        sample, logits_processor = (
            (self.params, self.logits_processor) if end >= len(self.tokens) else (None, None)
        )
        tokens = self.tokens[start:end] if carry is None else [0]
        pages, scoring = self.pages_before(end), self.unscored(start, end)
        return Slice(
            tokens, start, pages, sample, carry, logits_processor, scoring, adapter=self.adapter
        )

    def with_draft(self, part: Slice, draft: list[int]) -> Slice:
        """It stays scheduled only up to its own tokens: what else holds is known at the commit."""
        pages = self.pages_before(part.end + len(draft))
        return replace(part, tokens=part.tokens + draft, pages=pages, drafted=len(draft))

    def append(self, token: int) -> Literal["stop", "length"] | None:
        self.tokens.append(token)
        self._name_pages()
        if self.params and token in self.params.end_tokens:
            return "stop"
        return None if self.tokens_left else "length"

    def pages_before(self, end: int) -> list[int]:
        return self.pages[: -(-end // self._page_size)]

    def progress(self) -> Progress:
        # A partly filled page is safe to read only once nothing more will be written to it.
        whole = self.computed == len(self.tokens)
        end = self.computed if whole else self.computed // self._page_size * self._page_size
        queued = self.stats.trace().queue_ms / 1e3
        scores = self.scores[: max(0, end - self._scoring.start)] if self._scoring else ()
        pages = tuple(self.pages_before(end))
        return Progress(
            end, pages, self.stats.cached, queued, tuple(scores), dict(self.stats.tier_tokens)
        )

    @property
    def _next_to_score(self) -> int | None:
        if self._scoring and len(self.scores) < len(self._scoring.targets):
            return self._scoring.start + len(self.scores)
        return None

    def _name_pages(self) -> None:
        if len(self.tokens) // self._page_size <= len(self.page_hashes):
            return
        parent = self.page_hashes[-1] if self.page_hashes else self.namespace
        unnamed = self.tokens[len(self.page_hashes) * self._page_size :]
        self.page_hashes += hash_pages(parent, unnamed, self._page_size)
