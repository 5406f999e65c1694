"""Reads text that is still arriving.

A method that may need more text is a generator, which yields until that text has come. So a parser
is plain sequential code with `yield from`, and its result cannot depend on how the text was cut.
"""

import sys
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Parse: TypeAlias = Generator[None, None, T]  # a step that may wait for text, and then returns a T
Sink: TypeAlias = Callable[[str], None]  # receives consumed text, piece by piece

WHITESPACE = " \t\r\n"


class Scanner:
    """A position in a growing text. Its owner appends to `text`, and sets `ended` at the end."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def peek(self) -> Parse[str]:
        """Return the next character without consuming it, or "" at the end of the text."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def accept(self, *literals: str) -> Parse[str]:
        """Consume and return the literal that comes next, or return "" if none does.

        No literal may be a prefix of another.
        """
        while True:
            for literal in literals:
                if self.text.startswith(literal, self.position):
                    self.position += len(literal)
                    return literal
            rest = self.text[self.position :]
            if self.ended or not any(literal.startswith(rest) for literal in literals):
                return ""
            yield

    def skip(self, characters: str, max_count: int = sys.maxsize) -> Parse[None]:
        """Consume any of these characters that come next, up to `max_count` of them."""
        for _ in range(max_count):
            character = yield from self.peek()
            if not character or character not in characters:
                return
            self.position += 1

    def read_rest(self, sink: Sink) -> Parse[None]:
        """Send all the remaining text to the sink, as it arrives."""
        while (yield from self.peek()):
            self._consume_to(len(self.text), sink)

    def read_until(self, marker: str, sink: Sink) -> Parse[bool]:
        """Send the text before a marker to the sink, and return whether the marker came.

        The marker and the whitespace just before it are not consumed. If no marker comes, all the
        remaining text is.
        """
        while True:
            marker_start = self.text.find(marker, self.position)
            if marker_start < 0 and self.ended:
                self._consume_to(len(self.text), sink)
                return False
            end = marker_start if marker_start >= 0 else self._partial_marker_start(marker)
            before_marker = self.text[self.position : end].rstrip(WHITESPACE)
            self._consume_to(self.position + len(before_marker), sink)
            if marker_start >= 0:
                return True
            yield

    def read_through(self, marker: str) -> str:
        """Consume and return the text up to the end of a marker that `read_until` has found."""
        start = self.position
        self.position = self.text.index(marker, start) + len(marker)
        return self.text[start : self.position]

    def read_json_value(self, sink: Sink) -> Parse[bool]:
        """Send one JSON value to the sink, and return whether it ended before the text did.

        The value is not validated: only its quotes and brackets are followed.
        """
        depth = 0
        in_string = False
        escaped = False
        end = self.position
        while True:
            if end == len(self.text):
                self._consume_to(end, sink)
                if not (yield from self.peek()):
                    return False
            character = self.text[end]
            end += 1
            if escaped:
                escaped = False
            elif in_string:
                escaped = character == "\\"
                in_string = character != '"'
            elif not depth and character in ",]}":  # A number or a word has ended before this.
                self._consume_to(end - 1, sink)
                return True
            elif character == '"':
                in_string = True
            elif character in "[{":
                depth += 1
            elif character in "]}":
                depth -= 1
            if not depth and not in_string and character in '"]}':
                self._consume_to(end, sink)
                return True

    def _partial_marker_start(self, marker: str) -> int:
        """Return where an incomplete marker begins at the end of the text, or else its length."""
        earliest = max(self.position, len(self.text) - len(marker))
        for start in range(earliest, len(self.text)):
            if marker.startswith(self.text[start:]):
                return start
        return len(self.text)

    def _consume_to(self, end: int, sink: Sink) -> None:
        if end > self.position:
            sink(self.text[self.position : end])
        self.position = end
