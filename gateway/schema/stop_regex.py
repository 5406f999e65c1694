"""Checks a stop regex before it is accepted. `postprocess/stop_regex.py` matches it."""

import math

import regex

_MAX_REPEATS = 10_000  # Compiling unrolls counted repeats, such as a{100}.
_TIMEOUT_SECONDS = 0.1
# Each captures the count of a repeat: of one character or class, and of anything else.
_SIMPLE_REPEAT = r"(?<=[\w\]])\{\s*(\d+)"
_GROUP_REPEAT = r"(?<![\w\]])\{\s*(\d+)"


def check_stop_regex(source: str) -> str:
    """Return the regex. Raise ValueError if it is invalid, too costly or matches empty text."""
    if _max_unrolled_repeats(source) > _MAX_REPEATS:
        raise ValueError(f"its counted repeats multiply to more than {_MAX_REPEATS}")
    try:
        matches_empty = regex.compile(source).fullmatch("", timeout=_TIMEOUT_SECONDS)
    except (regex.error, ValueError, KeyError, RecursionError, TimeoutError) as error:
        raise ValueError(f"is not a usable regular expression: {error}") from error
    if matches_empty:
        raise ValueError("matches the empty text")
    return source


def _max_unrolled_repeats(source: str) -> int:
    """Return an upper bound on the copies that compiling makes for repeats such as `a{100}`.

    The counts on single characters and classes are added. Those on groups are multiplied, since
    groups may be nested.
    """
    num_simple = sum(map(int, regex.findall(_SIMPLE_REPEAT, source)))
    group_counts = map(int, regex.findall(_GROUP_REPEAT, source))
    return math.prod(max(1, count) for count in (num_simple, *group_counts))
