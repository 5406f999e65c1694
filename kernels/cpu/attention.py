"""Rope and paged attention.

Within a page, keys lie `[dim, token]` and values `[token, dim]`. Both products are then the
tile's, with no sum across lanes. A query's result depends on its own position alone: the
positions hidden from it get a weight of exactly zero, and lanes are fixed by absolute position.
"""

import math
from typing import Any, NamedTuple

import numpy as np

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
from splitserve.kernels.cpu.tile import COLUMNS, PANELS, Panels, Strided, adjacent, multiply
from splitserve.kernels.interface import Batch

_TASK_QUERIES = 24  # Queries that share each load of keys and values.


def scratch_size(group: int, head_dim: int, context: int) -> int:
    """The float32 values that one thread needs."""
    return max(group, _TASK_QUERIES) * (2 * head_dim + context + 6 * COLUMNS)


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
def attend(op: Op, kv: Pointer, batch: Batch, task: int, scratch: Pointer) -> None:
    """A task is a KV head and a row. Every few rows of a sequence, one does the next few too."""
    layer = op.attention
    kv_head, first = divmod(task, len(batch.tokens))
    sequence, group, width = batch.sequences[first], layer.heads // layer.kv_heads, layer.head_dim
    most_rows = max(1, _TASK_QUERIES // group)
    if (first - batch.row_starts[sequence]) % most_rows:
        return
    rows = min(most_rows, batch.row_starts[sequence + 1] - first)
    count, position = rows * group, batch.positions[first]
    context = _Context(
        at(kv, kv_head * layer.head_stride),
        batch.pages[batch.page_starts[sequence] :],
        layer.page_stride,
        layer.page_size,
        width,
        max(0, position + 1 - layer.window) // LANES * LANES,
        position + rows,
    )
    stride = blocks(width, COLUMNS) * COLUMNS + LANES
    queries, sums = Strided(scratch, stride), Strided(at(scratch, count * stride), stride)
    # An odd number of cache lines to a row keeps the rows in different cache sets.
    scores = Strided(at(sums.data, count * stride), (context.end // LANES + PANELS + 1 | 1) * LANES)

    scale = np.float32(1 / math.sqrt(width))
    for query in range(count):
        head = at(row_of(op.x, first + query // group), (kv_head * group + query % group) * width)
        for dim in range(0, width, LANES):
            store(queries.data, query * stride + dim, load(head, dim) * scale)
            store(sums.data, query * stride + dim, splat(0.0))
    _score(scores, queries, count, context, floats(op.bias))
    for query in range(count):
        end = position + query // group + 1
        own = at(scores.data, query * scores.stride)
        # The query is spent, so its place keeps the softmax's denominator.
        start = min(max(layer.first_key, end - layer.window), end - 1)
        queries.data[query] = _exponentiate(own, context, start, end)
    _weigh_values(sums, scores, count, context)
    for query in range(count):
        out = at(row_of(op.out, first + query // group), (kv_head * group + query % group) * width)
        total, denominator = at(sums.data, query * stride), queries.data[query]
        for dim in range(width):
            out[dim] = total[dim] / denominator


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
def _exponentiate(scores: Pointer, context: _Context, start: int, end: int) -> Float32:
    """Turn the scores from `start` to `end` into weights, zero the rest, and return their sum."""
    padded_end = blocks(context.end, LANES) * LANES
    for position in range(context.start, start):
        scores[position] = -np.inf
    for position in range(end, padded_end):
        scores[position] = -np.inf
    peak, total = largest(scores, context.start, padded_end), splat(0.0)
    for position in range(context.start, padded_end, LANES):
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
