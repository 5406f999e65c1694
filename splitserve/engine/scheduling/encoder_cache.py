"""The vision tower's outputs by tile, and how far they let a prompt be computed.

An image's last rows share a page with the text after them. So every new question on an image needs
some of these outputs again, even if all the image's whole pages are cached.
"""

from collections.abc import Container
from typing import Any

from splitserve.engine.scheduling.sequence import Sequence
from splitserve.request import ImageSpan


class EncoderCache:
    """A cache of bounded size that evicts the least recently used. For most models it is empty."""

    def __init__(self, capacity_tokens: int = 0, *, is_two_way: bool = False) -> None:
        self.is_two_way = is_two_way  # A tile's rows see each other, so no slice may end in one.
        self.is_awaited = False  # whether a prompt is waiting for a tile to be encoded
        self._capacity_tokens = capacity_tokens
        self._outputs: dict[bytes, Any] = {}  # Each has a row for each token. The oldest is first.
        self._changes: dict[bytes, bool] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._outputs

    def tile_keys(self) -> list[bytes]:
        """Return the keys of all the tiles. Any thread may call this."""
        return list(self._outputs)

    def use(self, key: bytes) -> Any:
        """Return a tile's outputs, which then count as the most recently used."""
        self._outputs[key] = self._outputs.pop(key)
        return self._outputs[key]

    def make_room(self, num_tokens: int, pinned: Container[bytes]) -> bool:
        """Evict tiles that are not pinned until a new one fits, and return whether it does.

        A tile that is larger than the whole cache fits if it is alone.
        """
        sizes = {key: len(output) for key, output in self._outputs.items()}
        num_pinned = sum(size for key, size in sizes.items() if key in pinned)
        if num_pinned and num_pinned + num_tokens > self._capacity_tokens:
            return False
        num_excess = sum(sizes.values()) + num_tokens - self._capacity_tokens
        for key, size in sizes.items():
            if num_excess > 0 and key not in pinned:
                self._evict(key)
                num_excess -= size
        return True

    def add(self, key: bytes, output: Any) -> None:
        """Keep the outputs of a tile that there is room for."""
        self._outputs[key] = output
        self._changes[key] = True

    def flush(self, pinned: Container[bytes]) -> None:
        """Evict every tile that is not pinned."""
        for key in [key for key in self._outputs if key not in pinned]:
            self._evict(key)

    def take_changes(self) -> dict[bytes, bool]:
        """Return whether each tile that has come or gone since the last call is cached now."""
        changes = self._changes
        self._changes = {}
        return changes

    def missing(self, sequence: Sequence, start: int) -> list[ImageSpan]:
        """Return the tiles that must be encoded before a sequence is computed from `start` on."""
        return [span for span in sequence.images if span.end > start and span.key not in self]

    def fit(self, sequence: Sequence, num_tokens: int, *, may_grow: bool) -> int:
        """Return how many of a prompt's next tokens a slice can have, if it is offered so many.

        It stops before a tile that is not encoded. A two-way tile that it would end in is left for
        the next slice, or with `may_grow` is taken whole if the slice begins with it.
        """
        start = sequence.num_scheduled_tokens
        end = start + num_tokens
        for span in sequence.images:
            if span.end <= start or span.start >= end:
                continue
            is_cut = self.is_two_way and end < span.end
            if span.key not in self or (is_cut and (span.start > start or not may_grow)):
                return max(0, span.start - start)
            if is_cut and num_tokens:
                return span.end - start
        return num_tokens

    def _evict(self, key: bytes) -> None:
        del self._outputs[key]
        self._changes[key] = False
