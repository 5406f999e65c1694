"""Parses a caller's JSON, and charges its request for the memory that the values take."""

import sys
from itertools import islice
from typing import Any, NamedTuple

import orjson

from splitserve.gateway import budget

_BYTES_PER_VALUE = 80  # a number or a short string, and its place in a list or an object
_BYTES_PER_CONTAINER = 250
_BYTES_PER_MODEL = 600  # the pydantic instance that an object may become
_MAX_BYTES_PER_CHARACTER = 4  # One emoji makes Python store a whole string this wide.
_VALUES_PER_CHECKPOINT = 4096


class JsonSize(NamedTuple):
    """Bounds on how many values a JSON text has. Characters inside strings count too."""

    num_commas: int
    num_brackets: int  # opening ones, of arrays and objects

    @classmethod
    def of(cls, text: bytes | bytearray) -> "JsonSize":
        """Count a text's characters, without parsing it."""
        return cls(num_commas=text.count(b","), num_brackets=text.count(b"[") + text.count(b"{"))


def load_json(text: bytes | bytearray, size: JsonSize) -> Any:
    """Parse JSON whose `size` the caller has checked. Raise `orjson.JSONDecodeError` if it is bad.

    The request is charged an upper bound while the text is parsed, and the real size after that.
    """
    budget.checkpoint()
    is_narrow = text.isascii() and b"\\u" not in text
    string_bytes = len(text) if is_narrow else len(text) * _MAX_BYTES_PER_CHARACTER
    value_bytes = size.num_commas * _BYTES_PER_VALUE + size.num_brackets * _BYTES_PER_CONTAINER
    parser_bytes = len(text)  # orjson works on a copy.
    with budget.holding(parser_bytes + string_bytes + value_bytes, "its JSON"):
        value = orjson.loads(text)
    budget.charge(_size_in_memory(value), "its JSON")
    return value


def _size_in_memory(value: object) -> int:
    """Return about how many bytes a decoded value takes, once it has been validated."""
    num_bytes = 0
    unvisited = [iter([value])]
    while unvisited:
        budget.checkpoint()
        members = list(islice(unvisited[-1], _VALUES_PER_CHECKPOINT))
        if len(members) < _VALUES_PER_CHECKPOINT:
            unvisited.pop()
        for member in members:
            num_bytes += sys.getsizeof(member)
            if isinstance(member, dict):
                num_bytes += _BYTES_PER_MODEL
                unvisited += [iter(member), iter(member.values())]
            elif isinstance(member, list):
                unvisited.append(iter(member))
    return num_bytes
