"""Finds long runs of one kind of character, the only places where a tokenizer sees far.

Elsewhere, the steps before a tokenizer's model look at a few characters at a time. But one end of a
run can change the other: a regex looks past spaces for a newline, or past capitals for a small
letter, an added token strips the spaces beside it, and a normalizer sorts combining marks.
"""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from splitserve.gateway.budget import checkpoint

_SPACES = r"[^\S\r\n]"
_CAPITALS = r"[\p{Lu}\p{Lt}]"
_KINDS = _SPACES, _CAPITALS, r"\s", r"[\r\n/]", r"\p{N}", r"\p{M}", r"[\p{Lm}\p{Lo}\p{M}]"
_FORWARD = {kind: regex.compile(f"{kind}*") for kind in _KINDS}
_BACKWARD = {kind: regex.compile(f"{kind}*", regex.REVERSE) for kind in _KINDS}
_SCAN_CHARACTERS = 1 << 15


class Run(NamedTuple):
    """Where a run lies in the text."""

    start: int
    end: int


class Runs:
    """The runs in one text. Asked from left to right, it scans each only once."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._latest = dict.fromkeys(_KINDS, Run(0, 0))

    def covering(self, start: int, end: int) -> Iterator[Run]:
        """Yield the runs that include all of `text[start:end]`."""
        for kind in _KINDS:
            if run := self._find(kind, start, end):
                yield run

    def lookahead(self, position: int, length: int) -> str:
        """Return what follows the run of spaces or capitals that reaches a position, if any."""
        for kind in (_SPACES, _CAPITALS):
            if run := self._find(kind, position - 1, position):
                return self._text[run.end : run.end + length]
        return ""

    def sample(self, run: Run, length: int) -> tuple[str, str, str]:
        """Return a short stand-in for a run, as its head, its middle and its tail.

        The head and the tail have `length` characters. The middle has one of each character that
        lies between them, and then the same again, so that any two come in both orders.
        """
        text = self._text
        head = text[run.start : min(run.end, run.start + length)]
        tail = text[max(run.start, run.end - length) : run.end]
        repeats = length // len(head) + 1
        middle: dict[str, str] = {}
        for start in range(run.start + length, run.end - length, _SCAN_CHARACTERS):
            checkpoint()
            end = min(start + _SCAN_CHARACTERS, run.end - length)
            for character in dict.fromkeys(text[start:end]):
                # The letters of a run are all alike, and there can be 100,000 different ones.
                middle.setdefault("" if character.isalpha() else character, character)
        return (head * repeats)[:length], "".join(middle.values()) * 2, (tail * repeats)[-length:]

    def _find(self, kind: str, start: int, end: int) -> Run | None:
        run = self._latest[kind]
        if run.start <= start and end <= run.end:
            return run
        if not _FORWARD[kind].fullmatch(self._text, start, end):
            return None
        before = _BACKWARD[kind].match(self._text, 0, start, concurrent=True)
        after = _FORWARD[kind].match(self._text, end, concurrent=True)
        assert before is not None and after is not None  # They match the empty text.
        self._latest[kind] = Run(before.start(), after.end())
        return self._latest[kind]
