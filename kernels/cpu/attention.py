"""Paged attention.

A task is one bundle of rows (`bundles.py`) at one KV head. Its queries are the query heads of that
KV head, row after row. It computes all their scores, then the softmax, and then the weighted sums
of the values. `spans.py` has the two products. In the bfloat16 mode, the queries and the softmax's
numerators are rounded to pairs for them.

A query's result does not depend on its bundle. The positions hidden from it get a weight of exactly
zero, and in the softmax a position's lane is always `position % 16`.
"""

from typing import Any

import numpy as np

from splitserve.kernels.batch import Batch
from splitserve.kernels.cpu.bundles import MAX_BUNDLE_QUERIES, Bundles
from splitserve.kernels.cpu.jit import Array, Float32, Pointer, ceil_div, kernel
from splitserve.kernels.cpu.op import Op, floats, integers, row_of
from splitserve.kernels.cpu.products.tile import (
    TILE_COLUMNS,
    TILE_PANELS,
    Strided,
    rows_from,
)
from splitserve.kernels.cpu.simd import (
    advance,
    coarse_exp,
    exp,
    lane,
    largest,
    load,
    splat,
    store,
    store_bfloat16,
    sum_lanes,
)
from splitserve.kernels.cpu.spans import (
    Span,
    add_weighted,
    block_size,
    compiled_block_size,
    prefetch_first_pages,
    score,
    span_of,
    store_factors,
)
from splitserve.kernels.cpu.storage import LANES, steps_per_lane

_SCRATCH_PADDING = 6 * TILE_COLUMNS  # At least the padding of a query, its sums and its scores.


def attention_scratch_size(*, queries_per_row: int, head_dim: int, context_length: int) -> int:
    """Return how many float32 values of scratch memory one task of attention needs.

    They hold a block of keys or values, and the task's queries, sums of values and scores.
    """
    max_queries = max(queries_per_row, MAX_BUNDLE_QUERIES)
    return block_size(head_dim) + max_queries * (2 * head_dim + context_length + _SCRATCH_PADDING)


@kernel
def attend(
    op: Op, kv: Pointer, batch: Batch, bundles: Bundles, task: int, num_tasks: int, scratch: Pointer
) -> None:
    """Compute the attention of one bundle of rows at one KV head."""
    layer = op.attention
    # Consecutive tasks have the same head, so that they find its keys and values in the cache.
    kv_head, bundle = divmod(task, num_tasks // layer.num_kv_heads)
    rows = bundles.rows[bundles.starts[bundle] : bundles.starts[bundle + 1]]
    queries_per_row = layer.num_heads // layer.num_kv_heads
    head_dim = layer.head_dim
    max_length = 0
    for row in rows:
        max_length = max(max_length, _visible_end(layer, batch, row))

    # The scratch memory holds three matrices, each with a row for every query. An odd number of
    # cache lines to a row keeps the rows in different cache sets.
    num_queries = len(rows) * queries_per_row
    stride = ceil_div(head_dim, TILE_COLUMNS) * TILE_COLUMNS + LANES
    queries = Strided(advance(scratch, compiled_block_size(head_dim)), stride)
    sums = Strided(advance(queries.data, num_queries * stride), stride)
    score_vectors = (max_length // LANES + TILE_PANELS + 1) | 1
    scores = Strided(advance(sums.data, num_queries * stride), score_vectors * LANES)

    # Gather and scale the queries, and clear their sums.
    scale = layer.score_scale
    for query in range(num_queries):
        x_row = row_of(op.x, rows[query // queries_per_row])
        head = kv_head * queries_per_row + query % queries_per_row
        unscaled = advance(x_row, head * head_dim)
        for dim in range(0, head_dim, LANES):
            store_factors(rows_from(queries, query).data, dim, load(unscaled, dim) * scale, kv)
            store(sums.data, query * stride + dim, splat(0.0))

    # Score the shared positions for all queries at once, and then each sequence's own positions.
    # Once a sliding window hides any position, nothing is treated as shared.
    head_kv = advance(kv, kv_head * layer.head_stride)
    shared_length = bundles.shared_lengths[bundle] if max_length <= layer.window else 0
    shared_span = span_of(layer, head_kv, batch, rows[0], start=0, end=shared_length, block=scratch)
    if shared_length:
        prefetch_first_pages(shared_span, has_values=not layer.latent_start)
        score(scores, queries, num_queries, shared_span, floats(op.zeros))
    end_row = 0
    while end_row < len(rows):
        first_query = end_row * queries_per_row
        span, end_row = _unshared_span(layer, head_kv, batch, rows, end_row, shared_length, scratch)
        end_query = end_row * queries_per_row
        prefetch_first_pages(span, has_values=not layer.latent_start)
        span_queries = rows_from(queries, first_query)
        span_scores = rows_from(scores, first_query)
        score(span_scores, span_queries, end_query - first_query, span, floats(op.zeros))
        for query in range(first_query, end_query):
            row = rows[query // queries_per_row]
            visible_end = _visible_end(layer, batch, row)
            if op.left.address and visible_end > op.left.width:
                selected = advance(integers(op.left.address), row * op.left.stride)
                _hide_others(rows_from(scores, query).data, visible_end, selected, op.left.width)
            visible_start = max(layer.first_key, batch.positions[row] + 1 - layer.window)
            visible_start = min(visible_start, batch.positions[row])  # A query sees itself.
            head = kv_head * queries_per_row + query % queries_per_row
            denominator = _exponentiate(
                rows_from(scores, query).data,
                scored_start=span.start - shared_length,  # This is 0 if anything is shared.
                scored_end=span.end,
                visible_start=visible_start,
                visible_end=visible_end,
                sink=floats(layer.sinks)[head] if layer.sinks else np.float32(-np.inf),
                kv=kv,
            )
            # The query is not needed again, so its place keeps the softmax's denominator.
            queries.data[query * stride] = denominator

    # The scores have become weights. Add up the values, again with the shared positions first.
    if shared_length:
        add_weighted(sums, scores, num_queries, shared_span, layer.latent_start)
    end_row = 0
    while end_row < len(rows):
        first_query = end_row * queries_per_row
        span, end_row = _unshared_span(layer, head_kv, batch, rows, end_row, shared_length, scratch)
        end_query = end_row * queries_per_row
        span_sums = rows_from(sums, first_query)
        span_weights = rows_from(scores, first_query)
        num_span_queries = end_query - first_query
        add_weighted(span_sums, span_weights, num_span_queries, span, layer.latent_start)

    # Finish the softmax as the results are written out.
    value_scale = layer.value_scale
    value_dim = head_dim - layer.latent_start
    for query in range(num_queries):
        out_row = row_of(op.out, rows[query // queries_per_row])
        head = kv_head * queries_per_row + query % queries_per_row
        out = advance(out_row, head * value_dim)
        total = advance(sums.data, query * stride)
        denominator = queries.data[query * stride]
        for dim in range(value_dim):
            out[dim] = total[dim] / denominator * value_scale


@kernel
def _unshared_span(
    layer: Any,
    kv: Pointer,
    batch: Batch,
    rows: Array,
    first: int,
    shared_length: int,
    block: Pointer,
) -> tuple[Span, int]:
    """Return the span of the sequence that begins at `rows[first]`, and the end of its rows.

    The span is what those rows attend to after the prefix that the bundle shares. Its start is
    rounded down to a multiple of 16, so it may include positions outside the sliding window.
    """
    end = first + 1
    while end < len(rows) and batch.sequences[rows[end]] == batch.sequences[rows[first]]:
        end += 1
    position = batch.positions[rows[first]]
    start = max(shared_length, position + 1 - layer.window) // LANES * LANES
    visible_end = _visible_end(layer, batch, rows[end - 1])
    return span_of(layer, kv, batch, rows[first], start, end=visible_end, block=block), end


@kernel
def _visible_end(layer: Any, batch: Batch, row: int) -> int:
    """Return the position after the last one that a row sees."""
    if layer.two_way and len(batch.last_keys):
        return batch.last_keys[row] + 1
    return batch.positions[row] + 1


@kernel
def _hide_others(scores: Pointer, end: int, selected: Pointer, num_selected: int) -> None:
    """Lower to -inf the scores before `end` whose positions are not in a sorted list."""
    num_passed = 0
    for position in range(end):
        if num_passed < num_selected and selected[num_passed] == position:
            num_passed += 1
        else:
            scores[position] = -np.inf


@kernel
def _exponentiate(
    scores: Pointer,
    scored_start: int,
    scored_end: int,
    visible_start: int,
    visible_end: int,
    sink: Float32,
    kv: Pointer,
) -> Float32:
    """Turn one query's scores into the softmax's numerators in place, and return their sum.

    A position that was scored, but is not visible to this query, gets exactly zero. `sink` is one
    more score, which counts only in the sum.
    """
    padded_end = ceil_div(scored_end, LANES) * LANES
    for position in range(scored_start, visible_start):
        scores[position] = -np.inf
    for position in range(visible_end, padded_end):
        scores[position] = -np.inf
    peak = max(largest(scores, scored_start, padded_end), sink)
    total = splat(0.0)
    for position in range(scored_start, padded_end, LANES):
        if steps_per_lane(kv) == 2:
            weights = coarse_exp(load(scores, position) - peak)
            store_bfloat16(scores, position, weights)
        else:
            weights = exp(load(scores, position) - peak)
            store(scores, position, weights)
        total = total + weights
    return sum_lanes(total) + lane(exp(splat(sink - peak)), 0)
