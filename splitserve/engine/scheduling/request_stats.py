"""Keeps the accounts behind a request's trace."""

from collections import Counter
from typing import Literal, TypeAlias

from splitserve.request import Trace

Phase: TypeAlias = Literal["queue", "prefill", "transfer", "decode"]


class RequestStats:
    """Every moment of a request belongs to one phase, and every prompt token is counted once."""

    def __init__(self, prompt_length: int, now: float) -> None:
        self._prompt_length = self._first_miss = prompt_length
        self._counted = self.cached = self.transferred = self.drafted = self.accepted = 0
        self.tier_tokens: Counter[str] = Counter()
        self._seconds: dict[Phase, float] = {"queue": 0, "prefill": 0, "transfer": 0, "decode": 0}
        self._phase: Phase = "queue"
        self._since = now

    def enter(self, phase: Phase, now: float) -> None:
        self._seconds[self._phase] += max(0, now - self._since)
        self._phase, self._since = phase, max(now, self._since)

    def charge(self, phase: Phase, seconds: float) -> None:
        """Give the start of the present stretch to another phase, as a peer reports it."""
        self._seconds[phase] += seconds
        self._since += seconds

    def note_miss(self, position: int) -> None:
        """A source computes the tokens from here on for us. A retry that finds them is no hit."""
        self._first_miss = min(self._first_miss, position)

    def cover(self, end: int, cached_end: int) -> int:
        """The tokens before `end` have their keys and values, from a cache up to `cached_end`.

        Tokens covered again after a preemption keep their first account. Returns how many are new.
        """
        end = min(end, self._prompt_length)
        self.cached += max(0, min(end, cached_end, self._first_miss) - self._counted)
        new = max(0, end - self._counted)
        self._counted += new
        return new

    def trace(self) -> Trace:
        queue, prefill, transfer, decode = (round(s * 1e6) / 1e3 for s in self._seconds.values())
        tokens = self.cached, self._counted - self.cached, self.transferred
        host = min(
            self.tier_tokens["host"], self.cached
        )  # A preemption may have loaded some twice.
        tiers = host, min(self.tier_tokens["storage"], self.cached - host)
        return Trace(*tokens, queue, prefill, transfer, decode, self.drafted, self.accepted, *tiers)
