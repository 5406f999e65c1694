"""Identifies a page by its content: a hash chained over a namespace and all tokens up to its end.

Stored pages are filed under these hashes, so the way in which they are computed must not change.
"""

import hashlib
import json
import struct
from array import array
from collections.abc import Sequence

from splitserve.request import ImageSpan

_SPAN_PLACE = struct.Struct("<III")


def namespace(cache_salt: str | None, adapter: str = "", tenant: str = "") -> bytes:
    """Return a request's namespace, the hash that its chain of page hashes starts from.

    Requests share pages only if their namespaces are equal. `adapter` is the digest of the LoRA
    adapter's content, or empty for the base model. `tenant` is given only if tenants are isolated.
    """
    fields = {"salt": cache_salt}
    if adapter:
        fields["adapter"] = adapter
    if tenant:
        fields["tenant"] = tenant
    return _hash(json.dumps(fields).encode())


def hash_pages(
    parent: bytes,
    tokens: Sequence[int],
    page_size: int,
    images: Sequence[ImageSpan] = (),
    first_position: int = 0,
) -> list[bytes]:
    """Return the hashes of the full pages in `tokens`, which begin at `first_position`.

    `parent` is the hash of the page before them, or the namespace at the start of a sequence. An
    image counts in the first page that it touches, so the pages before that stay shared.
    """
    spans_by_page: dict[int, bytes] = {}
    for span in images:
        index = (span.start - first_position) // page_size
        place = _SPAN_PLACE.pack(span.start, span.height, span.width)
        spans_by_page[index] = spans_by_page.get(index, b"") + _hash(span.key) + place
    page_hashes = []
    for index, end in enumerate(range(page_size, len(tokens) + 1, page_size)):
        token_bytes = array("I", tokens[end - page_size : end]).tobytes()
        parent = _hash(parent + token_bytes + spans_by_page.get(index, b""))
        page_hashes.append(parent)
    return page_hashes


def _hash(content: bytes) -> bytes:
    # Cryptographic, because a collision would hand one tenant's pages to another.
    return hashlib.blake2b(content, digest_size=16).digest()
