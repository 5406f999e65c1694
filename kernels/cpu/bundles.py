"""Chooses which rows attend together, so that the keys and values they share are loaded once.

A bundle is a few rows of one sequence, or of several sequences that begin with the same pages.
One task of attention computes one bundle at one KV head. Bundles are made afresh for each step,
and once for each plan: the layers that have the same numbers of heads.
They affect only the speed: a row gets the same bits in any bundle.
"""

from typing import Any, NamedTuple

import numpy as np

from splitserve.kernels.batch import Batch
from splitserve.kernels.cpu.jit import Array, kernel
from splitserve.kernels.cpu.storage import LANES

# A bundle has at most this many queries at one KV head, unless a single row has more.
MAX_BUNDLE_QUERIES = 96
_MIN_TASKS_PER_THREAD = 3


class Bundles(NamedTuple):
    """The bundles of one step. As allocated, each array has a first axis for the plan."""

    rows: Array  # Every row, bundle after bundle. A sequence's rows stay together and in order.
    starts: Array  # [bundle + 1]: where the bundle begins in `rows`.
    # [bundle]: how many positions its sequences have in common, rounded down to whole vectors.
    # It is 0 for a bundle of one sequence.
    shared_lengths: Array
    next_rows: Array  # [sequence]: its first row that is in no bundle yet.

    @classmethod
    def allocate(cls, batch: Batch, num_plans: int) -> "Bundles":
        """Allocate the arrays that `make_bundles` fills, since compiled code cannot allocate."""
        rows, starts, shared_lengths = np.zeros((3, num_plans, len(batch.tokens) + 1), np.int32)
        next_rows = batch.row_starts[None].repeat(num_plans, axis=0)
        return cls(rows=rows, starts=starts, shared_lengths=shared_lengths, next_rows=next_rows)


@kernel
def of_plan(bundles: Bundles, plan: int) -> Bundles:
    """Return the arrays of one plan."""
    return Bundles(
        rows=bundles.rows[plan],
        starts=bundles.starts[plan],
        shared_lengths=bundles.shared_lengths[plan],
        next_rows=bundles.next_rows[plan],
    )


@kernel
def make_bundles(bundles: Bundles, batch: Batch, layer: Any, num_threads: int) -> int:
    """Put every row of the batch in a bundle, and return the number of bundles.

    A bundle starts with rows of one sequence, its leader. A later sequence joins it if all its
    remaining rows fit, and if their common prefix covers more than half of the positions before the
    leader's rows.
    """
    queries_per_row = layer.num_heads // layer.num_kv_heads
    # Large bundles save loads, but must not leave threads without tasks.
    rows_per_task = len(batch.tokens) * layer.num_kv_heads // (num_threads * _MIN_TASKS_PER_THREAD)
    max_rows = max(1, min(MAX_BUNDLE_QUERIES // queries_per_row, rows_per_task))
    num_bundles = 0
    end = 0  # How much of `bundles.rows` is filled.
    num_sequences = len(batch.row_starts) - 1
    for leader in range(num_sequences):
        while _count_rows_left(bundles, batch, leader):
            num_rows = min(max_rows, _count_rows_left(bundles, batch, leader))
            leader_position = batch.positions[bundles.next_rows[leader]]
            shared_length = 0
            max_end = end + max_rows
            end = _append_rows(bundles, end, leader, num_rows)
            for other in range(leader + 1, num_sequences):
                num_rows = _count_rows_left(bundles, batch, other)
                if not num_rows or end + num_rows > max_end:
                    continue
                bundle_length = shared_length if shared_length > 0 else leader_position
                max_length = min(bundle_length, batch.positions[bundles.next_rows[other]])
                common_length = _common_length(batch, leader, other, layer.page_size, max_length)
                if 2 * common_length > leader_position:
                    shared_length = common_length
                    end = _append_rows(bundles, end, other, num_rows)
            bundles.shared_lengths[num_bundles] = shared_length
            bundles.starts[num_bundles + 1] = end
            num_bundles += 1
    return num_bundles


@kernel
def _count_rows_left(bundles: Bundles, batch: Batch, sequence: int) -> int:
    return batch.row_starts[sequence + 1] - bundles.next_rows[sequence]


@kernel
def _append_rows(bundles: Bundles, end: int, sequence: int, num_rows: int) -> int:
    """Add a sequence's next rows to `bundles.rows` at `end`, and return the new end."""
    for offset in range(num_rows):
        bundles.rows[end + offset] = bundles.next_rows[sequence] + offset
    bundles.next_rows[sequence] += num_rows
    return end + num_rows


@kernel
def _common_length(batch: Batch, leader: int, other: int, page_size: int, max_length: int) -> int:
    """Return the length of the prefix whose pages two sequences share, up to `max_length`.

    It is rounded down to a multiple of 16, the length of a vector.
    """
    leader_pages = batch.pages[batch.page_starts[leader] :]
    other_pages = batch.pages[batch.page_starts[other] :]
    num_pages = 0
    while num_pages < max_length // page_size and leader_pages[num_pages] == other_pages[num_pages]:
        num_pages += 1
    return num_pages * page_size // LANES * LANES
