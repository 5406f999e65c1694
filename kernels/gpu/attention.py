"""Paged attention in Triton: one kernel for prefill over a cached prefix, and for decode.

The method is FlashAttention's. A program walks over blocks of keys, and keeps a running softmax
for each of its queries. The grid is [tile, KV head, split]. A tile is a run of one sequence's rows,
with all the query heads that share the KV head. In decode a tile is one row, and its context may be
split among several programs, whose results a second kernel merges.

Queries and outputs are [row, head, dim]. The pool is [page, KV head, K/V, token, dim].

Key blocks are fixed by absolute position, and a block that is hidden from a query changes none of
its bits. So without splits, a query's result does not depend on its batch or its chunk.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.gpu.device import Device
from splitserve.kernels.gpu.float8 import as_bytes, widen
from splitserve.kernels.gpu.matmul import MAX_REGISTERS, MIN_DOT_SIZE
from splitserve.kernels.gpu.staging import StagedBatch
from splitserve.kernels.operands import Attention

MAX_HEAD_DIM = 512
MAX_GROUP_SIZE = 64  # query heads for each KV head, which must all fit in one tile
_LOG2_E = tl.constexpr(math.log2(math.e))  # The softmax is in base 2.
_MAX_SPLITS = 32
_SPLIT_TILE_QUERIES = 16
_SPLIT_PROGRAMS_PER_MULTIPROCESSOR = 2
_LARGE_HEAD_BYTES = 256  # Larger heads need smaller tiles to fit in shared memory.
_HUGE_HEAD_DIM = 512  # Of these heads, the registers hold the sums of only a few.


class _Tiling(NamedTuple):
    """The launch settings that decide how many queries and keys a program takes at a time.

    A query is one head of one row.
    """

    TILE_QUERIES: int
    BLOCK_KEYS: int
    num_warps: int
    num_stages: int


def _float32_tiling(group_size: int) -> _Tiling:
    """Return a tiling for float32, whose tiles must fit in registers as it has no tensor cores."""
    num_queries = max(MIN_DOT_SIZE, triton.next_power_of_2(group_size))
    return _Tiling(TILE_QUERIES=num_queries, BLOCK_KEYS=MIN_DOT_SIZE, num_warps=8, num_stages=1)


def _ampere_tiling(padded_head_dim: int, kv_dtype: torch.dtype) -> _Tiling:
    """Return a prefill tiling for tensor cores that take all their operands from registers."""
    if padded_head_dim * max(2, kv_dtype.itemsize) > _LARGE_HEAD_BYTES:
        return _Tiling(TILE_QUERIES=64, BLOCK_KEYS=32, num_warps=8, num_stages=2)
    if kv_dtype == torch.float8_e4m3fn:  # Widening its values takes registers too.
        return _Tiling(TILE_QUERIES=64, BLOCK_KEYS=64, num_warps=8, num_stages=3)
    return _Tiling(TILE_QUERIES=128, BLOCK_KEYS=32, num_warps=8, num_stages=3)


def _huge_head_tiling(group_size: int) -> _Tiling:
    num_queries = max(MIN_DOT_SIZE, triton.next_power_of_2(group_size))
    return _Tiling(TILE_QUERIES=num_queries, BLOCK_KEYS=32, num_warps=8, num_stages=1)


def _choose_tiling(padded_head_dim: int, itemsize: int, *, split: bool) -> _Tiling:
    large_head = padded_head_dim * itemsize > _LARGE_HEAD_BYTES
    if split:
        num_keys = 32 if large_head else 64
        return _Tiling(_SPLIT_TILE_QUERIES, num_keys, num_warps=4, num_stages=2)
    if large_head:
        return _Tiling(TILE_QUERIES=64, BLOCK_KEYS=32, num_warps=4, num_stages=2)
    # Warps divide the queries, so their number changes no query's sums. Four would spill.
    return _Tiling(TILE_QUERIES=128, BLOCK_KEYS=64, num_warps=8, num_stages=3)


class TritonAttention:
    """The attention back end that launches this module's kernels."""

    name = "triton"
    latent_decoder = None

    def __init__(self, device: Device, *, deterministic: bool) -> None:
        self._device = device
        self._deterministic = deterministic

    def plan(self, inputs: StagedBatch) -> None:
        """Do nothing, since each program finds its own work in the batch's tables."""

    def attend(self, queries: Tensor, layer: Attention, inputs: StagedBatch) -> Tensor:
        """Return causal attention over the keys and values in the pool."""
        kv = layer.kv
        _, num_kv_heads, _, page_size, head_dim = kv.shape
        num_rows = len(queries)
        num_sequences = len(inputs.row_starts) - 1
        group_size = layer.num_heads // num_kv_heads
        split = inputs.decode_only and group_size <= _SPLIT_TILE_QUERIES and not self._deterministic
        padded_head_dim = max(MIN_DOT_SIZE, triton.next_power_of_2(head_dim))
        tiling = self._tiling(queries, kv, padded_head_dim, group_size, split=split)

        last_keys = inputs.last_keys if layer.two_way else None
        out = torch.empty_like(queries)
        if split:
            # Few sequences would leave most of the GPU idle, so their contexts are cut up.
            wanted_programs = _SPLIT_PROGRAMS_PER_MULTIPROCESSOR * self._device.num_multiprocessors
            num_splits = min(_MAX_SPLITS, ceil_div(wanted_programs, num_rows * num_kv_heads))
            shape = (num_rows, layer.num_heads, num_splits)
            split_out = queries.new_empty(*shape, head_dim, dtype=torch.float32)
            log_sums = queries.new_empty(*shape, dtype=torch.float32)
            num_tiles = num_rows
        else:
            num_splits = 1
            split_out = out
            log_sums = out  # Unused, but the kernel needs some pointer.
            # Each sequence may end in a tile that is not full.
            num_tiles = num_rows // (tiling.TILE_QUERIES // group_size) + num_sequences

        _attend[num_tiles, num_kv_heads, num_splits](
            out_ptr=split_out,
            log_sums_ptr=log_sums,
            queries_ptr=queries,
            kv_ptr=as_bytes(kv),
            sinks_ptr=out if layer.sinks is None else layer.sinks,  # The kernel needs some pointer.
            positions_ptr=inputs.positions,
            last_keys_ptr=inputs.positions if last_keys is None else last_keys,
            row_starts_ptr=inputs.row_starts,
            page_starts_ptr=inputs.page_starts,
            pages_ptr=inputs.pages_of(layer),
            num_sequences=num_sequences,
            page_stride=kv.stride(0),
            head_stride=kv.stride(1),
            group_size=group_size,
            window=layer.window or len(layer.rope),  # The rope table spans the whole context.
            first_key=layer.first_key,
            score_scale=layer.score_scale * _LOG2_E.value,
            value_scale=float(layer.value_scale),
            HAS_SINKS=layer.sinks is not None,
            SPLIT=split,
            PAGE_SIZE=page_size,
            HEAD_DIM=head_dim,
            PADDED_HEAD_DIM=padded_head_dim,
            **tiling._asdict(),
            maxnreg=MAX_REGISTERS,
        )
        if split:
            _merge_splits[(num_rows * layer.num_heads,)](
                out_ptr=out,
                split_out_ptr=split_out,
                log_sums_ptr=log_sums,
                num_splits=num_splits,
                MAX_SPLITS=_MAX_SPLITS,
                HEAD_DIM=head_dim,
                PADDED_HEAD_DIM=padded_head_dim,
            )
        return out

    def _tiling(
        self, queries: Tensor, kv: Tensor, padded_head_dim: int, group_size: int, *, split: bool
    ) -> _Tiling:
        """Return a tiling that does not spill. Under `--deterministic` it must not change."""
        if padded_head_dim == _HUGE_HEAD_DIM and queries.dtype != torch.float32:
            return _huge_head_tiling(group_size)
        if padded_head_dim == _HUGE_HEAD_DIM:
            return _float32_tiling(group_size)
        if not self._deterministic:
            if queries.dtype == torch.float32:
                return _float32_tiling(group_size)
            if not split and not self._device.multiplies_from_shared_memory:
                return _ampere_tiling(padded_head_dim, kv.dtype)
        return _choose_tiling(padded_head_dim, max(queries.itemsize, kv.itemsize), split=split)


@triton.jit
def _find_tile(row_starts_ptr, num_sequences, tile, rows_per_tile):
    """Return a tile's sequence and its first row, by binary search.

    The tiles of sequence `s` are numbered from `row_starts[s] // rows_per_tile + s`. That leaves
    enough numbers for every sequence, and sometimes a spare one, whose tile has no rows.
    """
    low = num_sequences * 0  # a zero of the same type as `high`
    high = num_sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        reached = tl.load(row_starts_ptr + middle) // rows_per_tile + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle - 1)
    row_start = tl.load(row_starts_ptr + low)
    tile_in_sequence = tile - row_start // rows_per_tile - low
    return low, row_start + tile_in_sequence * rows_per_tile


@triton.jit(do_not_specialize=["num_sequences", "first_key"])
def _attend(
    out_ptr,  # [row, head, split, dim]
    log_sums_ptr,  # [row, head, split]: the log2 of the softmax's denominator, with SPLIT
    queries_ptr,
    kv_ptr,
    sinks_ptr,  # [head]
    positions_ptr,
    last_keys_ptr,  # [row]: the last position that it sees
    row_starts_ptr,
    page_starts_ptr,
    pages_ptr,
    num_sequences,
    page_stride,
    head_stride,
    group_size,  # query heads for each KV head
    window,
    first_key,
    score_scale,
    value_scale,
    HAS_SINKS: tl.constexpr,
    SPLIT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Compute one tile of queries' attention over one KV head.

    With `SPLIT`, a program covers only its share of the context, which is called a split.
    """
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    if SPLIT:
        sequence = tl.program_id(0)
        first_row = tl.program_id(0)
    else:
        # Later tiles see more keys, so they start first.
        tile = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, first_row = _find_tile(
            row_starts_ptr, num_sequences, tile, TILE_QUERIES // group_size
        )
    rows_per_tile = TILE_QUERIES // group_size
    num_rows = tl.minimum(rows_per_tile, tl.load(row_starts_ptr + sequence + 1) - first_row)
    if num_rows <= 0:
        return

    # Load the queries. Lane i has row `i // group_size` of the tile, and head `i % group_size`.
    lanes = tl.arange(0, TILE_QUERIES)
    dims = tl.arange(0, PADDED_HEAD_DIM)[None, :]
    lane_mask = lanes < num_rows * group_size
    rows = (first_row + lanes // group_size).to(tl.int64)
    query_ids = (rows * tl.num_programs(1) + kv_head) * group_size + lanes % group_size
    query_mask = lane_mask[:, None] & (dims < HEAD_DIM)
    queries = tl.load(queries_ptr + query_ids[:, None] * HEAD_DIM + dims, query_mask, other=0.0)

    # Find the keys that each query sees, and this split's share of the key blocks.
    first_position = tl.load(positions_ptr + first_row)
    query_positions = (first_position + lanes // group_size)[:, None]
    last_keys = tl.load(last_keys_ptr + rows, lane_mask, other=0)[:, None]
    context_end = tl.load(last_keys_ptr + first_row + num_rows - 1) + 1
    window_starts = tl.maximum(query_positions + 1 - window, first_key)
    earliest_keys = tl.minimum(window_starts, query_positions)  # A query always sees its own key.
    first_block = tl.maximum(first_position + 1 - window, 0) // BLOCK_KEYS
    blocks_per_split = tl.cdiv(tl.cdiv(context_end, BLOCK_KEYS) - first_block, num_splits)
    split_start = (first_block + split * blocks_per_split) * BLOCK_KEYS
    page_table_ptr = pages_ptr + tl.load(page_starts_ptr + sequence)
    head_ptr = kv_ptr + kv_head * head_stride
    split_end = tl.minimum(context_end, split_start + blocks_per_split * BLOCK_KEYS)

    # The maximum starts finite, so that a block with no visible key does not give NaN.
    max_scores = tl.full([TILE_QUERIES], -1e30, tl.float32)
    weight_sums = tl.zeros([TILE_QUERIES], tl.float32)
    if HAS_SINKS:  # A sink is like a key that comes before all others, and has no value.
        sinks = tl.load(sinks_ptr + kv_head * group_size + lanes % group_size)
        max_scores = tl.where(split == 0, sinks * _LOG2_E, max_scores)
        weight_sums = tl.where(split == 0, 1.0, weight_sums)
    value_sums = tl.zeros([TILE_QUERIES, PADDED_HEAD_DIM], tl.float32)
    for block_start in range(split_start, split_end, BLOCK_KEYS):
        key_positions = block_start + tl.arange(0, BLOCK_KEYS)
        page_ptrs = page_table_ptr + key_positions // PAGE_SIZE
        pages = tl.load(page_ptrs, key_positions < context_end, other=0).to(tl.int64)
        token_offsets = pages * page_stride + key_positions % PAGE_SIZE * HEAD_DIM
        key_ptrs = head_ptr + token_offsets[:, None] + dims
        key_mask = (key_positions < context_end)[:, None] & (dims < HEAD_DIM)
        keys = widen(tl.load(key_ptrs, key_mask, other=0)).to(queries.dtype)
        value_ptrs = key_ptrs + PAGE_SIZE * HEAD_DIM
        values = widen(tl.load(value_ptrs, key_mask, other=0)).to(queries.dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * score_scale
        visible = key_positions[None, :] <= last_keys
        visible &= key_positions[None, :] >= earliest_keys
        scores = tl.where(visible, scores, -float("inf"))

        # The sums are relative to the maximum so far, so they shrink when it rises.
        new_max_scores = tl.maximum(max_scores, tl.max(scores, axis=1))
        rescale = tl.exp2(max_scores - new_max_scores)
        weights = tl.exp2(scores - new_max_scores[:, None])
        max_scores = new_max_scores
        weight_sums = weight_sums * rescale + tl.sum(weights, axis=1)
        value_sums = tl.dot(
            weights.to(queries.dtype), values, value_sums * rescale[:, None], input_precision="ieee"
        )

    # A split with no keys must not divide by zero. Its low maximum gives it no weight in the merge.
    weight_sums = tl.where(weight_sums == 0, 1.0, weight_sums)
    out_ids = query_ids * num_splits + split
    out_ptrs = out_ptr + out_ids[:, None] * HEAD_DIM + dims
    tl.store(out_ptrs, value_sums / weight_sums[:, None] * value_scale, query_mask)
    if SPLIT:
        tl.store(log_sums_ptr + out_ids, max_scores + tl.log2(weight_sums), lane_mask)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits(
    out_ptr,
    split_out_ptr,
    log_sums_ptr,
    num_splits,
    MAX_SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
):
    """Merge one query's partial results, one for each split of its context.

    The result is their average, with each weighted by its softmax's denominator.
    """
    query_id = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_HEAD_DIM)
    split_ids = query_id * num_splits + splits
    mask = (splits < num_splits)[:, None] & (dims < HEAD_DIM)[None, :]
    log_sums = tl.load(log_sums_ptr + split_ids, splits < num_splits, other=-float("inf"))
    weights = tl.exp2(log_sums - tl.max(log_sums))
    values = tl.load(split_out_ptr + split_ids[:, None] * HEAD_DIM + dims[None, :], mask, other=0.0)
    out_ptrs = out_ptr + query_id * HEAD_DIM + dims
    average = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out_ptrs, average, dims < HEAD_DIM)
