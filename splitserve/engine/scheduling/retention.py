"""Which pages each running program will come back for, within bounds of time and size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.request import Retention

_MAX_SECONDS = 600.0
_MAX_PROGRAMS = 1024
_SHARE_OF_POOL = 2  # With more, programs that wait could keep everyone else's prefixes out.


@dataclass
class _Program:
    expires: float = 0
    page_hashes: dict[bytes, None] = field(default_factory=dict)  # parents before their children


class Retainer:
    def __init__(self, cache: RadixCache) -> None:
        self._cache, self._most_pages = cache, cache.total // _SHARE_OF_POOL
        self._programs: dict[str, _Program] = {}  # the longest silent first
        self._next_expiry = math.inf

    def keep(self, hint: Retention, chain: Sequence[bytes], now: float) -> None:
        """Add a chain that the caller holds. Other programs make way, and then its older chains."""
        program = self._programs[hint.program] = self._programs.pop(hint.program, _Program())
        program.expires = now + min(hint.seconds, _MAX_SECONDS)
        self._next_expiry = min(self._next_expiry, program.expires)
        new = [name for name in chain[: self._most_pages] if name not in program.page_hashes]
        program.page_hashes |= dict.fromkeys(new)
        self._cache.retain(new)
        while self._cache.retained > self._most_pages or len(self._programs) > _MAX_PROGRAMS:
            self.release(next(iter(self._programs)))
            if not self._programs:
                self.keep(hint, chain, now)

    def release(self, name: str) -> None:
        if program := self._programs.pop(name, None):
            self._cache.end_retention(list(program.page_hashes))

    def expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        for name in [name for name, each in self._programs.items() if each.expires <= now]:
            self.release(name)
        expiries = (program.expires for program in self._programs.values())
        self._next_expiry = min(expiries, default=math.inf)
