"""Matches stop regexes against text as it grows.

This runs on the event loop, so the CPU time that it may take is limited.
"""

import time
from collections.abc import Sequence

import regex

from splitserve.gateway.schema.base import invalid

# A choice starts with the full budget of CPU time. Each token earns a little of it back.
_BUDGET_SECONDS = 0.1
_SECONDS_PER_TOKEN = 0.0005
_SEARCH_TIMEOUT_SECONDS = 0.5  # for a single search, which the budget cannot interrupt


class StopRegexMatcher:
    """The stop regexes of one choice. The request fails if they use up their time budget."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._patterns = [regex.compile(source) for source in sources]
        self._text = ""  # All of it is kept, since a pattern may look behind.
        self._seconds_left = _BUDGET_SECONDS

    def scan(
        self, new_text: str, num_held: int, *, may_stop: bool
    ) -> tuple[list[tuple[int, int]], int]:
        """Add a token's text, and search the part that has not been sent to the client.

        Return each pattern's first match as (end, start), and the earliest position where more text
        could complete a match. Positions count from the first of the `num_held` characters that
        were held back before `new_text`. If `may_stop` is false, complete matches are ignored.
        """
        offset = len(self._text) - num_held
        self._text += new_text
        self._seconds_left = min(_BUDGET_SECONDS, self._seconds_left + _SECONDS_PER_TOKEN)
        matches = []
        partial_start = len(self._text)
        for pattern in self._patterns:
            position = offset
            while match := self._search(pattern, position, partial=False):
                if position >= len(self._text):
                    break
                if may_stop and match[0]:
                    matches.append((match.end() - offset, match.start() - offset))
                    break
                position = max(match.end(), position + 1)
            if partial_match := self._search(pattern, position, partial=True):
                partial_start = min(partial_start, partial_match.start())
        return matches, partial_start - offset

    def _search(
        self, pattern: "regex.Pattern[str]", position: int, *, partial: bool
    ) -> "regex.Match[str] | None":
        started_at = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return pattern.search(
                self._text, position, partial=partial, timeout=_SEARCH_TIMEOUT_SECONDS
            )
        except TimeoutError:
            raise invalid("stop_regex", "takes too long to match") from None
        finally:
            self._seconds_left -= time.thread_time() - started_at
