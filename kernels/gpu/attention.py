"""Paged attention in Triton: one kernel for prompts over a cached prefix, and for decode.

A program takes a tile of one sequence's rows, with all the query heads of one KV head. Keys come
in blocks fixed by absolute position, and a block that is hidden from a query changes none of its
bits. So without splits, a query's result does not depend on its batch or its chunk.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.float8 import as_bytes, widen
from splitserve.kernels.gpu.staging import Staged
from splitserve.kernels.interface import Attention

MAX_HEAD_DIM, MAX_GROUP = 256, 64
_MAX_SPLITS = 32


class _Tiling(NamedTuple):
    QUERIES: int
    KEYS: int
    num_warps: int
    num_stages: int


def _tiling(dims: int, itemsize: int, split: bool) -> _Tiling:
    wide = dims * itemsize > 256
    if split:
        return _Tiling(16, 32 if wide else 64, 4, 2)
    return _Tiling(64, 32, 4, 2) if wide else _Tiling(128, 64, 8 if dims > 64 else 4, 3)


class TritonAttention:
    name = "triton"

    def __init__(self, multiprocessors: int, *, deterministic: bool) -> None:
        self._multiprocessors, self._deterministic = multiprocessors, deterministic

    def plan(self, inputs: Staged) -> None:
        """The kernel finds its own work."""

    def attend(self, queries: Tensor, layer: Attention, inputs: Staged) -> Tensor:
        kv, (_, kv_heads, _, page_size, head_dim) = layer.kv, layer.kv.shape
        rows, sequences, group = len(queries), len(inputs.row_starts) - 1, layer.heads // kv_heads
        split = inputs.decode_only and group <= 16 and not self._deterministic
        dims = max(16, triton.next_power_of_2(head_dim))
        tiling = _tiling(dims, max(queries.itemsize, kv.itemsize), split)
        out = torch.empty_like(queries)
        if split:
            # Few sequences would leave most of the GPU idle, so their contexts are cut up.
            splits = min(_MAX_SPLITS, triton.cdiv(2 * self._multiprocessors, rows * kv_heads))
            partial = queries.new_empty(rows, layer.heads, splits, head_dim, dtype=torch.float32)
            weights = queries.new_empty(rows, layer.heads, splits, dtype=torch.float32)
            tiles = rows
        else:
            splits, partial, weights = 1, out, out
            tiles = rows // (tiling.QUERIES // group) + sequences
        _attend[tiles, kv_heads, splits](
            partial, weights, queries, as_bytes(kv),
            inputs.positions, inputs.row_starts, inputs.page_starts, inputs.pages, sequences,
            kv.stride(0), kv.stride(1), group, layer.window or len(layer.rope), layer.first_key,
            math.log2(math.e) / math.sqrt(head_dim),
            SPLIT=split, PAGE=page_size, DIM=head_dim, DIMS=dims, **tiling._asdict(),
        )  # fmt: skip
        if split:
            _join[(rows * layer.heads,)](
                out, partial, weights, splits, SPLITS=_MAX_SPLITS, DIM=head_dim, DIMS=dims
            )
        return out


@triton.jit
def _find_tile(row_starts, sequences, tile, tile_rows):
    """The sequence and first row of a tile. Sequence s has tiles from `start // tile_rows + s`."""
    low, high = sequences * 0, sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        reached = tl.load(row_starts + middle) // tile_rows + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    start = tl.load(row_starts + low)
    return low, start + (tile - start // tile_rows - low) * tile_rows


@triton.jit(do_not_specialize=["sequences", "first_key"])
def _attend(
    out, weights, queries, kv, positions, row_starts, page_starts, pages, sequences,
    page_stride, head_stride, group, window, first_key, scale,
    SPLIT: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    kv_head, part, parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if SPLIT:
        sequence, first = tl.program_id(0), tl.program_id(0)
    else:
        # Later tiles see more keys, so they start first.
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, first = _find_tile(row_starts, sequences, tile, QUERIES // group)
    rows = tl.minimum(QUERIES // group, tl.load(row_starts + sequence + 1) - first)
    if rows <= 0:
        return

    members, dims = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
    live = members < rows * group
    heads = ((first + members // group).to(tl.int64) * tl.num_programs(1) + kv_head) * group
    heads += members % group
    inside = live[:, None] & (dims < DIM)
    query = tl.load(queries + heads[:, None] * DIM + dims, inside, 0.0)
    position = tl.load(positions + first)
    own, end = (position + members // group)[:, None], position + rows
    earliest = tl.minimum(tl.maximum(own + 1 - window, first_key), own)
    first_block = tl.maximum(position + 1 - window, 0) // KEYS
    span = tl.cdiv(tl.cdiv(end, KEYS) - first_block, parts)
    start = (first_block + part * span) * KEYS
    table, head = pages + tl.load(page_starts + sequence), kv + kv_head * head_stride

    peak = tl.full([QUERIES], -1e30, tl.float32)
    total, sums = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIMS], tl.float32)
    for block in range(start, tl.minimum(end, start + span * KEYS), KEYS):
        others = block + tl.arange(0, KEYS)
        page = tl.load(table + others // PAGE, others < end, 0).to(tl.int64)
        slots = head + (page * page_stride + others % PAGE * DIM)[:, None] + dims
        written = (others < end)[:, None] & (dims < DIM)
        keys = widen(tl.load(slots, written, 0)).to(query.dtype)
        values = widen(tl.load(slots + PAGE * DIM, written, 0)).to(query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        seen = (others[None, :] <= own) & (others[None, :] >= earliest)
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        shrink, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        peak, total = new_peak, total * shrink + tl.sum(shares, axis=1)
        sums = tl.dot(
            shares.to(query.dtype), values, sums * shrink[:, None], input_precision="ieee"
        )

    total = tl.where(total == 0, 1.0, total)  # A part with no keys, which weighs nothing.
    cells = heads * parts + part
    tl.store(out + cells[:, None] * DIM + dims, sums / total[:, None], inside)
    if SPLIT:
        tl.store(weights + cells, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _join(
    out, partial, weights, splits, SPLITS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr
):
    """Average a head's parts. `weights` has the log2 of each one's softmax denominator."""
    head, parts, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, DIMS)
    cells, inside = head * splits + parts, (parts < splits)[:, None] & (dims < DIM)[None, :]
    logs = tl.load(weights + cells, parts < splits, -float("inf"))
    shares = tl.exp2(logs - tl.max(logs))
    values = tl.load(partial + cells[:, None] * DIM + dims[None, :], inside, 0.0)
    tl.store(
        out + head * DIM + dims, tl.sum(values * shares[:, None], 0) / tl.sum(shares), dims < DIM
    )
