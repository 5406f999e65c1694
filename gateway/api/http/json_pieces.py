"""Encodes a reply's JSON a part at a time, as its tokens come.

So no single step takes long, nothing is encoded twice, and a reply that is still growing takes
about as much memory as its text will.
"""

from collections.abc import Sequence
from typing import TypeAlias

import orjson

from splitserve.gateway import budget

Pieces: TypeAlias = Sequence[bytes | bytearray]  # encoded text, which is the pieces in order

_CHARACTERS_PER_STEP = 1 << 18
_HOLE = b"\0"  # It never occurs in encoded JSON.


class _EncodedValue:
    """The inside of a JSON array or string. Its request is charged for it while it lives."""

    delimiters: bytes

    def __init__(self) -> None:
        self._account = budget.current_account()
        self.data = bytearray()

    def __bool__(self) -> bool:
        return bool(self.data)

    def __del__(self) -> None:
        self._account.refund(len(self.data))

    def _append(self, data: bytes) -> None:
        self._account.charge(len(data), "its reply")
        self.data += data


class JsonArray(_EncodedValue):
    """An array that is kept encoded, and can grow."""

    delimiters = b"[]"

    def extend(self, items: Sequence[object]) -> None:
        """Add items at the end."""
        if items:
            separator = b"," if self.data else b""
            self._append(separator + orjson.dumps(items)[1:-1])


class JsonString(_EncodedValue):
    """A string that is kept encoded, and can grow."""

    delimiters = b'""'

    def append(self, text: str) -> None:
        """Add text at the end."""
        for start in range(0, len(text), _CHARACTERS_PER_STEP):
            self._append(orjson.dumps(text[start : start + _CHARACTERS_PER_STEP])[1:-1])
            budget.checkpoint()


def encode(value: object) -> Pieces:
    """Encode JSON that may hold a `JsonArray` or a `JsonString` anywhere, without copying those.

    The pieces are valid until one of those grows.
    """
    parts: list[_EncodedValue] = []

    def leave_hole(part: _EncodedValue) -> orjson.Fragment:
        parts.append(part)
        return orjson.Fragment(part.delimiters[:1] + _HOLE + part.delimiters[1:])

    first, *others = orjson.dumps(value, default=leave_hole).split(_HOLE)
    pieces: list[bytes | bytearray] = [first]
    for part, following in zip(parts, others, strict=True):
        pieces += [part.data, following]
    return pieces
