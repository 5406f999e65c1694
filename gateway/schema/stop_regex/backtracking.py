"""Runs the `regex` module's own engine. These functions are called only in a helper process.

Each returns its result and the CPU time of the matching, or raises TimeoutError after `seconds`.
"""

import sys
import time

import regex

from splitserve.gateway.schema.stop_regex.scan import Match, scan

_MAX_CACHED_BYTES = 32 << 20
_BYTES_PER_ENTRY = 2000  # beyond what a compiled pattern reports as its size
_FREE_COMPILE_SECONDS = 0.01


def matches_empty_text(source: str, seconds: float) -> tuple[bool, float]:
    """Find whether a pattern matches a text with no characters."""
    pattern = _cache.compile(source)
    started_at = time.process_time()
    match = pattern.fullmatch("", timeout=seconds)
    return match is not None, time.process_time() - started_at


def scan_text(
    source: str, text: str, position: int, may_stop: bool, seconds: float
) -> tuple[Match, float]:
    """Call `scan` on a text."""
    # A large pattern that keeps leaving the cache must not be compiled for free at each token.
    free_until = time.process_time() + _FREE_COMPILE_SECONDS
    pattern = _cache.compile(source)
    started_at = min(free_until, time.process_time())

    def search(start: int) -> Match:
        seconds_left = seconds - (time.process_time() - started_at)
        if seconds_left <= 0:
            raise TimeoutError
        if match := pattern.search(text, start, partial=True, timeout=seconds_left):
            return Match(start=match.start(), end=match.end(), is_partial=match.partial)
        return Match(start=len(text), end=len(text), is_partial=True)

    return scan(search, position, len(text), may_stop=may_stop), time.process_time() - started_at


class _PatternCache:
    """Compiled patterns, up to a number of bytes. The module's own cache counts only entries."""

    def __init__(self) -> None:
        self._patterns: dict[str, regex.Pattern[str]] = {}
        self._num_bytes = 0

    def compile(self, source: str) -> "regex.Pattern[str]":
        if source not in self._patterns:
            if self._num_bytes > _MAX_CACHED_BYTES:
                self._patterns.clear()
                self._num_bytes = 0
            regex.purge()  # It remembers each source, even if it does not cache the pattern.
            self._patterns[source] = regex.compile(source, cache_pattern=False)
            self._num_bytes += sys.getsizeof(self._patterns[source]) + _BYTES_PER_ENTRY
        return self._patterns[source]


_cache = _PatternCache()
