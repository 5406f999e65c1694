"""Decodes a choice's bytes to text, and ends the text at a stop string or a stop regex."""

import bisect
import codecs
from collections.abc import Sequence

from splitserve.gateway.postprocess.stop_regex import StopRegexMatcher


class Detokenizer:
    """An incremental detokenizer for one choice.

    It releases only whole characters, and holds back any text that may turn out to begin a stop.
    """

    def __init__(
        self,
        stop_strings: Sequence[str],
        stop_regexes: Sequence[str] = (),
        *,
        keep_stop: bool = False,
    ) -> None:
        self._stop_strings = sorted(filter(None, stop_strings))
        self._first_characters = "".join([stop[0] for stop in self._stop_strings])
        self._max_stop_length = max(map(len, self._stop_strings), default=0)
        self._regex_matcher = StopRegexMatcher(stop_regexes) if stop_regexes else None
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held_text = ""
        self.matched_stop: str | None = None

    @property
    def stopped(self) -> bool:
        """Return whether a stop string or a stop regex has matched."""
        return self.matched_stop is not None

    def feed(self, data: bytes, *, last: bool, may_stop: bool = True) -> str:
        """Add one token's bytes, match the stops, and return the text that is safe to send.

        `last` marks the final token, and releases any text that was held back. If `may_stop` is
        false, as it is until `min_tokens` is reached, a match is treated as ordinary text.
        """
        new_text = self._decoder.decode(data, final=last)
        if not self._stop_strings and not self._regex_matcher:
            return new_text
        text = self._held_text + new_text
        num_held = len(self._held_text)

        matches: list[tuple[int, int]] = []  # the end and the start of each, in `text`
        safe_end = len(text)
        if self._regex_matcher:
            matches, safe_end = self._regex_matcher.scan(new_text, num_held, may_stop=may_stop)
        for stop in self._stop_strings:
            # Only a match that ends in the new text is new.
            start = text.find(stop, max(0, num_held - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches and may_stop:
            # The match that ends first wins, so the result is the same however the text is cut.
            end, start = min(matches)
            self.matched_stop = text[start:end]
            return text[:end] if self._keep_stop else text[:start]

        safe_end = len(text) if last else self._partial_stop_start(text, safe_end)
        self._held_text = text[safe_end:]
        return text[:safe_end]

    def _partial_stop_start(self, text: str, limit: int) -> int:
        """Return where an incomplete stop string begins at the end of the text, up to `limit`.

        If none begins before `limit`, return `limit`.
        """
        stops = self._stop_strings
        for start in range(max(0, len(text) - self._max_stop_length), limit):
            if text[start] in self._first_characters:
                tail = text[start:]
                # If any stop begins with the tail, the next one in sorted order does.
                index = bisect.bisect_left(stops, tail)
                if index < len(stops) and stops[index].startswith(tail):
                    return start
        return limit
