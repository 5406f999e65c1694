"""Reads text that is still arriving.

Each method is a generator, which yields when it cannot decide without more text. So a parser is
plain sequential code, and its result cannot depend on how the text was cut.
"""

import sys
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

WHITESPACE = " \t\r\n"


class Scanner:
    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self, *literals: str) -> Reading[str]:
        """Pass the one that comes next, if any. None may begin another."""
        while True:
            for literal in literals:
                if self.text.startswith(literal, self.at):
                    self.at += len(literal)
                    return literal
            rest = self.text[self.at :]
            if self.ended or not any(literal.startswith(rest) for literal in literals):
                return ""
            yield

    def skip(self, characters: str, most: int = sys.maxsize) -> Reading[None]:
        while most and (character := (yield from self.peek())) and character in characters:
            self.at, most = self.at + 1, most - 1

    def rest(self, sink: Sink) -> Reading[None]:
        while (yield from self.peek()):
            self._pass_to(len(self.text), sink)

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Pass what comes before a marker and the whitespace that leads to it, or all the rest."""
        while True:
            found = self.text.find(marker, self.at)
            if found < 0 and self.ended:
                self._pass_to(len(self.text), sink)
                return False
            end = found if found >= 0 else self._possible_start(marker)
            self._pass_to(self.at + len(self.text[self.at : end].rstrip(WHITESPACE)), sink)
            if found >= 0:
                return True
            yield

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Pass one value, as far as its quotes and brackets show. False if the text ends first."""
        depth, in_string, escaped, end = 0, False, False, self.at
        while True:
            if end == len(self.text):
                self._pass_to(end, sink)
                if not (yield from self.peek()):
                    return False
            character, end = self.text[end], end + 1
            if in_string:
                in_string, escaped = escaped or character != '"', not escaped and character == "\\"
            elif not depth and character in ",]}":
                self._pass_to(end - 1, sink)
                return True
            else:
                in_string = character == '"'
                depth += (character in "[{") - (character in "]}")
            if not depth and not in_string and character in '"]}':
                self._pass_to(end, sink)
                return True

    def _possible_start(self, marker: str) -> int:
        starts = range(max(self.at, len(self.text) - len(marker)), len(self.text) + 1)
        return next(start for start in starts if marker.startswith(self.text[start:]))

    def _pass_to(self, end: int, sink: Sink) -> None:
        if end > self.at:
            sink(self.text[self.at : end])
        self.at = end
