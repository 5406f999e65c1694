"""Finds where a pattern stops a text that is still growing."""

from collections.abc import Callable
from typing import NamedTuple


class Match(NamedTuple):
    """A pattern's first match in a text, or else the first partial one.

    A partial match reaches the end of the text, and more text could complete it.
    """

    start: int
    end: int
    is_partial: bool


def scan(search: Callable[[int], Match], position: int, length: int, *, may_stop: bool) -> Match:
    """Return the match that stops a text of this length, or else the partial match to hold back.

    `search` finds the first match from a position on. Empty matches are skipped, and so are all
    complete ones unless `may_stop` is true.
    """
    while True:
        match = search(min(position, length))
        if match.is_partial or position >= length:
            return match._replace(is_partial=True)
        if may_stop and match.end > match.start:
            return match
        position = max(match.end, position + 1)
