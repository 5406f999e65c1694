"""Bytes to text: whole characters only, and nothing that may turn out to be a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def feed(self, data: bytes, *, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. After a stop string, `stopped` is set."""
        text = self._held + self._decoder.decode(data, final=last)
        # The stop string that ends first wins, so the result is the same however text is cut.
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found and may_stop:
            self.stopped = True
            return text[: min(found)[1]]
        certain = len(text) if last else min(self._possible_starts(text), default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def _possible_starts(self, text: str) -> list[int]:
        return [
            start
            for stop in self._stops
            for start in range(max(0, len(text) - len(stop) + 1), len(text))
            if text[start] == stop[0] and stop.startswith(text[start:])
        ]
