"""Measures a protobuf message on the wire, before it is parsed.

Two bytes can stand for an empty message, which takes hundreds once it is built. So the size of a
message says little about the memory that it will take.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from splitserve.errors import InvalidRequestError
from splitserve.gateway import budget
from splitserve.gateway.schema.base import MAX_TOKEN_IDS, invalid

# No list of messages or strings may be this long. The schema has the lower limit of each.
_MAX_ENTRIES = 32768
_MAX_FIELDS = 4_000_000  # on the wire, where a packed list is one
_PIECE_BYTES = 256 << 10

# The wire types of protobuf.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
_VARINT_CONTINUATIONS = bytes(range(0x80, 0x100))


@dataclass
class MessageSize:
    """What a message holds, at all depths."""

    num_fields: int = 0
    num_messages: int = 0
    num_packed_numbers: int = 0
    string_bytes: int = 0  # as Python will store the strings


def measure(data: bytes, descriptor: Descriptor) -> MessageSize:
    """Count what an encoded message holds. Raise `DecodeError` if it is malformed."""
    size = MessageSize()
    _measure(memoryview(data), descriptor, size, path="")
    return size


def split_between_fields(data: bytes) -> Iterator[memoryview]:
    """Yield parts of a message that has been measured. Merged in turn, they give the message.

    Parsing holds the GIL, so there is a checkpoint after each part.
    """
    view = memoryview(data)
    start = 0
    end = 0
    while len(data) - start > _PIECE_BYTES:
        budget.checkpoint()
        _, _, end = _read_field(view, end)
        if end - start >= _PIECE_BYTES:
            yield view[start:end]
            start = end
    yield view[start:]
    budget.checkpoint()


def _measure(data: memoryview, descriptor: Descriptor, size: MessageSize, path: str) -> None:
    """Add a message to `size`. No message of ours holds its own type, so the depth is bounded."""
    num_entries: Counter[int] = Counter()  # by field number
    num_numbers: Counter[int] = Counter()  # in packed lists
    position = 0
    while position < len(data):
        budget.checkpoint()
        size.num_fields += 1
        if size.num_fields > _MAX_FIELDS:
            raise InvalidRequestError(f"the request has more than {_MAX_FIELDS} fields")
        number, value, position = _read_field(data, position)
        field = descriptor.fields_by_number.get(number)
        if field is None or value is None:
            continue
        num_entries[number] += 1
        if num_entries[number] > _MAX_ENTRIES:
            raise invalid(path + field.name, f"has too many entries: over {_MAX_ENTRIES}")
        if field.message_type:
            size.num_messages += 1
            _measure(value, field.message_type, size, f"{path}{field.name}.")
        elif field.type == FieldDescriptor.TYPE_STRING:
            # In Python, one emoji makes every character of a string take four bytes.
            is_ascii = all(piece.isascii() for piece in _pieces(value))
            size.string_bytes += len(value) if is_ascii else 4 * len(value)
        else:
            count = sum(
                len(piece.translate(None, _VARINT_CONTINUATIONS)) for piece in _pieces(value)
            )
            size.num_packed_numbers += count
            num_numbers[number] += count
            if num_numbers[number] > MAX_TOKEN_IDS:
                raise invalid(path + field.name, f"there are more than {MAX_TOKEN_IDS}")


def _read_field(data: memoryview, position: int) -> tuple[int, memoryview | None, int]:
    """Read one field. Return its number, its bytes (None for a scalar), and where it ends."""
    tag, position = _read_varint(data, position)
    number, wire_type = divmod(tag, 8)
    value = None
    if wire_type == _VARINT:
        _, end = _read_varint(data, position)
    elif wire_type == _LENGTH_DELIMITED:
        length, position = _read_varint(data, position)
        end = position + length
        value = data[position:end]
    elif wire_type in _FIXED_WIDTHS:
        end = position + _FIXED_WIDTHS[wire_type]
    else:
        raise DecodeError(f"a field has the wire type {wire_type}")
    if end > len(data) or not 0 < number < 2**29:
        raise DecodeError("a field is cut off, or has no valid number")
    return number, value, end


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("a number is cut off, or too long")


def _pieces(data: memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), _PIECE_BYTES):
        budget.checkpoint()
        yield data[start : start + _PIECE_BYTES].tobytes()
