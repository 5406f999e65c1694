"""Orders a batch, so that each prefix is reused while it is still in the cache."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from splitserve.request import shared_length


def for_reuse(rows: Sequence[Mapping[str, Any]]) -> list[int]:
    """Return the rows' indices, ordered so that rows with long values in common are neighbours.

    Each row holds the arguments of one run. Where an argument goes in the prompt is not known
    before the program runs. The argument whose values share the most text has the most to gain from
    the prefix cache, so it is the first sort key.
    """
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [[_text(row.get(name)) for row in rows] for name in names]
    columns.sort(key=_shared_characters, reverse=True)
    return sorted(range(len(rows)), key=lambda index: [column[index] for column in columns])


def _text(value: object) -> str:
    return value if isinstance(value, str) else repr(value)


def _shared_characters(column: list[str]) -> int:
    """Sort the values, and add up the lengths of the prefixes that neighbours share."""
    return sum(shared_length(*pair) for pair in pairwise(sorted(column)))
