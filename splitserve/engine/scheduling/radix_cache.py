"""The radix cache: which pages of the pool hold what, and who is using them.

A page's name covers its whole prefix, so the radix tree needs no links. It is a dict from names
to pages, in which a page's parent is the previous name in the chain. Whoever holds a named page
holds its ancestors too, and releases them after it. A parent is therefore never less recently
used than its children, and the least recently used page is always a leaf.

Retained pages have a queue of their own, which is evicted last. Chains are retained from their
start, so the same holds there.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class PageCounts:
    free: int
    cached: int  # named, unused, and evictable
    held: int
    quarantined: int  # a transfer that timed out may still write them
    total: int


class RadixCache:
    def __init__(
        self,
        pages: int,
        page_size: int,
        *,
        reuse: bool = True,
        on_discard: Callable[[int], object] = lambda page: None,
    ) -> None:
        """Without `reuse` no page gets a name. `on_discard` sees each page that is emptied."""
        self.total, self.page_size = pages, page_size
        self._reuse, self._on_discard = reuse, on_discard
        self._free = list(reversed(range(pages)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached_last: OrderedDict[int, None] = OrderedDict()  # likewise, if retained
        self._retainers: Counter[bytes] = Counter()
        self._references: dict[int, int] = {}
        self._quarantined: set[int] = set()
        self._page_named: dict[bytes, int] = {}
        self._name_of: dict[int, bytes] = {}
        self._pending: dict[bytes, object] = {}
        self._times_emptied = [0] * pages
        self._changes: dict[bytes, bool] = {}

    # These change nothing.

    def counts(self) -> PageCounts:
        quarantined = len(self._quarantined)
        held = len(self._references) - quarantined
        cached = len(self._cached) + len(self._cached_last)
        return PageCounts(len(self._free), cached, held, quarantined, self.total)

    @property
    def retained(self) -> int:
        return len(self._retainers)

    def page_hashes(self) -> list[bytes]:
        return list(self._page_named)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def depth(self, page_hashes: Sequence[bytes]) -> int:
        """How many pages of a chain are present."""
        return bisect_left(page_hashes, True, key=lambda name: name not in self._page_named)

    def match(self, page_hashes: Sequence[bytes]) -> list[int]:
        """The pages of the longest prefix that is present."""
        return [self._page_named[name] for name in page_hashes[: self.depth(page_hashes)]]

    def available(self, after_holding: Iterable[int] = ()) -> int:
        """How many pages `allocate` can give."""
        taken = sum(page not in self._references for page in after_holding)
        return self.total - len(self._references) - taken

    def locate(self, name: bytes) -> tuple[int, int] | None:
        """A page, and how often it has been emptied. Any thread may ask.

        If the answer is the same before and after a copy of the page, the copy is whole.
        """
        if (page := self._page_named.get(name)) is None:
            return None
        times = self._times_emptied[page]
        return (page, times) if self._page_named.get(name) == page else None

    def producer(self, name: bytes) -> object | None:
        """Who is computing or filling a page that is not present yet."""
        return self._pending.get(name)

    # These change the cache.

    def allocate(self, count: int) -> list[int]:
        """Hold unnamed pages, evicting as needed."""
        if count > self.available():
            raise ValueError(f"{count} pages wanted, {self.available()} available")
        while len(self._free) < count:
            self._evict()
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._cached_last.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        """Drop one reference to each page. They come in the order of their chain."""
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            del self._references[page]
            if name := self._name_of.get(page):
                (self._cached_last if name in self._retainers else self._cached)[page] = None
            else:
                self._discard(page)

    def publish(self, page: int, name: bytes) -> int:
        """Name a complete page, and return the page that has the name.

        If another page got there first, that one is held for the caller, who must drop its own.
        """
        if not self._reuse:
            return page
        self._pending.pop(name, None)
        named = self._page_named.setdefault(name, page)
        self._name_of[named] = name
        if named == page:
            self._changes[name] = True
        else:
            self.hold([named])
        return named

    def promise(self, page_hashes: Iterable[bytes], producer: object) -> None:
        """Mark pages as pending, so that others wait for them instead of making them again."""
        if self._reuse:
            for name in page_hashes:
                self._pending.setdefault(name, producer)

    def withdraw(self, page_hashes: Iterable[bytes], producer: object) -> None:
        for name in page_hashes:
            if self._pending.get(name) is producer:
                del self._pending[name]

    def retain(self, page_hashes: Iterable[bytes]) -> None:
        """Have these pages, which the caller holds, evicted last once they are released."""
        self._retainers.update(page_hashes)

    def end_retention(self, page_hashes: Sequence[bytes]) -> None:
        """Parents come before their children."""
        for name in reversed(page_hashes):
            self._retainers[name] -= 1
            if self._retainers[name]:
                continue
            del self._retainers[name]
            if name in self._page_named and (page := self._page_named[name]) in self._cached_last:
                self._cached[page] = self._cached_last.pop(page)

    def flush(self) -> int:
        """Evict every page that is not in use, and return how many there were."""
        count = self.counts().cached
        for _ in range(count):
            self._evict()
        return count

    def quarantine(self, pages: Sequence[int]) -> None:
        self.hold(pages)
        self._quarantined.update(pages)

    def end_quarantine(self, pages: Sequence[int]) -> None:
        self._quarantined.difference_update(pages)
        self.release(pages)

    def take_changes(self) -> dict[bytes, bool]:
        """The names that have come (True) or gone since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _evict(self) -> None:
        page, _ = (self._cached or self._cached_last).popitem(last=False)
        name = self._name_of.pop(page)
        del self._page_named[name]
        self._changes[name] = False
        self._discard(page)

    def _discard(self, page: int) -> None:
        self._times_emptied[page] += 1
        self._on_discard(page)
        self._free.append(page)
