"""Regular expressions that end a text. They run on the event loop, so their cost is bounded."""

import math
import time
from collections.abc import Sequence

import regex

from splitserve.gateway.schema.base import invalid

_MAX_REPEATS = 10_000  # Compiling unrolls counted repeats.
_SPARE_SECONDS, _SECONDS_PER_TOKEN = 0.1, 0.0005


def check(source: str) -> str:
    # The repeats of one character or class add up. Those of anything else may be nested.
    single = sum(map(int, regex.findall(r"(?<=[\w\]])\{\s*(\d+)", source)))
    nested = map(int, regex.findall(r"(?<![\w\]])\{\s*(\d+)", source))
    if math.prod(max(1, count) for count in (single, *nested)) > _MAX_REPEATS:
        raise ValueError(f"its counted repeats multiply to more than {_MAX_REPEATS}")
    try:
        matches_nothing = regex.compile(source).fullmatch("", timeout=_SPARE_SECONDS)
    except (regex.error, ValueError, KeyError, RecursionError, TimeoutError) as error:
        raise ValueError(f"is not a usable regular expression: {error}") from error
    if matches_nothing:
        raise ValueError("matches the empty text")
    return source


class StopPatterns:
    def __init__(self, sources: Sequence[str]) -> None:
        self._patterns = [regex.compile(source) for source in sources]
        self._text, self._seconds_left = "", _SPARE_SECONDS

    def scan(self, new: str, held: int, *, may_stop: bool) -> tuple[list[tuple[int, int]], int]:
        """The end and start of each match, and where the text that may yet match begins.

        Places count from the first of the `held` characters, which are the last before `new`.
        """
        offset, self._text = len(self._text) - held, self._text + new
        self._seconds_left = min(_SPARE_SECONDS, self._seconds_left + _SECONDS_PER_TOKEN)
        found, doubtful = [], len(self._text)
        for pattern in self._patterns:
            at = offset
            while (whole := self._search(pattern, at, partial=False)) and at < len(self._text):
                if may_stop and whole[0]:
                    found.append((whole.end() - offset, whole.start() - offset))
                    break
                at = max(whole.end(), at + 1)
            if begun := self._search(pattern, at, partial=True):
                doubtful = min(doubtful, begun.start())
        return found, doubtful - offset

    def _search(
        self, pattern: "regex.Pattern[str]", at: int, *, partial: bool
    ) -> "regex.Match[str] | None":
        began = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return pattern.search(self._text, at, partial=partial, timeout=5 * _SPARE_SECONDS)
        except TimeoutError:
            raise invalid("stop_regex", "takes too long to match") from None
        finally:
            self._seconds_left -= time.thread_time() - began
