"""Which rows attend together, so that the keys and values they have in common are loaded once."""

from typing import Any, NamedTuple

import numpy as np

from splitserve.kernels.cpu.jit import Array, kernel
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.interface import Batch

MAX_QUERIES = 24
_TASKS_PER_THREAD = 3


class Bundles(NamedTuple):
    """A bundle is a few rows of one sequence, or of several that begin with the same pages."""

    rows: Array  # bundle after bundle. A sequence's rows stay together, in order
    starts: Array  # [bundle + 1]: where its rows are
    shared: Array  # [bundle]: how many positions its sequences have in common, in whole vectors
    unbundled: Array  # [sequence]: its first row that is in no bundle yet

    @classmethod
    def room_for(cls, batch: Batch) -> "Bundles":
        rows, starts, shared = np.zeros((3, len(batch.tokens) + 1), np.int32)
        return cls(rows, starts, shared, batch.row_starts.copy())


@kernel
def bundle_up(out: Bundles, batch: Batch, layer: Any, threads: int) -> int:
    """Put every row in a bundle, and return their number. No choice here changes a result."""
    most = max(1, MAX_QUERIES // (layer.heads // layer.kv_heads))
    # Larger bundles load less, but would leave threads idle.
    most_joined = min(most, len(batch.tokens) * layer.kv_heads // (threads * _TASKS_PER_THREAD))
    bundle, end, sequences = 0, 0, len(batch.row_starts) - 1
    for leader in range(sequences):
        while _rows_left(out, batch, leader):
            rows = min(most, _rows_left(out, batch, leader))
            context, shared = batch.positions[out.unbundled[leader]], 0
            limit, end = end + most_joined, _take(out, end, leader, rows)
            for other in range(leader + 1, sequences):
                rows = _rows_left(out, batch, other)
                if not rows or end + rows > limit:
                    continue
                longest = min(shared or context, batch.positions[out.unbundled[other]])
                common = _common_positions(batch, leader, other, layer.page_size, longest)
                if 2 * common > context:
                    shared, end = common, _take(out, end, other, rows)
            out.shared[bundle], out.starts[bundle + 1] = shared, end
            bundle += 1
    return bundle


@kernel
def _rows_left(out: Bundles, batch: Batch, sequence: int) -> int:
    return batch.row_starts[sequence + 1] - out.unbundled[sequence]


@kernel
def _take(out: Bundles, end: int, sequence: int, rows: int) -> int:
    for row in range(rows):
        out.rows[end + row] = out.unbundled[sequence] + row
    out.unbundled[sequence] += rows
    return end + rows


@kernel
def _common_positions(batch: Batch, one: int, other: int, page_size: int, longest: int) -> int:
    own, others = batch.pages[batch.page_starts[one] :], batch.pages[batch.page_starts[other] :]
    pages = 0
    while pages < longest // page_size and own[pages] == others[pages]:
        pages += 1
    return pages * page_size // LANES * LANES
