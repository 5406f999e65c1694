"""The stored form of a page. docs/tiered-cache.md describes it, and later versions must read it."""

import hashlib
import json
import struct
from collections.abc import Mapping

import xxhash

VERSION = 1
_MAGIC = b"SSKVPAGE"
# The magic, the version, the fingerprint's size, the content's size, the namespace and the name.
_HEAD = struct.Struct("<8sIIQ16s16s")
_CHECKSUM_BYTES = 16


class DamagedError(Exception):
    pass


class Records:
    """Of the pages that have one fingerprint."""

    def __init__(self, fingerprint: Mapping[str, str], page_bytes: int) -> None:
        self._fingerprint = json.dumps(fingerprint, sort_keys=True, separators=(",", ":")).encode()
        self._prefix = hashlib.sha256(self._fingerprint).hexdigest()[:16]
        self.page_bytes = page_bytes

    def key(self, name: bytes) -> str:
        return f"{name.hex()}-{self._prefix}"

    def encode(self, namespace: bytes, name: bytes, content: bytes | memoryview) -> bytes:
        checksum = xxhash.xxh3_128(head := self._head(namespace, name))
        checksum.update(content)
        return b"".join((head, content, checksum.digest()))

    def decode(self, namespace: bytes, name: bytes, record: bytes) -> memoryview:
        head, body = self._head(namespace, name), memoryview(record)[:-_CHECKSUM_BYTES]
        if xxhash.xxh3_128_digest(body) != record[-_CHECKSUM_BYTES:]:
            raise DamagedError("its checksum is wrong")
        if not record.startswith(head) or len(body) != len(head) + self.page_bytes:
            raise DamagedError("it has another version, fingerprint, namespace or name")
        return body[len(head) :]

    def _head(self, namespace: bytes, name: bytes) -> bytes:
        sizes = len(self._fingerprint), self.page_bytes
        return _HEAD.pack(_MAGIC, VERSION, *sizes, namespace, name) + self._fingerprint
