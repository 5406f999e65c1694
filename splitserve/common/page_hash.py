"""Pages are named by content: a hash chained over a namespace and every token up to their end."""

import hashlib
import json
from array import array
from collections.abc import Sequence


def namespace(cache_salt: str | None, adapter: str = "") -> bytes:
    """Requests share pages only within a namespace. `adapter` is a digest of its content."""
    fields = {"salt": cache_salt} | ({"adapter": adapter} if adapter else {})
    return _hash(json.dumps(fields).encode())


def hash_pages(parent: bytes, tokens: Sequence[int], page_size: int) -> list[bytes]:
    """The names of the full pages in `tokens`. `parent` is the page before, or the namespace."""
    names = []
    for end in range(page_size, len(tokens) + 1, page_size):
        parent = _hash(parent + array("I", tokens[end - page_size : end]).tobytes())
        names.append(parent)
    return names


def _hash(content: bytes) -> bytes:
    # Cryptographic, because a collision would hand one tenant's pages to another.
    return hashlib.blake2b(content, digest_size=16).digest()
