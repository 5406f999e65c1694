"""Matches a pattern in linear time, by following all of its alternatives at once (a Pike VM).

A thread is one way to have matched the text so far: a state, and the position at which it began.
Threads are kept in the order in which backtracking would try them, so the same match wins.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from splitserve.gateway import budget
from splitserve.gateway.schema.stop_regex.scan import Match

# A search that would read more old text than this again is not linear, and is better done in C.
_MAX_REREAD_CHARACTERS = 64


@dataclass(eq=False, slots=True, kw_only=True)
class State:
    """A state of an automaton. One with no successors is the end of a match."""

    # Whether a text has the right character at a position, or an assertion such as \b holds there.
    test: Callable[[str, int], object] | None = None
    reads_character: bool = False
    successors: list["State"] = field(default_factory=list)  # the preferred one first


_Threads: TypeAlias = dict[State, int]


class _Progress(NamedTuple):
    """How far a search has come without a match."""

    began_at: int
    position: int
    threads: _Threads


class Searcher:
    """Searches one growing text with an automaton, and goes on from where it last had to stop."""

    def __init__(self, initial_state: State) -> None:
        self._initial_state = initial_state
        self._progress = _Progress(began_at=0, position=0, threads={})

    def is_cheap(self, start: int, num_old_characters: int) -> bool:
        """Return whether a search from `start` would read little of the old text again."""
        return self._can_resume(start) or num_old_characters - start <= _MAX_REREAD_CHARACTERS

    def search(self, text: str, start: int) -> Match:
        """Return the first match from `start` on. The text must begin with all earlier ones."""
        position = start
        threads: _Threads = {}
        if self._can_resume(start):
            position = self._progress.position
            threads = self._progress.threads
        # More text may change what an assertion says at the end, and `$` before a final newline.
        settled_end = len(text) - text.endswith("\n")
        match = None
        while position <= len(text) and (threads or not match):
            budget.checkpoint()
            if not match:
                if position == settled_end:
                    self._progress = _Progress(began_at=start, position=position, threads=threads)
                threads = {**threads}
                threads.setdefault(self._initial_state, position)
            threads, match_start = _step(threads, text, position)
            if match_start is not None:
                match = Match(start=match_start, end=position, is_partial=False)
            position += 1
        partial_start = next(iter(threads.values()), len(text))
        return match or Match(start=partial_start, end=len(text), is_partial=True)

    def _can_resume(self, start: int) -> bool:
        began_at, position, threads = self._progress
        return began_at <= start <= next(iter(threads.values()), position)


def _step(threads: _Threads, text: str, position: int) -> tuple[_Threads, int | None]:
    """Move threads past one character. Return those that survive, and the start of any match.

    A match ends the threads that come after its own. At the end of the text, any character will do.
    """
    at_end = position == len(text)
    survivors: _Threads = {}
    visited = set()
    for first_state, start in threads.items():
        stack = [first_state]
        while stack:
            state = stack.pop()
            if state in visited:
                continue
            visited.add(state)
            if not state.successors:
                return survivors, start
            if (at_end and state.reads_character) or not state.test or state.test(text, position):
                if state.reads_character:
                    survivors.setdefault(state.successors[0], start)
                else:
                    stack += reversed(state.successors)
    return survivors, None
