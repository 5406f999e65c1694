"""A request inside the engine.

    WAITING ──> RUNNING ──> DONE
      │  ^         ^
      v  │         │
     FILLING ──────┘

Preemption, and a fill that fails or finds no room, send a sequence back to WAITING with no
pages. It can go to DONE from any stage.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from splitserve.engine.meter import Meter
from splitserve.errors import SplitserveError
from splitserve.naming import page_names
from splitserve.request import FinishReason, Params, Request, Token


class Stage(Enum):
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
    sample: Params | None  # how to draw the next token, if this slice reaches it
    # If its one token is still being sampled: which of the samples of the step in flight it is.
    carry: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Progress:
    """How far a request without `params` has come. Its pages stay held until it is cancelled."""

    end: int
    pages: tuple[int, ...]  # those that hold the tokens before `end`, none of which will change
    cached: int
    queue_seconds: float


Event: TypeAlias = Token | Progress | SplitserveError
Listener: TypeAlias = Callable[[Event], None]


class Sequence:
    """Always: published pages' tokens <= computed <= scheduled <= length."""

    def __init__(
        self, request: Request, listener: Listener, sources: list[str], page_size: int, now: float
    ) -> None:
        self.params, self.namespace, self.listener = request.params, request.namespace, listener
        self.sources = sources  # where a fill may still come from, in order of preference
        self.arrived = now
        self.meter = Meter(len(request.prompt), now)
        self.stage = Stage.WAITING
        self.abandoned = False  # cancelled, though its fill may go on for the sake of others
        self.prompt_length = len(request.prompt)
        self.tokens = [*request.prompt, *request.output]
        self.names = page_names(request.namespace, self.tokens, page_size)
        self.pages: list[int] = []
        self.matched = 0  # tokens found in the cache when it was last looked at
        self.scheduled = 0  # tokens given to a step
        self.computed = 0  # tokens whose keys and values are in `pages`
        self.published = 0  # pages that have their name
        self._page_size = page_size

    @property
    def borrowable(self) -> int:
        """How many tokens may come from a cache or a fill. Sampling must run the last one."""
        return len(self.tokens) - (self.params is not None)

    @property
    def borrowable_names(self) -> list[bytes]:
        return self.names[: self.borrowable // self._page_size]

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
        return self.params is not None and self.scheduled >= self.borrowable

    def take_slice(self, count: int, now: float, carry: int | None = None) -> Slice:
        """Schedule the next `count` tokens. `carry` says where one not yet sampled will be."""
        start, end = self.scheduled, self.scheduled + count
        generating = self.decoding and start >= self.prompt_length
        self.meter.enter("decode" if generating else "prefill", now)
        self.scheduled = end
        sample = self.params if end >= len(self.tokens) else None
        tokens = self.tokens[start:end] if carry is None else [0]
        return Slice(tokens, start, self._pages_before(end), sample, carry)

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        parent = self.names[-1] if self.names else self.namespace
        unnamed = self.tokens[len(self.names) * self._page_size :]
        self.names += page_names(parent, unnamed, self._page_size)
        if self.params and token in self.params.end_tokens:
            return "stop"
        return None if self.tokens_left else "length"

    def progress(self) -> Progress:
        # A partly filled page is safe to read only once nothing more will be written to it.
        whole = self.computed == len(self.tokens)
        end = self.computed if whole else self.computed // self._page_size * self._page_size
        queued = self.meter.trace().queue_ms / 1e3
        return Progress(end, tuple(self._pages_before(end)), self.meter.cached, queued)

    def _pages_before(self, end: int) -> list[int]:
        return self.pages[: -(-end // self._page_size)]
