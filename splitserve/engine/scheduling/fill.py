"""The interface for fills, through which a sequence gets pages that it does not compute here.

A fill fetches them from another worker or from the tiers. One that fails is only a cache miss.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from splitserve.engine.scheduling.sequence import Sequence
from splitserve.request import Score, Scoring, Source

TIERS = Source("the tiers", cached_tokens=sys.maxsize)
"""This worker's host memory and storage, as a source of pages.

It claims to have every token, because only a load shows which pages the tiers really have.
"""


@dataclass(eq=False)
class Fill:
    """A request to a source for the keys and values of `tokens[start:]`."""

    source: Source
    namespace: bytes
    tokens: tuple[int, ...]
    start: int  # always at a page boundary
    scoring: Scoring | None  # the prompt logprobs that the source is to send too
    sequence: Sequence
    # The pages that are reserved and not yet delivered. The fill has its own reference to each,
    # so that they are not reused while it may write them, even if its sequence ends.
    undelivered_pages: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Delivery:
    """A chunk of a fill that has arrived, and that its source kept unchanged while it was read."""

    end: int  # The tokens before this position are now in the pool.
    queue_seconds: float  # spent in the source's queue since the last delivery
    transfer_seconds: float
    scores: tuple[Score, ...] = ()  # the prompt logprobs at this chunk's positions
    # How many tokens were loaded from each tier, here or by the source.
    tier_tokens: Mapping[str, int] = field(default_factory=dict)
    is_foreign: bool = False  # The pages may differ from what this worker would compute.
    # If the reserved state pages have arrived, the position that they are for.
    state_end: int = 0
    encode_seconds: float = 0  # spent in the source's vision tower since the last delivery


class Filler(Protocol):
    """Carries out fills. Its methods run on the engine's thread and must not block.

    For each fill it calls `FillHandler.reserve`, then `FillHandler.deliver` for each chunk. A chunk
    with state pages needs `FillHandler.reserve_states` first. It always calls `FillHandler.end`,
    once, when it will no longer write the fill's pages.
    """

    def start(self, fill: Fill) -> None:
        """Begin to fetch a fill's pages."""

    def cancel(self, fill: Fill) -> None:
        """Stop a fill as soon as that is safe, because its sequence no longer needs it."""
