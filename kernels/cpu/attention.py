"""Rope and paged attention.

Within a page, keys lie `[dim, token]` and values `[token, dim]`. Both products are then the
tile's, with no sum across lanes. A query's result depends on its own position alone: the
positions hidden from it get a weight of exactly zero, and lanes are fixed by absolute position.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from splitserve.kernels.cpu.bundles import MAX_QUERIES, Bundles
from splitserve.kernels.cpu.jit import Array, Float32, Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, row_of
from splitserve.kernels.cpu.rowwise import rms_norm
from splitserve.kernels.cpu.simd import (
    at,
    blocks,
    exp,
    largest,
    load,
    splat,
    store,
    sum_lanes,
)
from splitserve.kernels.cpu.storage import LANES, narrow
from splitserve.kernels.cpu.tile import (
    COLUMNS,
    PANELS,
    Panels,
    Strided,
    adjacent,
    multiply,
    rows_from,
)
from splitserve.kernels.interface import Batch


def scratch_size(group: int, head_dim: int, context: int) -> int:
    """The float32 values that one thread needs."""
    return max(group, MAX_QUERIES) * (2 * head_dim + context + 6 * COLUMNS)


class _Context(NamedTuple):
    """The positions from `start` to `end` of one sequence, at one layer and KV head."""

    kv: Pointer
    pages: Array
    page_stride: int
    page_size: int
    head_dim: int
    start: int
    end: int


@kernel
def _rotate(out: Pointer, head: Pointer, width: int, norm: Any, rope: Pointer) -> None:
    if norm.weight:
        rms_norm(out, head, width, norm)
        head = out
    half = width // 2
    for dim in range(half):
        low, high, cos, sin = head[dim], head[half + dim], rope[dim], rope[half + dim]
        out[dim], out[half + dim] = low * cos - high * sin, high * cos + low * sin


@kernel
def rope_and_store(op: Op, kv: Pointer, batch: Batch, row: int, scratch: Pointer) -> None:
    layer, qkv = op.attention, row_of(op.x, row)
    width, position = layer.head_dim, batch.positions[row]
    rope = at(floats(layer.rope), position * width)
    for start in range(0, layer.heads * width, width):
        _rotate(at(row_of(op.out, row), start), at(qkv, start), width, op.norm, rope)

    index, slot = divmod(position, layer.page_size)
    page = at(kv, batch.pages[batch.page_starts[batch.sequences[row]] + index] * layer.page_stride)
    for head in range(layer.kv_heads):
        key = at(qkv, (layer.heads + head) * width)
        value = at(key, layer.kv_heads * width)
        _rotate(scratch, key, width, op.key_norm, rope)
        keys = at(page, head * layer.head_stride)
        values = at(keys, (layer.page_size + slot) * width)
        for dim in range(width):
            keys[dim * layer.page_size + slot] = narrow(scratch[dim], kv)
            values[dim] = narrow(value[dim], kv)


@kernel
def attend(op: Op, kv: Pointer, batch: Batch, bundles: Bundles, task: int, own: Pointer) -> None:
    """A task is a bundle of rows at one KV head."""
    layer = op.attention
    bundle, kv_head = divmod(task, layer.kv_heads)
    rows = bundles.rows[bundles.starts[bundle] : bundles.starts[bundle + 1]]
    group, width, longest = layer.heads // layer.kv_heads, layer.head_dim, 0
    for row in rows:
        longest = max(longest, batch.positions[row] + 1)
    count, stride = len(rows) * group, blocks(width, COLUMNS) * COLUMNS + LANES
    queries, sums = Strided(own, stride), Strided(at(own, count * stride), stride)
    # An odd number of cache lines to a row keeps the rows in different cache sets.
    scores = Strided(at(sums.data, count * stride), (longest // LANES + PANELS + 1 | 1) * LANES)

    scale = np.float32(1 / math.sqrt(width))
    for query in range(count):
        head = at(row_of(op.x, rows[query // group]), (kv_head * group + query % group) * width)
        for dim in range(0, width, LANES):
            store(queries.data, query * stride + dim, load(head, dim) * scale)
            store(sums.data, query * stride + dim, splat(0.0))

    # Both products take the shared positions for all queries, and then each sequence's own.
    kv = at(kv, kv_head * layer.head_stride)
    shared = bundles.shared[bundle] if longest <= layer.window else 0
    common = _context(layer, kv, batch, rows[0], 0, shared)
    if shared:
        _score(scores, queries, count, common, floats(op.bias))
    for first, end, context in _sequences(layer, kv, batch, rows, shared):
        left, out = rows_from(queries, first), rows_from(scores, first)
        _score(out, left, end - first, context, floats(op.bias))
        for query in range(first, end):
            hidden = batch.positions[rows[query // group]] + 1
            seen = min(max(layer.first_key, hidden - layer.window), hidden - 1), hidden
            weights, start = rows_from(scores, query).data, context.start - shared
            # The query is spent, so its place keeps the softmax's denominator.
            queries.data[query * stride] = _exponentiate(weights, (start, context.end), seen)
    if shared:
        _weigh_values(sums, scores, count, common)
    for first, end, context in _sequences(layer, kv, batch, rows, shared):
        _weigh_values(rows_from(sums, first), rows_from(scores, first), end - first, context)

    for query in range(count):
        out = at(row_of(op.out, rows[query // group]), (kv_head * group + query % group) * width)
        total, denominator = at(sums.data, query * stride), queries.data[query * stride]
        for dim in range(width):
            out[dim] = total[dim] / denominator


@kernel
def _context(layer: Any, kv: Pointer, batch: Batch, row: int, start: int, end: int) -> _Context:
    pages = batch.pages[batch.page_starts[batch.sequences[row]] :]
    return _Context(kv, pages, layer.page_stride, layer.page_size, layer.head_dim, start, end)


@kernel
def _sequences(
    layer: Any, kv: Pointer, batch: Batch, rows: Array, shared: int
) -> Iterator[tuple[int, int, _Context]]:
    """For each sequence of a bundle: its first query, their end, and what only they attend to."""
    group, first = layer.heads // layer.kv_heads, 0
    for end in range(1, len(rows) + 1):
        if end == len(rows) or batch.sequences[rows[end]] != batch.sequences[rows[first]]:
            position = batch.positions[rows[first]]
            start = max(shared, position + 1 - layer.window) // LANES * LANES
            context = _context(layer, kv, batch, rows[first], start, position + end - first)
            yield first * group, end * group, context
            first = end


@kernel
def _keys_at(context: _Context, position: int) -> Pointer:
    """The key at a position, or the last one for a position past the end."""
    index, slot = divmod(np.uint32(min(position, context.end - 1)), np.uint32(context.page_size))
    return at(context.kv, context.pages[index] * context.page_stride + slot)


@kernel
def _key_panels(context: _Context, position: int, step: int) -> tuple[Pointer, ...]:
    return (
        _keys_at(context, position),
        _keys_at(context, position + step),
        _keys_at(context, position + 2 * step),
        _keys_at(context, position + 3 * step),
    )


@kernel
def _score(out: Strided, queries: Strided, count: int, context: _Context, zeros: Pointer) -> None:
    # A panel cannot cross a page. With small pages, the next panel overwrites its spare lanes.
    step = math.gcd(context.page_size, LANES)
    upcoming = _key_panels(context, context.start, step)
    for position in range(context.start, context.end, PANELS * step):
        current, upcoming = upcoming, _key_panels(context, position + PANELS * step, step)
        keys = Panels(current, context.page_size, step, upcoming)
        scores = Strided(at(out.data, position), out.stride)
        multiply(scores, Strided(zeros, 0), queries, keys, count, context.head_dim)


@kernel
def _exponentiate(scores: Pointer, scored: tuple[int, int], seen: tuple[int, int]) -> Float32:
    """Turn the scores of the positions seen into weights, zero the rest, and return their sum."""
    start, padded_end = scored[0], blocks(scored[1], LANES) * LANES
    for position in range(start, seen[0]):
        scores[position] = -np.inf
    for position in range(seen[1], padded_end):
        scores[position] = -np.inf
    peak, total = largest(scores, start, padded_end), splat(0.0)
    for position in range(start, padded_end, LANES):
        weights = exp(load(scores, position) - peak)
        store(scores, position, weights)
        total = total + weights
    return sum_lanes(total)


@kernel
def _weigh_values(sums: Strided, weights: Strided, count: int, context: _Context) -> None:
    page_size, width = context.page_size, context.head_dim
    last = (context.end - 1) // page_size
    for index in range(context.start // page_size, last + 1):
        start = max(context.start, index * page_size)
        depth = min(context.end, (index + 1) * page_size) - start
        offset = (page_size + start - index * page_size) * width
        current = at(context.kv, context.pages[index] * context.page_stride + offset)
        upcoming = at(
            context.kv, context.pages[min(index + 2, last)] * context.page_stride + offset
        )
        left = Strided(at(weights.data, start), weights.stride)
        for dim in range(0, width, COLUMNS):
            out = Strided(at(sums.data, dim), sums.stride)
            ahead = adjacent(at(upcoming, dim), LANES)
            values = Panels(adjacent(at(current, dim), LANES), width, LANES, ahead)
            multiply(out, out, left, values, count, depth)
