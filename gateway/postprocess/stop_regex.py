"""Matches a choice's stop regexes against its text as it grows.

This may take long or wait for a helper process, so it belongs in `budget.run_in_thread`.
"""

from collections.abc import Sequence
from functools import partial

from splitserve.gateway import budget
from splitserve.gateway.schema.base import invalid
from splitserve.gateway.schema.stop_regex import backtracking
from splitserve.gateway.schema.stop_regex.automaton import Searcher
from splitserve.gateway.schema.stop_regex.compiler import StopRegex, current_compiler
from splitserve.gateway.schema.stop_regex.scan import Match, scan

_BYTES_PER_SEARCHER = 400
_BYTES_PER_THREAD = 50  # A searcher has at most one for each state.


class StopRegexMatcher:
    """The stop regexes of one choice."""

    def __init__(self, sources: Sequence[str]) -> None:
        compiler = current_compiler()
        self._sandbox = compiler.sandbox
        self._patterns = [compiler.compile(source) for source in sources]
        self._searchers = [_make_searcher(pattern) for pattern in self._patterns]
        self._text = ""  # All of it is kept, since a pattern may look behind.

    def scan(
        self, new_text: str, num_held: int, *, may_stop: bool
    ) -> tuple[list[tuple[int, int]], int]:
        """Add a token's text, and search the part that has not been sent to the client.

        Return each pattern's first match as (end, start), and the earliest position where more text
        could complete a match. Positions count from the first of the `num_held` characters that
        were held back before `new_text`. If `may_stop` is false, complete matches are ignored.
        """
        old_length = len(self._text)
        offset = old_length - num_held
        text = self._text = self._text + new_text
        self._sandbox.count_token()
        matches = []
        partial_start = len(text)
        for pattern, searcher in zip(self._patterns, self._searchers, strict=True):
            if searcher and searcher.is_cheap(offset, old_length):
                match = scan(partial(searcher.search, text), offset, len(text), may_stop=may_stop)
            else:
                match = self._scan_in_sandbox(pattern, offset, may_stop=may_stop)
            if match.is_partial:
                partial_start = min(partial_start, match.start)
            else:
                matches.append((match.end - offset, match.start - offset))
        return matches, partial_start - offset

    def _scan_in_sandbox(self, pattern: StopRegex, position: int, *, may_stop: bool) -> Match:
        args = pattern.source, self._text, position, may_stop
        try:
            return self._sandbox.run(backtracking.scan_text, *args, size=pattern.size)
        except ValueError as error:
            raise invalid("stop_regex", str(error)) from None


def _make_searcher(pattern: StopRegex) -> Searcher | None:
    if not pattern.automaton:
        return None
    num_bytes = _BYTES_PER_SEARCHER + _BYTES_PER_THREAD * pattern.automaton.num_states
    budget.charge(num_bytes, "its stop regexes")
    return Searcher(pattern.automaton.initial_state)
