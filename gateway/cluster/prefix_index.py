"""Records which workers hold which pages, and finds how much of a prompt each worker has."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence


class PrefixIndex:
    """A map from a page hash to a bit mask of the workers that hold the page.

    A page's hash covers all the tokens before it, so a worker that holds a page of a prompt is
    taken to hold the earlier ones too. A lookup is therefore a few binary searches, however many
    workers there are.
    """

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}

    def add(self, worker_bit: int, page_hashes: Iterable[bytes]) -> None:
        """Record that a worker holds these pages."""
        holders = self._holders
        for page_hash in page_hashes:
            holders[page_hash] = holders.get(page_hash, 0) | worker_bit

    def remove(self, worker_bit: int, page_hashes: Iterable[bytes]) -> None:
        """Record that a worker does not hold these pages."""
        holders = self._holders
        for page_hash in page_hashes:
            if remaining := holders.pop(page_hash, 0) & ~worker_bit:
                holders[page_hash] = remaining

    def holders(self, page_hash: bytes) -> int:
        """Return the mask of the workers that hold a page."""
        return self._holders.get(page_hash, 0)

    def matches(self, worker_mask: int, page_hashes: Sequence[bytes]) -> Iterator[tuple[int, int]]:
        """Group the workers in a mask by how many of a prompt's leading pages they hold.

        Yield each number of pages with the mask of its workers, the shortest match first.
        """
        holders = self._holders
        num_pages = 0
        while worker_mask:

            def any_worker_lacks(page_hash: bytes, mask: int = worker_mask) -> bool:
                return holders.get(page_hash, 0) & mask != mask

            num_pages = bisect_left(page_hashes, True, lo=num_pages, key=any_worker_lacks)
            longer_mask = 0  # the workers that also hold the next page
            if num_pages < len(page_hashes):
                longer_mask = worker_mask & holders.get(page_hashes[num_pages], 0)
            yield num_pages, worker_mask & ~longer_mask
            worker_mask = longer_mask
