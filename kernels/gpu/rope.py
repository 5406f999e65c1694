"""Norms and rotates queries and keys in float32, and writes keys and values to the pool.

A row holds all query heads, then all key heads, then all value heads. The grid is [row, KV head],
and a layer's view of the pool is [page, KV head, K/V, token, dim]. A head is handled as pairs of a
low and a high dimension, which rope turns together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.batch import NUM_ROPE_AXES
from splitserve.kernels.gpu.float8 import as_bytes, narrow, saturate
from splitserve.kernels.gpu.matmul import MAX_REGISTERS
from splitserve.kernels.gpu.staging import StagedBatch
from splitserve.kernels.operands import Attention


def rope_and_store(qkv: Tensor, layer: Attention, inputs: StagedBatch) -> Tensor:
    """Norm and rotate queries and keys, write keys and values to the pool, and return queries."""
    kv = layer.kv
    _, num_kv_heads, _, page_size, head_dim = kv.shape
    group_size = layer.num_heads // num_kv_heads
    padded_half_dim = triton.next_power_of_2(head_dim // 2)
    padded_group_size = triton.next_power_of_2(group_size)
    queries = qkv.new_empty(len(qkv), layer.num_heads * head_dim)
    query_norm = layer.query_norm
    key_norm = layer.key_norm
    value_norm = layer.value_norm
    # Where an operand is absent, the kernel still needs some pointer, and is given `qkv`.
    _rope_and_store[len(qkv), num_kv_heads](
        queries_ptr=queries,
        qkv_ptr=qkv,
        kv_ptr=as_bytes(kv),
        rope_ptr=layer.rope if layer.rope.numel() else qkv,
        rope_axes_ptr=qkv if layer.rope_axes is None else layer.rope_axes,
        rope_positions_ptr=inputs.rope_positions,
        query_scales_ptr=qkv if layer.query_scales is None else layer.query_scales,
        query_norm_ptr=query_norm.weight if query_norm else qkv,
        query_eps=query_norm.eps if query_norm else 0.0,
        key_norm_ptr=key_norm.weight if key_norm else qkv,
        key_eps=key_norm.eps if key_norm else 0.0,
        value_norm_ptr=value_norm.weight if value_norm else qkv,
        value_eps=value_norm.eps if value_norm else 0.0,
        positions_ptr=inputs.positions,
        sequences_ptr=inputs.sequences,
        page_starts_ptr=inputs.page_starts,
        pages_ptr=inputs.pages_of(layer),
        num_real_rows_ptr=inputs.num_real_rows,
        row_width=qkv.shape[1],
        page_stride=kv.stride(0),
        head_stride=kv.stride(1),
        group_size=group_size,
        inverse_key_scale=1 / layer.key_scale,
        inverse_value_scale=1 / layer.value_scale,
        max_kv_value=torch.finfo(kv.dtype).max,
        NUM_AXES=1 if layer.rope_axes is None else NUM_ROPE_AXES,
        HAS_QUERY_SCALES=layer.query_scales is not None,
        HAS_QUERY_NORM=query_norm is not None,
        HAS_KEY_NORM=key_norm is not None,
        HAS_VALUE_NORM=value_norm is not None,
        STORES_KV=not layer.shares_kv,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        ROTARY_DIM=layer.rotary_dim or head_dim,
        NUM_PAIRS=layer.rope.shape[1] // 2,
        PADDED_HALF_DIM=padded_half_dim,
        PADDED_GROUP_SIZE=padded_group_size,
        num_warps=2,
        maxnreg=MAX_REGISTERS,
    )
    return queries


def rotate(x: Tensor, rope: Tensor, head_dim: int, inputs: StagedBatch) -> Tensor:
    """Apply rope to the start of each head, in place, and return `x`."""
    num_heads = x.shape[1] // head_dim
    num_pairs = rope.shape[1] // 2
    _rotate_heads[(len(x),)](
        x_ptr=x,
        rope_ptr=rope,
        positions_ptr=inputs.positions,
        num_heads=num_heads,
        head_dim=head_dim,
        num_pairs=num_pairs,
        PADDED_HEADS=triton.next_power_of_2(num_heads),
        PADDED_PAIRS=triton.next_power_of_2(num_pairs),
        num_warps=8,
        maxnreg=MAX_REGISTERS,
    )
    return x


def store_keys(x: Tensor, keys: Tensor, inputs: StagedBatch) -> None:
    """Write each row to a view of the pool that is [page, token, dim]."""
    _, page_size, width = keys.shape
    _store_keys[(len(x),)](
        x_ptr=x,
        keys_ptr=as_bytes(keys),
        positions_ptr=inputs.positions,
        sequences_ptr=inputs.sequences,
        page_starts_ptr=inputs.page_starts,
        pages_ptr=inputs.pages,
        num_real_rows_ptr=inputs.num_real_rows,
        page_stride=keys.stride(0),
        page_size=page_size,
        width=width,
        max_kv_value=torch.finfo(keys.dtype).max,
        PADDED_WIDTH=triton.next_power_of_2(width),
    )


@triton.jit
def _rotate_heads(
    x_ptr,
    rope_ptr,
    positions_ptr,
    num_heads,
    head_dim,
    num_pairs,
    PADDED_HEADS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
):
    """Turn all the heads of one row."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    cos_ptrs = rope_ptr + tl.load(positions_ptr + row).to(tl.int64) * 2 * num_pairs + pairs
    low_ptrs = x_ptr + (row * num_heads + heads) * head_dim + pairs
    mask = (heads < num_heads) & (pairs < num_pairs)
    low, high = _rotate(
        low=tl.load(low_ptrs, mask, other=0.0).to(tl.float32),
        high=tl.load(low_ptrs + num_pairs, mask, other=0.0).to(tl.float32),
        cos=tl.load(cos_ptrs, pairs < num_pairs, other=0.0),
        sin=tl.load(cos_ptrs + num_pairs, pairs < num_pairs, other=0.0),
    )
    tl.debug_barrier()  # In a small tile, several threads read the same place.
    tl.store(low_ptrs, low, mask)
    tl.store(low_ptrs + num_pairs, high, mask)


@triton.jit
def _store_keys(
    x_ptr,
    keys_ptr,
    positions_ptr,
    sequences_ptr,
    page_starts_ptr,
    pages_ptr,
    num_real_rows_ptr,
    page_stride,
    page_size,
    width,
    max_kv_value,
    PADDED_WIDTH: tl.constexpr,
):
    """Store one row, unless it only pads the batch."""
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED_WIDTH)
    mask = (dims < width) & (row < tl.load(num_real_rows_ptr))
    position = tl.load(positions_ptr + row)
    page_table_ptr = pages_ptr + tl.load(page_starts_ptr + tl.load(sequences_ptr + row))
    page = tl.load(page_table_ptr + position // page_size).to(tl.int64)
    key = tl.load(x_ptr + row * width + dims, mask, other=0.0).to(tl.float32)
    key_ptr = keys_ptr + page * page_stride + position % page_size * width
    _store_in_pool(key_ptr + dims, key, mask, keys_ptr, max_kv_value)


@triton.jit
def _load_normed(
    head_ptrs,  # [head, 1]: the start of each head
    low_dims,
    high_dims,
    head_mask,
    dim_mask,
    norm_ptr,
    eps,
    HAS_NORM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
):
    """Load some heads, apply the RMS norm, and return their low and their high dimensions."""
    low = tl.load(head_ptrs + low_dims, head_mask & dim_mask, other=0.0).to(tl.float32)
    high = tl.load(head_ptrs + high_dims, head_mask & dim_mask, other=0.0).to(tl.float32)
    if HAS_NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        low *= scale * tl.load(norm_ptr + low_dims, dim_mask, other=0.0)
        high *= scale * tl.load(norm_ptr + high_dims, dim_mask, other=0.0)
    return low, high


@triton.jit
def _rotate(low, high, cos, sin):
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _store_in_pool(pointers, values, mask, kv_ptr, max_kv_value):
    tl.store(pointers, narrow(saturate(values, max_kv_value), kv_ptr), mask)


@triton.jit
def _rope_and_store(
    queries_ptr,
    qkv_ptr,
    kv_ptr,
    rope_ptr,  # [position, 2 * pair]: the cosines, then the sines
    rope_axes_ptr,  # [pair], with several axes
    rope_positions_ptr,  # [row, axis], likewise
    query_scales_ptr,  # [position]
    query_norm_ptr,
    query_eps,
    key_norm_ptr,
    key_eps,
    value_norm_ptr,
    value_eps,
    positions_ptr,
    sequences_ptr,
    page_starts_ptr,
    pages_ptr,
    num_real_rows_ptr,
    row_width,
    page_stride,
    head_stride,
    group_size,  # query heads for each KV head
    inverse_key_scale,
    inverse_value_scale,
    max_kv_value,
    NUM_AXES: tl.constexpr,
    HAS_QUERY_SCALES: tl.constexpr,
    HAS_QUERY_NORM: tl.constexpr,
    HAS_KEY_NORM: tl.constexpr,
    HAS_VALUE_NORM: tl.constexpr,
    STORES_KV: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,  # The pairs after these are not turned.
    PADDED_HALF_DIM: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
):
    """Apply the norms and RoPE to one KV head of one row, and store its key and value.

    The query heads that share this KV head are rotated too, and written to `queries_ptr`.
    """
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    num_kv_heads = tl.num_programs(1)
    position = tl.load(positions_ptr + row).to(tl.int64)
    row_ptr = qkv_ptr + row * row_width

    pairs = tl.arange(0, PADDED_HALF_DIM)[None, :]
    dim_mask = pairs < HEAD_DIM // 2
    if ROTARY_DIM == HEAD_DIM:
        low_dims = pairs
        high_dims = pairs + HEAD_DIM // 2
    else:  # The dimensions beyond rope's are paired among themselves.
        in_rope = pairs < ROTARY_DIM // 2
        low_dims = tl.where(in_rope, pairs, pairs + ROTARY_DIM // 2)
        high_dims = tl.where(in_rope, pairs + ROTARY_DIM // 2, pairs + HEAD_DIM // 2)
    if NUM_AXES == 1:
        rope_positions = position
    else:
        axes = tl.load(rope_axes_ptr + pairs, pairs < NUM_PAIRS, other=0)
        rope_positions = tl.load(rope_positions_ptr + row * NUM_AXES + axes).to(tl.int64)
    cos_ptrs = rope_ptr + rope_positions * 2 * NUM_PAIRS + pairs
    cos = tl.load(cos_ptrs, pairs < NUM_PAIRS, other=1.0)
    sin = tl.load(cos_ptrs + NUM_PAIRS, pairs < NUM_PAIRS, other=0.0)

    heads_in_group = tl.arange(0, PADDED_GROUP_SIZE)[:, None]
    query_offsets = (kv_head * group_size + heads_in_group) * HEAD_DIM
    in_group = heads_in_group < group_size
    low, high = _load_normed(
        head_ptrs=row_ptr + query_offsets,
        low_dims=low_dims,
        high_dims=high_dims,
        head_mask=in_group,
        dim_mask=dim_mask,
        norm_ptr=query_norm_ptr,
        eps=query_eps,
        HAS_NORM=HAS_QUERY_NORM,
        HEAD_DIM=HEAD_DIM,
    )
    low, high = _rotate(low, high, cos, sin)
    if HAS_QUERY_SCALES:
        query_scale = tl.load(query_scales_ptr + position)
        low *= query_scale
        high *= query_scale
    out_ptrs = queries_ptr + row * group_size * num_kv_heads * HEAD_DIM + query_offsets
    tl.store(out_ptrs + low_dims, low, in_group & dim_mask)
    tl.store(out_ptrs + high_dims, high, in_group & dim_mask)

    # The rows that pad a batch to a graph's size must not write to the pool.
    if STORES_KV and row < tl.load(num_real_rows_ptr):
        key_ptr = row_ptr + (group_size * num_kv_heads + kv_head) * HEAD_DIM
        key_low, key_high = _load_normed(
            head_ptrs=key_ptr,
            low_dims=low_dims,
            high_dims=high_dims,
            head_mask=dim_mask,
            dim_mask=dim_mask,
            norm_ptr=key_norm_ptr,
            eps=key_eps,
            HAS_NORM=HAS_KEY_NORM,
            HEAD_DIM=HEAD_DIM,
        )
        key_low, key_high = _rotate(key_low, key_high, cos, sin)
        value_low, value_high = _load_normed(
            head_ptrs=key_ptr + num_kv_heads * HEAD_DIM,
            low_dims=low_dims,
            high_dims=high_dims,
            head_mask=dim_mask,
            dim_mask=dim_mask,
            norm_ptr=value_norm_ptr,
            eps=value_eps,
            HAS_NORM=HAS_VALUE_NORM,
            HEAD_DIM=HEAD_DIM,
        )
        key_low *= inverse_key_scale
        key_high *= inverse_key_scale
        value_low *= inverse_value_scale
        value_high *= inverse_value_scale

        sequence = tl.load(sequences_ptr + row)
        page_table_ptr = pages_ptr + tl.load(page_starts_ptr + sequence)
        page = tl.load(page_table_ptr + position // PAGE_SIZE).to(tl.int64)
        head_ptr = kv_ptr + page * page_stride + kv_head * head_stride
        key_slot_ptr = head_ptr + position % PAGE_SIZE * HEAD_DIM
        value_slot_ptr = key_slot_ptr + PAGE_SIZE * HEAD_DIM
        _store_in_pool(key_slot_ptr + low_dims, key_low, dim_mask, kv_ptr, max_kv_value)
        _store_in_pool(key_slot_ptr + high_dims, key_high, dim_mask, kv_ptr, max_kv_value)
        _store_in_pool(value_slot_ptr + low_dims, value_low, dim_mask, kv_ptr, max_kv_value)
        _store_in_pool(value_slot_ptr + high_dims, value_high, dim_mask, kv_ptr, max_kv_value)
