"""What is sent and when, as plain values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A request for each turn, sent with the earlier turns and their replies."""

    turns: tuple[str, ...]
    tokens: int  # of each reply: exactly, or with a schema at most
    system: str | None = None
    schema: Json | None = None


@dataclass(frozen=True)
class Clients:
    """A closed loop: each client takes the next conversation when its last one ends."""

    count: int
    conversations: list[Conversation]
    delay_s: float = 0


@dataclass(frozen=True)
class Arrivals:
    """An open loop: each conversation starts at its second, however slow the server is."""

    timed: Iterable[tuple[float, Conversation]]


@dataclass(frozen=True)
class Load:
    name: str
    requests: int  # in a round
    make: Callable[[str], list[Clients] | Arrivals]  # The same seed makes the same requests.
