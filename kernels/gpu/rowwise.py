"""Triton kernels that work on one row at a time, in float32.

Activations are contiguous [row, column] tensors.

- `_add_rms_norm` needs a whole row at once, so its grid is [row].
- `_silu_mul` reads rows that hold the gate and then the up projection. Its grid is
  [row, column block].
- `_rope_and_store` reads rows that hold all query heads, then all key heads, then all value heads.
  Its grid is [row, KV head], and it writes to the pool, which is [page, KV head, K/V, token, dim].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.gpu.float8 import as_bytes, narrow, saturate
from splitserve.kernels.gpu.staging import StagedBatch
from splitserve.kernels.interface import Attention, Norm

_SILU_BLOCK_SIZE = 1024
_NORM_COLUMNS_PER_WARP = 512
_MAX_NORM_WARPS = 16


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return `norm(x + residual)` and `x + residual`. The sum overwrites `residual`."""
    out = torch.empty_like(x)
    total = x if residual is None else residual
    width = x.shape[1]
    padded_width = triton.next_power_of_2(width)
    _add_rms_norm[(len(x),)](
        out_ptr=out,
        x_ptr=x,
        residual_ptr=total,
        weight_ptr=norm.weight,
        eps=norm.eps,
        width=width,
        HAS_RESIDUAL=residual is not None,
        PADDED_WIDTH=padded_width,
        num_warps=min(_MAX_NORM_WARPS, max(1, padded_width // _NORM_COLUMNS_PER_WARP)),
    )
    return out, total


@triton.jit
def _add_rms_norm(
    out_ptr,
    x_ptr,
    residual_ptr,
    weight_ptr,
    eps,
    width,
    HAS_RESIDUAL: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    """Add one row to its residual, and normalize the sum."""
    columns = tl.arange(0, PADDED_WIDTH)
    mask = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    if HAS_RESIDUAL:
        total += tl.load(residual_ptr + offsets, mask, other=0.0).to(tl.float32)
        tl.store(residual_ptr + offsets, total, mask)
    scale = tl.rsqrt(tl.sum(total * total) / width + eps)
    out_ptrs = out_ptr + offsets
    normed = total * scale * tl.load(weight_ptr + columns, mask, other=0.0)
    tl.store(out_ptrs, normed, mask)


def silu_mul(gate_up: Tensor, group_ids: Tensor | None = None) -> Tensor:
    """Return SiLU of each row's first half, times its second half.

    A row whose entry in `group_ids` is negative is neither read nor written.
    """
    num_rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_rows, width)
    _silu_mul[num_rows, ceil_div(width, _SILU_BLOCK_SIZE)](
        out_ptr=out,
        gate_up_ptr=gate_up,
        group_ids_ptr=out if group_ids is None else group_ids,  # The kernel needs some pointer.
        width=width,
        HAS_GROUP_IDS=group_ids is not None,
        BLOCK_SIZE=_SILU_BLOCK_SIZE,
    )
    return out


@triton.jit
def _silu_mul(
    out_ptr,
    gate_up_ptr,
    group_ids_ptr,
    width,
    HAS_GROUP_IDS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Compute `silu(gate) * up` for one block of columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < width
    gate_ptrs = gate_up_ptr + 2 * row * width + columns
    if HAS_GROUP_IDS:
        mask &= tl.load(group_ids_ptr + row) >= 0
    gate = tl.load(gate_ptrs, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_ptrs + width, mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * width + columns, gate * tl.sigmoid(gate) * up, mask)


def rope_and_store(qkv: Tensor, layer: Attention, inputs: StagedBatch) -> Tensor:
    """Norm and rotate queries and keys, write keys and values to the pool, and return queries."""
    kv = layer.kv
    _, num_kv_heads, _, page_size, head_dim = kv.shape
    group_size = layer.num_heads // num_kv_heads
    queries = qkv.new_empty(len(qkv), layer.num_heads * head_dim)
    query_norm = layer.query_norm
    key_norm = layer.key_norm
    _rope_and_store[len(qkv), num_kv_heads](
        queries_ptr=queries,
        qkv_ptr=qkv,
        kv_ptr=as_bytes(kv),
        rope_ptr=layer.rope,
        # Without a norm, the kernel still needs some pointer.
        query_norm_ptr=query_norm.weight if query_norm else layer.rope,
        query_eps=query_norm.eps if query_norm else 0.0,
        key_norm_ptr=key_norm.weight if key_norm else layer.rope,
        key_eps=key_norm.eps if key_norm else 0.0,
        positions_ptr=inputs.positions,
        sequences_ptr=inputs.sequences,
        page_starts_ptr=inputs.page_starts,
        pages_ptr=inputs.pages,
        num_real_rows_ptr=inputs.num_real_rows,
        page_stride=kv.stride(0),
        head_stride=kv.stride(1),
        group_size=group_size,
        max_kv_value=torch.finfo(kv.dtype).max,
        HAS_QUERY_NORM=query_norm is not None,
        HAS_KEY_NORM=key_norm is not None,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        PADDED_HALF_DIM=triton.next_power_of_2(head_dim // 2),
        PADDED_GROUP_SIZE=triton.next_power_of_2(group_size),
        num_warps=2,
    )
    return queries


@triton.jit
def _norm_and_rotate(
    head_ptrs,  # [head, PADDED_HALF_DIM]: the first half of each head
    mask,
    norm_ptr,
    eps,
    cos,
    sin,
    HAS_NORM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HALF_DIM: tl.constexpr,
):
    """Load some heads, apply the RMS norm and RoPE, and return their first and second halves."""
    low = tl.load(head_ptrs, mask, other=0.0).to(tl.float32)
    high = tl.load(head_ptrs + HEAD_DIM // 2, mask, other=0.0).to(tl.float32)
    if HAS_NORM:
        dims = tl.arange(0, PADDED_HALF_DIM)[None, :]
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / HEAD_DIM + eps)[:, None]
        low *= scale * tl.load(norm_ptr + dims, dims < HEAD_DIM // 2, other=0.0)
        high *= scale * tl.load(norm_ptr + HEAD_DIM // 2 + dims, dims < HEAD_DIM // 2, other=0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _rope_and_store(
    queries_ptr,
    qkv_ptr,
    kv_ptr,
    rope_ptr,  # [position, dim]: the cosines, then the sines
    query_norm_ptr,
    query_eps,
    key_norm_ptr,
    key_eps,
    positions_ptr,
    sequences_ptr,
    page_starts_ptr,
    pages_ptr,
    num_real_rows_ptr,
    page_stride,
    head_stride,
    group_size,  # query heads for each KV head
    max_kv_value,
    HAS_QUERY_NORM: tl.constexpr,
    HAS_KEY_NORM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HALF_DIM: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
):
    """Apply the norms and RoPE to one KV head of one row, and store its key and value.

    The query heads that share this KV head are rotated too, and written to `queries_ptr`.
    """
    HALF_DIM: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    num_kv_heads = tl.num_programs(1)
    position = tl.load(positions_ptr + row).to(tl.int64)
    dims = tl.arange(0, PADDED_HALF_DIM)[None, :]
    dim_mask = dims < HALF_DIM
    # For each KV head, a row has a group of query heads, a key and a value.
    row_ptr = qkv_ptr + row * (group_size + 2) * num_kv_heads * HEAD_DIM
    cos = tl.load(rope_ptr + position * HEAD_DIM + dims, dim_mask, other=0.0)
    sin = tl.load(rope_ptr + position * HEAD_DIM + HALF_DIM + dims, dim_mask, other=0.0)

    heads_in_group = tl.arange(0, PADDED_GROUP_SIZE)[:, None]
    query_offsets = (kv_head * group_size + heads_in_group) * HEAD_DIM + dims
    query_mask = (heads_in_group < group_size) & dim_mask
    query_low, query_high = _norm_and_rotate(
        head_ptrs=row_ptr + query_offsets,
        mask=query_mask,
        norm_ptr=query_norm_ptr,
        eps=query_eps,
        cos=cos,
        sin=sin,
        HAS_NORM=HAS_QUERY_NORM,
        HEAD_DIM=HEAD_DIM,
        PADDED_HALF_DIM=PADDED_HALF_DIM,
    )
    out_ptrs = queries_ptr + row * group_size * num_kv_heads * HEAD_DIM + query_offsets
    tl.store(out_ptrs, query_low, query_mask)
    tl.store(out_ptrs + HALF_DIM, query_high, query_mask)

    # The rows that pad a batch to a graph's size must not write to the pool.
    if row < tl.load(num_real_rows_ptr):
        key_ptrs = row_ptr + (group_size * num_kv_heads + kv_head) * HEAD_DIM + dims
        key_low, key_high = _norm_and_rotate(
            head_ptrs=key_ptrs,
            mask=dim_mask,
            norm_ptr=key_norm_ptr,
            eps=key_eps,
            cos=cos,
            sin=sin,
            HAS_NORM=HAS_KEY_NORM,
            HEAD_DIM=HEAD_DIM,
            PADDED_HALF_DIM=PADDED_HALF_DIM,
        )
        sequence = tl.load(sequences_ptr + row)
        page_table_ptr = pages_ptr + tl.load(page_starts_ptr + sequence)
        page = tl.load(page_table_ptr + position // PAGE_SIZE).to(tl.int64)
        head_ptr = kv_ptr + page * page_stride + kv_head * head_stride
        slot_ptrs = head_ptr + position % PAGE_SIZE * HEAD_DIM + dims
        tl.store(slot_ptrs, narrow(saturate(key_low, max_kv_value), kv_ptr), dim_mask)
        tl.store(slot_ptrs + HALF_DIM, narrow(saturate(key_high, max_kv_value), kv_ptr), dim_mask)
        for half in tl.static_range(2):
            value_ptrs = key_ptrs + num_kv_heads * HEAD_DIM + half * HALF_DIM
            value = tl.load(value_ptrs, dim_mask, other=0.0).to(tl.float32)
            stored = narrow(saturate(value, max_kv_value), kv_ptr)
            tl.store(slot_ptrs + PAGE_SIZE * HEAD_DIM + half * HALF_DIM, stored, dim_mask)
