"""Fuzzes a stored page's record: only the very record of a page is decoded as that page.

An input is a byte that says whether to add the right checksum, and the record.
"""

import xxhash

from splitserve.transfer.tiers.record import DamagedError, RecordFormat

NAMESPACE = b"n" * 16
PAGE_HASH = b"h" * 16
FORMAT = RecordFormat({"weights": "w"}, page_bytes=32)
_RECORD = FORMAT.encode(NAMESPACE, PAGE_HASH, bytes(range(32)))
WORDS = [b"SSKVPAGE", b"\xff" * 8, NAMESPACE, PAGE_HASH]
SEEDS = [b"\0" + _RECORD, b"\1" + _RECORD[:-16]]


def with_checksum(body):
    return body + xxhash.xxh3_128_digest(body)


def check(data):
    record = with_checksum(data[1:]) if data and data[0] & 1 else data[1:]
    content = record[-16 - FORMAT.page_bytes : -16]
    is_valid = len(content) == FORMAT.page_bytes
    is_valid = is_valid and record == FORMAT.encode(NAMESPACE, PAGE_HASH, content)
    try:
        decoded = FORMAT.decode(NAMESPACE, PAGE_HASH, record)
    except DamagedError:
        assert not is_valid
    else:
        assert is_valid and decoded == content
