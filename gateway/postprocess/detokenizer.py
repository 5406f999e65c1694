"""Bytes to text: whole characters only, and nothing that may turn out to be a stop string."""

import codecs
from collections.abc import Sequence

from splitserve.gateway.schema.stop_regex import StopPatterns


class Detokenizer:
    def __init__(
        self, stops: Sequence[str], patterns: Sequence[str] = (), *, keep_stop: bool = False
    ) -> None:
        self._stops, self._keep_stop = [stop for stop in stops if stop], keep_stop
        self._patterns = StopPatterns(patterns) if patterns else None
        self._by_first: dict[str, list[str]] = {}
        for stop in self._stops:
            self._by_first.setdefault(stop[0], []).append(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.matched: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def feed(self, data: bytes, *, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain."""
        new = self._decoder.decode(data, final=last)
        if not self._stops and not self._patterns:
            return new
        text, held = self._held + new, len(self._held)
        found: list[tuple[int, int]] = []
        sure = len(text)
        if self._patterns:
            found, sure = self._patterns.scan(new, held, may_stop=may_stop)
        # The stop string that ends first wins, so the result is the same however text is cut.
        found += [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, held - len(stop) + 1))) >= 0
        ]
        if found and may_stop:
            end, start = min(found)
            self.matched = text[start:end]
            return text[: end if self._keep_stop else start]
        doubtful = (start for start in range(sure) if self._might_begin_a_stop(text, start))
        certain = len(text) if last else next(doubtful, sure)
        self._held = text[certain:]
        return text[:certain]

    def _might_begin_a_stop(self, text: str, start: int) -> bool:
        return any(stop.startswith(text[start:]) for stop in self._by_first.get(text[start], ()))
