"""Bytes to text: whole characters only, and nothing that may turn out to be a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self._stops, self._keep_stop = [stop for stop in stops if stop], keep_stop
        self._by_first: dict[str, list[str]] = {}
        for stop in self._stops:
            self._by_first.setdefault(stop[0], []).append(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, data: bytes, *, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. After a stop string, `stopped` is set."""
        text = self._held + self._decoder.decode(data, final=last)
        if not self._stops:
            return text
        # The stop string that ends first wins, so the result is the same however text is cut.
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found and may_stop:
            self.stopped = True
            end, start = min(found)
            return text[: end if self._keep_stop else start]
        doubtful = (start for start in range(len(text)) if self._might_begin_a_stop(text, start))
        certain = len(text) if last else next(doubtful, len(text))
        self._held = text[certain:]
        return text[:certain]

    def _might_begin_a_stop(self, text: str, start: int) -> bool:
        return any(stop.startswith(text[start:]) for stop in self._by_first.get(text[start], ()))
