"""The interface through which a sequence gets pages from somewhere else."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from splitserve.engine.scheduling.sequence import Sequence
from splitserve.request import Score, Scoring, Source

TIERS = Source("the tiers", cached_tokens=sys.maxsize)
"""This worker's own host memory and storage. How much they have is found out by loading it."""


@dataclass(eq=False)
class Fill:
    """An order for the keys and values of `tokens`, from the page boundary `start` on."""

    source: Source
    namespace: bytes
    tokens: tuple[int, ...]
    start: int
    scoring: Scoring | None
    sequence: Sequence
    # The fill's own references, to the pages that it has reserved and not yet delivered.
    undelivered: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Delivery:
    """The tokens before `end` have arrived, and the source has confirmed that they are valid."""

    end: int
    queue_seconds: float  # spent in the source's queue since the last delivery
    transfer_seconds: float
    scores: tuple[Score, ...] = ()  # those that were ordered, at this delivery's positions
    tier_tokens: Mapping[str, int] = field(default_factory=dict)  # loaded here, or by the source


class Filler(Protocol):
    """Carries out fills. Its methods run on the engine's thread and must not block.

    For each fill it calls `Filling.reserve`, then `Filling.deliver` for each chunk. It always
    calls `Filling.end`, once, when it will no longer write the fill's pages.
    """

    def start(self, fill: Fill) -> None: ...

    def cancel(self, fill: Fill) -> None: ...
