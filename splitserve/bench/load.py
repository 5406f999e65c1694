"""Describes which requests a benchmark sends and when, as plain values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A series of user messages. Each is one request, which repeats the conversation so far."""

    turns: tuple[str, ...]
    max_tokens: int  # Each reply must have exactly this many, unless a schema ends it sooner.
    system: str | None = None
    schema: Json | None = None


@dataclass(frozen=True)
class Clients:
    """A closed loop, in which each client takes the next conversation when its last one ends."""

    count: int
    conversations: list[Conversation]
    delay_s: float = 0  # from the start of the round


@dataclass(frozen=True)
class Arrivals:
    """An open loop, in which each conversation starts on schedule, however slow the server is."""

    timed: Iterable[tuple[float, Conversation]]  # with the second of the round at which it starts


@dataclass(frozen=True)
class Load:
    """A named workload, which makes the requests for each round of a benchmark.

    Given the same seed, `make` returns the same requests.
    """

    name: str
    num_requests: int  # in one round
    make: Callable[[str], list[Clients] | Arrivals]
