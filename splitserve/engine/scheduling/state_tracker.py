"""Gives sequences their state pages, and keeps snapshots of them for other sequences.

A sequence has a second page table, `state_table`, in which most entries are empty. To go on from a
position it needs the state pages of the last `reach` tokens, and it lets go of the earlier ones.
Recurrent layers and sliding windows differ only in their `StateRule`.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from splitserve.common.arithmetic import ceil_div
from splitserve.common.snapshots import deepest_snapshot
from splitserve.engine.scheduling.fill import Delivery, Fill
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.engine.scheduling.slice import new_page_table
from splitserve.engine.scheduling.snapshot_plan import guessed_snapshots, planned_snapshots
from splitserve.engine.scheduling.state_pool import Account, StatePool
from splitserve.engine.scheduling.states import Defer, States

# Admission leaves this share of the pool unpromised, for chunks, drafts, snapshots and growth.
UNPROMISED_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class StateRule:
    """What the layers of a state pool need."""

    page_size: int
    reach: int  # how many tokens before a position they need the state pages of
    is_dense: bool  # whether every page of a slice needs a state page, and not only the last
    max_draft_tokens: int | None = None
    has_two_way_tiles: bool = False  # If so, a slice must be able to hold any one tile.

    @property
    def snapshot_pages(self) -> int:
        return ceil_div(self.reach, self.page_size)

    @property
    def max_quota(self) -> int:
        """The state pages that a sequence cannot do without: a snapshot, and the page after it."""
        return self.snapshot_pages + 1

    def quota(self, sequence: Sequence, num_pages: int) -> int:
        """Return the state pages that a sequence of so many pages is promised."""
        tiles = sequence.images if self.has_two_way_tiles else ()
        num_tile_tokens = max((span.num_tokens for span in tiles), default=0)
        return min(num_pages, self.max_quota + ceil_div(num_tile_tokens, self.page_size))

    def needed_at(self, position: int) -> range:
        """Return the indices of the pages whose state pages are needed to go on from a position."""
        first_page = max(0, position - self.reach) // self.page_size
        return range(first_page, ceil_div(position, self.page_size))


@dataclass(eq=False)
class _Holder(Account):
    """What is known of an admitted sequence."""

    num_known_pages: int = 0  # its full pages at admission. The later ones come from decoding.
    guesses: set[int] = field(default_factory=set)
    first_held: int = 0  # Its state table is empty before this index.
    lent: dict[int, int] | None = None


class StateTracker(States):
    """The `States` of a model that has a state pool."""

    def __init__(self, rule: StateRule, pool: StatePool) -> None:
        super().__init__()
        self.pool = pool
        self.snapshot_pages = rule.snapshot_pages
        self._rule = rule
        self._page_size = rule.page_size
        self._holders: dict[Sequence, _Holder] = {}
        self._producers: dict[bytes, Sequence] = {}  # by the last page before a planned snapshot
        self._reserved: dict[Fill, tuple[Account, dict[int, int]]] = {}

    def num_resumable_pages(self, page_hashes: list[bytes], num_matched: int) -> int:
        return deepest_snapshot(
            num_matched, self.snapshot_pages, lambda index: bool(self.pool.find(page_hashes[index]))
        )

    def producer(self, page_hash: bytes) -> Sequence | None:
        return self._producers.get(page_hash)

    def note_waiting(self, sequence: Sequence, producer: Sequence) -> None:
        ours = sequence.cacheable_hashes
        theirs = producer.page_hashes
        indices = range(min(len(ours), len(theirs)))
        num_shared = bisect_left(indices, True, key=lambda index: ours[index] != theirs[index])
        self.want_snapshots(producer, [num_shared])

    def want_snapshots(self, sequence: Sequence, places: Iterable[int]) -> None:
        if not self.pool.reuse:
            return
        valid = {place for place in places if 0 < place <= len(sequence.prefix_hashes)}
        sequence.snapshot_places |= valid
        if sequence in self._holders:
            # A fill brings its state pages last, so for it no place has passed yet.
            num_passed = sequence.num_scheduled_tokens // self._page_size
            for place in valid:
                if place > num_passed or not sequence.state_table:
                    self._producers.setdefault(sequence.page_hashes[place - 1], sequence)

    def fits(self, sequence: Sequence, num_pages: int, *, leaves_room: bool = False) -> bool:
        holder = self._holders.get(sequence)
        num_more = self._rule.quota(sequence, num_pages) - (holder.num_claimed if holder else 0)
        room = int(UNPROMISED_SHARE * self.pool.capacity) if leaves_room else 0
        return num_more <= 0 or num_more + room <= self.pool.num_unclaimed

    def admit(self, sequence: Sequence, num_matched_pages: int, *, will_fill: bool) -> None:
        holder = _Holder(num_known_pages=len(sequence.page_hashes))
        self._holders[sequence] = holder
        num_pages = ceil_div(len(sequence.tokens), self._page_size)
        self.pool.set_quota(holder, self._rule.quota(sequence, num_pages))
        if not will_fill:
            needed = self._rule.needed_at(sequence.num_computed_tokens)
            pages = self._published(sequence, needed)
            self.pool.hold(holder, pages.values())
            self._install(sequence, pages)
            self._publish(sequence, pages, is_planned=True)
        if self.pool.reuse:
            holder.guesses = guessed_snapshots(sequence, self._page_size)
        plan = planned_snapshots(sequence, self._page_size, num_matched_pages)
        self.want_snapshots(sequence, plan | sequence.snapshot_places)
        self._stop_producing(sequence, sequence.num_matched_tokens // self._page_size)

    def grow(self, sequence: Sequence) -> None:
        quota = self._rule.quota(sequence, len(sequence.page_table))
        self.pool.set_quota(self._holders[sequence], quota)

    def remove(self, sequence: Sequence, defer: Defer) -> None:
        self._keep_snapshot(sequence, sequence.num_computed_tokens // self._page_size)
        self._stop_producing(sequence, len(sequence.page_hashes))
        holder = self._holders.pop(sequence)
        self.pool.set_quota(holder, 0)
        pages = [*filter(None, sequence.state_table), *(holder.lent or {}).values()]
        defer(partial(self.pool.release, holder, pages))
        sequence.state_table = new_page_table()

    def ready_to_decode(self, sequences: list[Sequence]) -> list[Sequence]:
        return [
            sequence
            for sequence in sequences
            if self._ensure(sequence, sequence.num_scheduled_tokens // self._page_size)
        ]

    def prepare(self, sequence: Sequence, num_tokens: int, *, is_draft: bool = False) -> int:
        rule = self._rule
        if is_draft:
            num_tokens = min(num_tokens, rule.max_draft_tokens or num_tokens)
        if not num_tokens:
            return 0
        start = sequence.num_scheduled_tokens
        indices = range(start // self._page_size, ceil_div(start + num_tokens, self._page_size))
        wanted: Iterable[int] = indices
        if not (rule.is_dense or is_draft):  # A draft may be accepted as far as any of its pages.
            planned = {place - 1 for place in sequence.snapshot_places if place - 1 in indices}
            begun = {indices[0]} if start % self._page_size else set()
            wanted = sorted({*begun, *planned, indices[-1]})
        end = start
        for index in wanted:
            if not self._ensure(sequence, index):
                break
            end = min(start + num_tokens, (index + 1) * self._page_size)
        for place in self._holders[sequence].guesses:
            if start < place * self._page_size < end and self.pool.num_unclaimed > 0:
                self._ensure(sequence, place - 1)
        return end - start

    def advance(self, sequence: Sequence, first_page: int, defer: Defer) -> None:
        holder = self._holders[sequence]
        end_page = sequence.num_published_pages
        # A recurrence leaves a snapshot at every page that it decodes. They would flood the cache.
        end_kept = end_page if self._rule.is_dense else min(end_page, holder.num_known_pages)
        self._publish(sequence, _held(sequence, range(first_page, end_kept)), is_planned=False)
        for place in sequence.snapshot_places:
            if first_page < place <= end_page:
                self._keep_snapshot(sequence, place)
        self._stop_producing(sequence, end_page)

        first_needed = self._rule.needed_at(end_page * self._page_size).start
        passed = _held(sequence, range(holder.first_held, first_needed))
        holder.first_held = max(holder.first_held, first_needed)
        for index in passed:
            sequence.state_table[index] = 0
        defer(partial(self.pool.release, holder, passed.values()))

    def lend(self, sequence: Sequence) -> dict[int, int]:
        holder = self._holders[sequence]
        own = _held(sequence, range(holder.first_held, len(sequence.state_table)))
        if holder.lent is None:
            holder.lent = {}
            for place in sorted(sequence.snapshot_places, reverse=True):
                needed = self._rule.needed_at(place * self._page_size)
                others = [index for index in needed if not (index in own or index in holder.lent)]
                pages = self._published(sequence, others)
                if len(others) == len(pages) <= self.pool.num_unclaimed:
                    self.pool.hold(holder, pages.values())
                    holder.lent |= pages
            sequence.is_foreign |= any(map(self.pool.is_foreign, holder.lent.values()))
        return holder.lent | own

    def reserve(self, fill: Fill, end: int, offered: Iterable[int]) -> dict[int, int] | None:
        sequence = fill.sequence
        holder = self._holders[sequence]
        num_full_pages = end // self._page_size
        needed = self._rule.needed_at(end)
        kept = self._published(sequence, range(needed.start, num_full_pages))
        missing = [index for index in needed if index not in kept]
        offered = set(offered)
        if not offered.issuperset(missing):
            return None
        self.pool.hold(holder, kept.values())
        fresh = {index: self.pool.allocate(holder) for index in missing}
        num_resumable = sequence.num_matched_tokens // self._page_size
        for index in sorted(offered, reverse=True):
            is_wanted = self.pool.reuse and num_resumable <= index < needed.start
            if is_wanted and self.pool.can_give(holder) and not self._published(sequence, [index]):
                fresh[index] = self.pool.allocate(holder)
        self._reserved[fill] = holder, kept | fresh
        return fresh

    def accept(self, fill: Fill, delivery: Delivery) -> int:
        end = delivery.state_end
        if not end:
            return 0
        sequence = fill.sequence
        account, pages = self._reserved.pop(fill)
        full = {index: page for index, page in pages.items() if index < end // self._page_size}
        self._publish(sequence, full, is_planned=True)
        if end == len(fill.tokens):
            first_kept = self._rule.needed_at(end - end % self._page_size).start
            kept = {index: pages.pop(index) for index in list(pages) if index >= first_kept}
            self._install(sequence, kept)
            self._stop_producing(sequence, end // self._page_size)
        self.pool.release(account, pages.values())
        return end

    def end_fill(self, fill: Fill) -> None:
        if fill in self._reserved:
            account, pages = self._reserved.pop(fill)
            self.pool.release(account, pages.values())

    def _published(self, sequence: Sequence, indices: Iterable[int]) -> dict[int, int]:
        """Return the cache's state pages for some pages of a sequence, by index."""
        found = {index: self.pool.find(sequence.page_hashes[index]) for index in indices}
        return {index: page for index, page in found.items() if page}

    def _install(self, sequence: Sequence, pages: dict[int, int]) -> None:
        """Make a sequence's state table from pages that it holds."""
        indices = range(max(pages, default=-1) + 1)
        sequence.state_table = new_page_table(pages.get(index, 0) for index in indices)
        sequence.is_foreign |= any(map(self.pool.is_foreign, pages.values()))
        self._holders[sequence].first_held = min(pages, default=0)

    def _ensure(self, sequence: Sequence, index: int) -> bool:
        """Give a sequence a state page at an index if it can have one. Return whether it has."""
        table = sequence.state_table
        table.extend([0] * (index + 1 - len(table)))
        if not table[index] and self.pool.can_give(self._holders[sequence]):
            table[index] = self.pool.allocate(self._holders[sequence])
        return bool(table[index])

    def _keep_snapshot(self, sequence: Sequence, place: int) -> None:
        needed = self._rule.needed_at(place * self._page_size)
        pages = _held(sequence, needed)
        if len(pages) == len(needed):
            self._publish(sequence, pages, is_planned=True)

    def _publish(self, sequence: Sequence, pages: dict[int, int], *, is_planned: bool) -> None:
        page_hashes = [sequence.page_hashes[index] for index in sorted(pages)]
        for page_hash, (_, page) in zip(page_hashes, sorted(pages.items()), strict=True):
            self.pool.publish(
                page, page_hash, is_planned=is_planned, is_foreign=sequence.is_foreign
            )
        if is_planned and pages and self.on_snapshot:
            self.on_snapshot(sequence.namespace, page_hashes)

    def _stop_producing(self, sequence: Sequence, num_pages: int) -> None:
        """Let others stop waiting for a sequence's snapshots within its first pages."""
        for place in sequence.snapshot_places:
            if place <= num_pages and self.producer(sequence.page_hashes[place - 1]) is sequence:
                del self._producers[sequence.page_hashes[place - 1]]


def _held(sequence: Sequence, indices: range) -> dict[int, int]:
    """Return a sequence's own state pages among some of its pages, by index."""
    pages = sequence.state_table[indices.start : indices.stop]
    return {index: page for index, page in enumerate(pages, indices.start) if page}
