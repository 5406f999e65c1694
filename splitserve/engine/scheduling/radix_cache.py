"""The page allocator and prefix cache: which pages of the pool hold what, and who uses them.

A page's hash covers its whole prefix, so the radix tree needs no pointers. It is a dict from page
hashes to pages, in which a page's parent is the one with the previous hash of the prefix. Whoever
holds a published page holds its ancestors too, and releases them after it. A parent is therefore
never less recently used than its children, and the least recently used page is always a leaf.

Retained pages have an eviction queue of their own, which is used only when the other is empty.
A prefix is retained from its start, so the least recently used page is a leaf there too.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from splitserve.common.arithmetic import ceil_div


@dataclass(frozen=True)
class PageCounts:
    """How many pages are in each state. The first four add up to `total`."""

    free: int  # empty
    cached: int  # published and not in use, so they can be evicted
    held: int  # in use by a sequence, a step or a fill
    quarantined: int  # A transfer that timed out may still write them.
    total: int


class RadixCache:
    """Allocates pages by their number, counts references to them, and evicts in LRU order."""

    def __init__(
        self,
        pages: int,
        page_size: int,
        *,
        reuse: bool = True,
        on_discard: Callable[[int], object] = lambda page: None,
    ) -> None:
        """Manage a pool of `pages` pages, all free.

        Without `reuse` no page is published, so no prefix is cached. `on_discard` is called with
        each page whose content is dropped.
        """
        self.num_pages = pages
        self.page_size = page_size
        self._reuse = reuse
        self._on_discard = on_discard

        self._free_pages = list(reversed(range(pages)))
        self._ref_counts: dict[int, int] = {}  # only for the pages that are in use
        self._quarantined_pages: set[int] = set()
        self._discard_counts = [0] * pages
        # The two eviction queues are ordered sets of pages, the least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._evictable_retained: OrderedDict[int, None] = OrderedDict()

        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._foreign_pages: set[int] = set()
        self._retain_counts: Counter[bytes] = Counter()
        self._producers: dict[bytes, object] = {}  # who will publish each pending page
        self._changes: dict[bytes, bool] = {}

    # Queries.

    def counts(self) -> PageCounts:
        """Return how many pages are in each state."""
        num_quarantined = len(self._quarantined_pages)
        return PageCounts(
            free=len(self._free_pages),
            cached=len(self._evictable) + len(self._evictable_retained),
            held=len(self._ref_counts) - num_quarantined,
            quarantined=num_quarantined,
            total=self.num_pages,
        )

    @property
    def num_retained_pages(self) -> int:
        """How many page hashes are retained, including any whose page has been evicted."""
        return len(self._retain_counts)

    def page_hashes(self) -> list[bytes]:
        """Return the hashes of all the published pages."""
        return list(self._page_by_hash)

    def num_pages_for(self, num_tokens: int) -> int:
        """Return how many pages that many tokens take."""
        return ceil_div(num_tokens, self.page_size)

    def num_matched_pages(self, page_hashes: Sequence[bytes]) -> int:
        """Return how many of a sequence's first pages are in the cache."""
        # A page is present only if all before it are, so bisection finds the first that is not.
        return bisect_left(page_hashes, True, key=lambda hash_: hash_ not in self._page_by_hash)

    def match(self, page_hashes: Sequence[bytes]) -> list[int]:
        """Return the pages of the longest cached prefix. They stay evictable until `hold`."""
        matched_hashes = page_hashes[: self.num_matched_pages(page_hashes)]
        return [self._page_by_hash[page_hash] for page_hash in matched_hashes]

    def num_available_pages(self, after_holding: Iterable[int] = ()) -> int:
        """Return how many pages `allocate` could give, once those in `after_holding` are held."""
        num_newly_held = sum(page not in self._ref_counts for page in after_holding)
        return self.num_pages - len(self._ref_counts) - num_newly_held

    def locate(self, page_hash: bytes) -> tuple[int, int] | None:
        """Return the page with this hash and how often that page has been emptied, or None.

        Any thread may call it. A caller that copies the page without holding it calls this before
        and after the copy. If the two results are equal, the copy is intact.
        """
        page = self._page_by_hash.get(page_hash)
        if page is None:
            return None
        discard_count = self._discard_counts[page]
        if self._page_by_hash.get(page_hash) != page:
            return None  # The engine's thread evicted it between the two reads.
        return page, discard_count

    def is_foreign(self, page: int) -> bool:
        """Return whether a published page may differ from what this worker would compute.

        It may if it depends on keys and values from a worker of other parallel sizes. Any thread
        may call this between two calls of `locate`.
        """
        return page in self._foreign_pages

    def producer(self, page_hash: bytes) -> object | None:
        """Return whoever is computing or filling a pending page, or None."""
        return self._producers.get(page_hash)

    # Changes.

    def allocate(self, num_pages: int) -> list[int]:
        """Return empty pages, held for the caller. Evict cached pages if too few are free."""
        if num_pages > self.num_available_pages():
            raise ValueError(f"{num_pages} pages wanted, {self.num_available_pages()} available")
        while len(self._free_pages) < num_pages:
            self._evict()
        pages = [self._free_pages.pop() for _ in range(num_pages)]
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        """Add one reference to each page, which keeps it from being evicted."""
        for page in pages:
            self._evictable.pop(page, None)
            self._evictable_retained.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        """Drop one reference to each page. `pages` must be in page table order, parents first.

        A page with no references left becomes evictable if it is published, and free if not.
        """
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            page_hash = self._hash_by_page.get(page)
            if not page_hash:
                self._discard(page)
            elif page_hash in self._retain_counts:
                self._evictable_retained[page] = None
            else:
                self._evictable[page] = None

    def publish(self, page: int, page_hash: bytes, *, is_foreign: bool = False) -> int:
        """Enter a full page in the prefix cache, and return the page that now has this hash.

        If another page already has the hash, that page is returned, held for the caller. The caller
        must then release the page that it passed in.
        """
        if not self._reuse:
            return page
        self._producers.pop(page_hash, None)
        if is_foreign:  # This comes first, since another thread may find the page at once.
            self._foreign_pages.add(page)
        published_page = self._page_by_hash.setdefault(page_hash, page)
        self._hash_by_page[published_page] = page_hash
        if published_page == page:
            self._changes[page_hash] = True
        else:
            self.hold([published_page])
        return published_page

    def mark_pending(self, page_hashes: Iterable[bytes], producer: object) -> None:
        """Record who will publish these pages, so that others wait and do not compute them too."""
        if self._reuse:
            for page_hash in page_hashes:
                self._producers.setdefault(page_hash, producer)

    def unmark_pending(self, page_hashes: Iterable[bytes], producer: object) -> None:
        """Record that a producer will not publish these pages after all."""
        for page_hash in page_hashes:
            if self._producers.get(page_hash) is producer:
                del self._producers[page_hash]

    def retain(self, page_hashes: Iterable[bytes]) -> None:
        """Have these pages, which the caller holds, evicted last once they are released."""
        self._retain_counts.update(page_hashes)

    def end_retention(self, page_hashes: Sequence[bytes]) -> None:
        """Undo one `retain` of each page. `page_hashes` must list parents before children."""
        for page_hash in reversed(page_hashes):
            self._retain_counts[page_hash] -= 1
            if self._retain_counts[page_hash]:
                continue
            del self._retain_counts[page_hash]
            page = self._page_by_hash.get(page_hash)
            if page is not None and page in self._evictable_retained:
                del self._evictable_retained[page]
                self._evictable[page] = None

    def flush(self) -> int:
        """Evict every page that is not in use, and return how many there were."""
        num_cached = self.counts().cached
        for _ in range(num_cached):
            self._evict()
        return num_cached

    def quarantine(self, pages: Sequence[int]) -> None:
        """Keep pages from being reused, because a transfer that timed out may still write them."""
        self.hold(pages)
        self._quarantined_pages.update(pages)

    def end_quarantine(self, pages: Sequence[int]) -> None:
        """Release quarantined pages, once their transfer is known to have ended."""
        self._quarantined_pages.difference_update(pages)
        self.release(pages)

    def take_changes(self) -> dict[bytes, bool]:
        """Return the page hashes published (True) or evicted (False) since the last call."""
        changes = self._changes
        self._changes = {}
        return changes

    def _evict(self) -> None:
        """Evict the least recently used page, taking a retained one only if there is no other."""
        queue = self._evictable if self._evictable else self._evictable_retained
        page, _ = queue.popitem(last=False)
        page_hash = self._hash_by_page.pop(page)
        del self._page_by_hash[page_hash]
        self._changes[page_hash] = False
        self._discard(page)

    def _discard(self, page: int) -> None:
        self._discard_counts[page] += 1
        self._foreign_pages.discard(page)
        self._on_discard(page)
        self._free_pages.append(page)
