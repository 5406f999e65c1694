"""Chooses among workers, by weighing the prefix that each has cached against its load.

`Router.rank` makes the choice. A worker's cost, in tokens, is

    its load - _MISS_WEIGHT * the prompt's tokens that it has cached

and an image's token that it would have to encode counts as several that it has not cached.

The router has no clock and does no input or output, so a simulation can drive it.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.common.snapshots import deepest_snapshot, state_key
from splitserve.gateway.cluster.prefix_index import PrefixIndex
from splitserve.request import ImageSpan

# How many tokens of load one cached token is worth. A token that is recomputed also evicts another,
# and delays the requests behind it. In benchmarks/routing.py a weight of 4 loses 8% of the cache
# hits and this one loses 2%. A larger one gains little.
_MISS_WEIGHT = 16
_ENCODING_WEIGHT = 4  # A tower runs 4 to 16 patches for each token.
# The load, in tokens, that a running sequence counts for besides its prompt. It is larger on a
# decode worker, where the sequence stays until all its output is generated.
_TOKENS_PER_SEQUENCE = {"prefill": 256, "decode": 2048}

# The columns of the load table, all in tokens.
_LOCAL_LOAD = 0  # from this gateway's requests
_REMOTE_LOAD = 1  # the rest of what the worker last reported, which is from other gateways
_TOTAL_ASSIGNED = 2  # all that this gateway has ever sent it, which breaks ties
_NUM_COLUMNS = 3
_INITIAL_SLOTS = 8  # A multiple of 8, so that a mask of the slots is whole bytes.


@dataclass(eq=False, kw_only=True)
class _WorkerState:
    """What the router knows of one worker."""

    slot: int  # its row in the load table, and its bit in a mask
    tokens_per_sequence: int
    load: NDArray[np.int64]  # a view of its row
    snapshot_pages: int  # how many state pages make a snapshot, or 0 if its model needs none
    # The pages that it has reported, and the keys of its state pages and of its encoded tiles.
    cached: set[bytes] = field(default_factory=set)
    # The pages that it will have once our requests have run, with the number of such requests.
    expected: Counter[bytes] = field(default_factory=Counter)
    # The expected pages of requests that ended before its last update, and since. They count until
    # the second update after the end, by when the worker has surely reported those that it kept.
    ended_earlier: list[Sequence[bytes]] = field(default_factory=list)
    ended_lately: list[Sequence[bytes]] = field(default_factory=list)
    # By the last page of a prefix: how many new pages were sent here because it has that prefix.
    num_attracted_pages: Counter[bytes] = field(default_factory=Counter)

    @property
    def bit(self) -> int:
        return 1 << self.slot

    def num_resumable_pages(self, page_hashes: Sequence[bytes], num_matched: int) -> int:
        """Return how many of a prompt's matched pages would save this worker their computing."""
        if not self.snapshot_pages:
            return num_matched

        def has_state_page(index: int) -> bool:
            key = state_key(page_hashes[index])
            return key in self.cached or key in self.expected or page_hashes[index] in self.expected

        return deepest_snapshot(num_matched, self.snapshot_pages, has_state_page)


class Placement(NamedTuple):
    """A worker that was chosen for a prompt, and how much of the prompt it has cached."""

    address: str
    num_pages: int  # the prompt's leading pages that the worker has, or is expected to have


class Booking:
    """The load that one request puts on a worker, from `Router.book` until it is closed."""

    def __init__(
        self,
        worker: _WorkerState,
        *,
        expected_pages: Sequence[bytes],
        num_uncached_tokens: int,
        num_sequences: int,
    ) -> None:
        self._worker = worker
        self._expected_pages = expected_pages
        self._prompt_load = num_uncached_tokens
        self._sequence_load = num_sequences * worker.tokens_per_sequence
        worker.load[_LOCAL_LOAD] += self._prompt_load + self._sequence_load
        worker.load[_TOTAL_ASSIGNED] += self._prompt_load + self._sequence_load

    def finish_prompt(self) -> None:
        """Stop counting the prompt's uncached tokens as load. Further calls do nothing."""
        if self._prompt_load:
            self._worker.load[_LOCAL_LOAD] -= self._prompt_load
            self._prompt_load = 0

    def close(self) -> None:
        """Take the whole request off the worker's load."""
        self._worker.load[_LOCAL_LOAD] -= self._prompt_load + self._sequence_load
        self._worker.ended_lately.append(self._expected_pages)


class Router:
    """A cache-aware router.

    It knows each worker's pages and load from the worker's reports (`update`), and from the
    requests that this gateway has sent there (`book`).
    """

    def __init__(self) -> None:
        self._workers: dict[str, _WorkerState] = {}
        self._slots: dict[str, int] = {}  # by address, apart from the states for a faster lookup
        self._used_slots_mask = 0
        self._needs_snapshots = False  # A gateway's workers all have the same model.
        # One row for each slot, so that a decision looks at all the workers at once.
        self._load_table = np.zeros((_INITIAL_SLOTS, _NUM_COLUMNS), np.int64)
        self._index = PrefixIndex()  # both the cached pages and the expected ones
        # The last pages of prefixes that have attracted more work to a worker than recomputing them
        # elsewhere would cost. A match that ends there gives that worker no advantage. Otherwise a
        # shared system prompt would keep a quiet fleet's requests on one worker, in one cache.
        self._saturated_prefixes = PrefixIndex()

    def reset(self, address: str, role: str, snapshot_pages: int = 0) -> None:
        """Prepare for a full snapshot of a worker's cache.

        A new worker is added. For a known one, the pages that it has reported are forgotten.
        """
        self._needs_snapshots = bool(snapshot_pages)
        if worker := self._workers.get(address):
            self.update(address, removed=list(worker.cached))
            return
        slot = next(slot for slot in count() if not self._used_slots_mask & (1 << slot))
        if slot == len(self._load_table):
            self._grow_load_table()
        # A new worker starts with the total of the least used one. From 0, it would win every tie
        # for a long time.
        totals = [other.load[_TOTAL_ASSIGNED] for other in self._workers.values()]
        load = self._load_table[slot]
        load[:] = 0
        load[_TOTAL_ASSIGNED] = min(totals, default=0)
        self._workers[address] = _WorkerState(
            slot=slot,
            tokens_per_sequence=_TOKENS_PER_SEQUENCE[role],
            load=load,
            snapshot_pages=snapshot_pages,
        )
        self._slots[address] = slot
        self._used_slots_mask |= 1 << slot

    def set_role(self, address: str, role: str) -> None:
        """Weigh a worker's sequences as those of this role from now on."""
        self._workers[address].tokens_per_sequence = _TOKENS_PER_SEQUENCE[role]

    def forget(self, address: str) -> None:
        """Remove a worker, if it is known."""
        if worker := self._workers.pop(address, None):
            self._remove_from_index(worker, [*worker.cached, *worker.expected])
            self._used_slots_mask &= ~worker.bit
            del self._slots[address]
            worker.load = worker.load.copy()  # Its bookings outlive it, and its slot is reused.

    def update(
        self,
        address: str,
        *,
        added: Sequence[bytes] = (),
        removed: Sequence[bytes] = (),
        num_sequences: int = 0,
        num_backlog_tokens: int = 0,
    ) -> None:
        """Apply a worker's report: the pages that entered and left its cache, and its load."""
        worker = self._workers[address]
        worker.cached.difference_update(removed)
        worker.cached.update(added)
        self._index.add(worker.bit, added)
        expired = _expire_expected_pages(worker)
        gone = [
            page_hash
            for page_hash in chain(removed, expired)
            if page_hash not in worker.cached and page_hash not in worker.expected
        ]
        self._remove_from_index(worker, gone)
        reported_load = num_sequences * worker.tokens_per_sequence + num_backlog_tokens
        worker.load[_REMOTE_LOAD] = max(0, reported_load - worker.load[_LOCAL_LOAD])

    def rank(
        self,
        addresses: Sequence[str],
        page_hashes: Sequence[bytes],
        page_size: int,
        *,
        max_results: int = 1,
        images: Sequence[ImageSpan] = (),
    ) -> list[Placement]:
        """Choose the cheapest of these workers for a prompt, and return them best first.

        Among workers of equal cost, the one that has been sent the least work comes first.
        """
        # By slot: the pages that a worker has, and those that count in its favour.
        matched_pages, credited_pages = np.zeros((2, len(self._load_table)), np.int64)
        for num_pages, mask in self._index.matches(self._used_slots_mask, page_hashes):
            if num_pages:
                saturated_mask = self._saturated_prefixes.holders(page_hashes[num_pages - 1])
                matched_pages[self._unpack(mask)] = num_pages
                credited_pages[self._unpack(mask & ~saturated_mask)] = num_pages
        if self._needs_snapshots:
            for worker in map(self._workers.__getitem__, addresses):
                num_matched = int(matched_pages[worker.slot])
                matched_pages[worker.slot] = worker.num_resumable_pages(page_hashes, num_matched)
            credited_pages = np.minimum(credited_pages, matched_pages)
        slots = np.fromiter(map(self._slots.__getitem__, addresses), np.int64)
        local_load, remote_load, total_assigned = self._load_table[slots].T
        costs = local_load + remote_load - _MISS_WEIGHT * page_size * credited_pages[slots]
        for index, address in enumerate(addresses if images else ()):
            start = page_size * int(matched_pages[slots[index]])
            num_unencoded = self.num_unencoded_tokens(address, images, start)
            costs[index] += _MISS_WEIGHT * _ENCODING_WEIGHT * num_unencoded
        best = np.lexsort((total_assigned, costs))[:max_results]  # The last key sorts first.
        return [Placement(addresses[index], int(matched_pages[slots[index]])) for index in best]

    def num_unencoded_tokens(self, address: str, images: Sequence[ImageSpan], start: int) -> int:
        """Return how many image tokens a worker must encode to compute a prompt from `start`."""
        worker = self._workers[address]
        needed = (span for span in images if span.end > start and span.key not in worker.cached)
        return sum(span.num_tokens for span in needed if span.key not in worker.expected)

    def best_holder(
        self, addresses: Collection[str], page_hashes: Sequence[bytes], *, more_than: int
    ) -> Placement | None:
        """Return the worker that has cached the longest prefix of a prompt.

        Return None unless that prefix is longer than `more_than` pages. The worker must have
        reported the first page beyond that length. It is not enough that a request has been sent to
        compute it.
        """
        if more_than >= len(page_hashes):
            return None
        first_needed = page_hashes[more_than]
        if not self._index.holders(first_needed):
            return None
        addresses_by_bit = {
            self._workers[address].bit: address
            for address in addresses
            if first_needed in self._workers[address].cached
        }
        if not addresses_by_bit:
            return None
        matches = list(self._index.matches(sum(addresses_by_bit), page_hashes))
        holders = [
            Placement(address, self._workers[address].num_resumable_pages(page_hashes, num_pages))
            for num_pages, mask in matches
            for bit, address in sorted(addresses_by_bit.items())
            if bit & mask
        ]
        best = max(holders, key=lambda holder: holder.num_pages)
        return best if best.num_pages > more_than else None

    def book(
        self,
        placement: Placement,
        page_hashes: Sequence[bytes],
        page_size: int,
        *,
        num_sequences: int = 1,
        images: Sequence[ImageSpan] = (),
    ) -> Booking:
        """Record that a request has been sent to a worker.

        Its pages count as cached there at once, before the worker reports them, so that requests
        with the same prefix go to the same worker. Until they are reported, they are called
        "expected". So are the tiles of the `images` that it is to encode.
        """
        worker = self._workers[placement.address]
        num_uncached_pages = len(page_hashes) - placement.num_pages
        expected = [page_hash for page_hash in page_hashes if page_hash not in worker.cached]
        if worker.snapshot_pages:  # It will take a snapshot where its cached pages end.
            num_cached = len(page_hashes) - len(expected)
            snapshot = page_hashes[max(0, num_cached - worker.snapshot_pages) : num_cached]
            expected += map(state_key, snapshot)
        expected += [span.key for span in images if span.end > placement.num_pages * page_size]
        worker.expected.update(expected)
        self._index.add(worker.bit, expected)
        if placement.num_pages:
            prefix_end = page_hashes[placement.num_pages - 1]
            worker.num_attracted_pages[prefix_end] += num_uncached_pages
            if worker.num_attracted_pages[prefix_end] > _MISS_WEIGHT * placement.num_pages:
                self._saturated_prefixes.add(worker.bit, [prefix_end])
        return Booking(
            worker,
            expected_pages=expected,
            num_uncached_tokens=num_uncached_pages * page_size,
            num_sequences=num_sequences,
        )

    def _grow_load_table(self) -> None:
        self._load_table = np.concatenate([self._load_table, np.zeros_like(self._load_table)])
        for worker in self._workers.values():
            worker.load = self._load_table[worker.slot]

    def _unpack(self, mask: int) -> NDArray[np.bool_]:
        """Convert a bit mask of workers to a boolean for each row of the load table."""
        packed = np.frombuffer(mask.to_bytes(len(self._load_table) // 8, "little"), np.uint8)
        return np.unpackbits(packed, bitorder="little").view(np.bool_)

    def _remove_from_index(self, worker: _WorkerState, page_hashes: Sequence[bytes]) -> None:
        self._index.remove(worker.bit, page_hashes)
        for page_hash in page_hashes:
            if worker.num_attracted_pages.pop(page_hash, 0):
                self._saturated_prefixes.remove(worker.bit, [page_hash])


def _expire_expected_pages(worker: _WorkerState) -> list[bytes]:
    """Stop assuming that a worker has the pages of requests that ended a while ago.

    This runs at each of the worker's updates, and a request expires at the second one after its
    end. Return the hashes of the pages that no remaining request is expected to put there.
    """
    expired = []
    for page_hash in chain.from_iterable(worker.ended_earlier):
        worker.expected[page_hash] -= 1
        if not worker.expected[page_hash]:
            del worker.expected[page_hash]
            expired.append(page_hash)
    worker.ended_earlier = worker.ended_lately
    worker.ended_lately = []
    return expired
