"""Triton kernels that work on one row at a time, in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.float8 import as_bytes, narrow
from splitserve.kernels.gpu.staging import Staged
from splitserve.kernels.interface import Attention, Norm

_SILU_BLOCK = 1024


def add_rms_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    out, total, width = torch.empty_like(x), x if residual is None else residual, x.shape[1]
    block = triton.next_power_of_2(width)
    _add_rms_norm[(len(x),)](
        out, x, total, norm.weight, norm.eps, width,
        ADD=residual is not None, BLOCK=block, num_warps=min(16, max(1, block // 512)),
    )  # fmt: skip
    return out, total


@triton.jit
def _add_rms_norm(out, x, residual, weight, eps, width, ADD: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, cells = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(x + cells, inside, 0.0).to(tl.float32)
    if ADD:
        total += tl.load(residual + cells, inside, 0.0).to(tl.float32)
        tl.store(residual + cells, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / width + eps)
    tl.store(out + cells, total * scale * tl.load(weight + columns, inside, 0.0), inside)


def silu_mul(gate_up: Tensor, chosen: Tensor | None = None) -> Tensor:
    """A row whose `chosen` is negative is neither read nor written."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _silu_mul[rows, triton.cdiv(width, _SILU_BLOCK)](
        out, gate_up, out if chosen is None else chosen, width,
        SKIP=chosen is not None, BLOCK=_SILU_BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def _silu_mul(out, gate_up, chosen, width, SKIP: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < width, gate_up + 2 * row * width + columns
    if SKIP:
        inside &= tl.load(chosen + row) >= 0
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + width, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


def rope_and_store(qkv: Tensor, layer: Attention, inputs: Staged) -> Tensor:
    kv, (_, kv_heads, _, page_size, head_dim) = layer.kv, layer.kv.shape
    queries, group = qkv.new_empty(len(qkv), layer.heads * head_dim), layer.heads // kv_heads
    norms = [
        (norm.weight, norm.eps) if norm else (layer.rope, 0.0)
        for norm in (layer.query_norm, layer.key_norm)
    ]
    _rope_and_store[len(qkv), kv_heads](
        queries, qkv, as_bytes(kv), layer.rope, *norms[0], *norms[1],
        inputs.positions, inputs.sequences, inputs.page_starts, inputs.pages, inputs.live_rows,
        kv.stride(0), kv.stride(1), group, torch.finfo(kv.dtype).max,
        QUERY_NORM=layer.query_norm is not None, KEY_NORM=layer.key_norm is not None,
        PAGE=page_size, DIM=head_dim, HALF=triton.next_power_of_2(head_dim // 2),
        GROUP=triton.next_power_of_2(group), num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit
def _rotated(
    heads, inside, weight, eps, cos, sin, NORM: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr
):
    """Both halves of each head, normed and rotated. `heads` is [head, HALF] pointers."""
    low = tl.load(heads, inside, 0.0).to(tl.float32)
    high = tl.load(heads + DIM // 2, inside, 0.0).to(tl.float32)
    if NORM:
        dims = tl.arange(0, HALF)[None, :]
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / DIM + eps)[:, None]
        low *= scale * tl.load(weight + dims, dims < DIM // 2, 0.0)
        high *= scale * tl.load(weight + DIM // 2 + dims, dims < DIM // 2, 0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def saturated(x, largest):
    """Unlike a minimum and a maximum, this lets NaN through."""
    return tl.where(x > largest, largest, tl.where(x < -largest, -largest, x))


@triton.jit
def _rope_and_store(
    queries, qkv, kv, rope, query_weight, query_eps, key_weight, key_eps,
    positions, sequences, page_starts, pages, live_rows, page_stride, head_stride, group, largest,
    QUERY_NORM: tl.constexpr, KEY_NORM: tl.constexpr,
    PAGE: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """One row's KV head, and the query heads that share it."""
    row, kv_head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    position, dims = tl.load(positions + row).to(tl.int64), tl.arange(0, HALF)[None, :]
    in_half, source = dims < DIM // 2, qkv + row * (group + 2) * kv_heads * DIM
    cos = tl.load(rope + position * DIM + dims, in_half, 0.0)
    sin = tl.load(rope + position * DIM + DIM // 2 + dims, in_half, 0.0)

    members = tl.arange(0, GROUP)[:, None]
    cells, inside = (kv_head * group + members) * DIM + dims, (members < group) & in_half
    low, high = _rotated(
        source + cells, inside, query_weight, query_eps, cos, sin, QUERY_NORM, DIM, HALF
    )
    target = queries + row * group * kv_heads * DIM + cells
    tl.store(target, low, inside)
    tl.store(target + DIM // 2, high, inside)

    if row < tl.load(live_rows):
        key = source + (group * kv_heads + kv_head) * DIM + dims
        key_low, key_high = _rotated(
            key, in_half, key_weight, key_eps, cos, sin, KEY_NORM, DIM, HALF
        )
        page = tl.load(pages + tl.load(page_starts + tl.load(sequences + row)) + position // PAGE)
        slot = (
            kv
            + page.to(tl.int64) * page_stride
            + kv_head * head_stride
            + position % PAGE * DIM
            + dims
        )
        tl.store(slot, narrow(saturated(key_low, largest), kv), in_half)
        tl.store(slot + DIM // 2, narrow(saturated(key_high, largest), kv), in_half)
        for half in tl.static_range(2):
            value = tl.load(key + kv_heads * DIM + half * (DIM // 2), in_half, 0.0).to(tl.float32)
            stored = narrow(saturated(value, largest), kv)
            tl.store(slot + PAGE * DIM + half * (DIM // 2), stored, in_half)
