"""Norms and rotates queries and keys, and writes keys and values to the pool.

`spans.py` describes how they lie in a page.
"""

from typing import Any

from splitserve.kernels.batch import NUM_ROPE_AXES, Batch
from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.op import Op, floats, integers, row_of
from splitserve.kernels.cpu.products.tile import panel_index
from splitserve.kernels.cpu.rowwise import copy, rms_norm
from splitserve.kernels.cpu.simd import advance, cast
from splitserve.kernels.cpu.storage import items, narrow


@kernel
def rope_and_store(op: Op, kv: Pointer, batch: Batch, row: int, scratch: Pointer) -> None:
    """Apply rope to one row. Write its queries to `op.out`, and its keys and values to the pool."""
    layer = op.attention
    qkv = row_of(op.x, row)
    queries = row_of(op.out, row)
    head_dim = layer.head_dim
    position = batch.positions[row]
    cosines = _cosines_of(layer, batch, row, advance(scratch, 3 * head_dim))
    for column in range(0, op.out.width, head_dim):
        query = advance(queries, column)
        _copy_normed(query, advance(qkv, column), head_dim, op.query_norm)
        _rotate(query, layer, cosines)
    if layer.query_scales:
        query_scale = floats(layer.query_scales)[position]
        for column in range(op.out.width):
            queries[column] *= query_scale
    if layer.shares_kv:
        return

    page, slot = _place_of(layer, kv, batch, row)
    key = scratch
    value = advance(scratch, head_dim)
    narrowed = advance(value, head_dim)
    for kv_head in range(layer.num_kv_heads):
        raw_key = advance(qkv, (layer.num_heads + kv_head) * head_dim)
        raw_value = advance(raw_key, layer.num_kv_heads * head_dim)
        _copy_normed(key, raw_key, head_dim, op.key_norm)
        _copy_normed(value, raw_value, head_dim, op.value_norm)
        _rotate(key, layer, cosines)
        if layer.key_scale != 1 or layer.value_scale != 1:
            for dim in range(head_dim):
                key[dim] /= layer.key_scale
                value[dim] /= layer.value_scale
        page_keys = advance(page, kv_head * layer.head_stride)
        _store_key(page_keys, slot, key, layer, narrowed)
        _store_value(advance(page_keys, layer.page_size * head_dim), slot, value, layer, narrowed)


@kernel
def _store_key(keys: Pointer, slot: int, key: Pointer, layer: Any, scratch: Pointer) -> None:
    narrowed = _narrow_all(key, layer.head_dim, keys, scratch)
    page_size = layer.page_size
    for dim in range(layer.head_dim):
        items(keys)[panel_index(keys, dim, slot, page_size)] = narrowed[dim]


@kernel
def _store_value(values: Pointer, slot: int, value: Pointer, layer: Any, scratch: Pointer) -> None:
    head_dim = layer.head_dim
    narrowed = _narrow_all(value, head_dim, values, scratch)
    for dim in range(head_dim):
        items(values)[panel_index(values, slot, dim, head_dim)] = narrowed[dim]


@kernel
def _narrow_all(x: Pointer, width: int, kv: Pointer, scratch: Pointer) -> Pointer:
    """Round values to the pool's type, side by side, so that the loop can use vectors."""
    narrowed = items(cast(scratch, kv))
    for column in range(width):
        narrowed[column] = narrow(x[column], kv)
    return narrowed


@kernel
def rotate(op: Op, batch: Batch, row: int) -> None:
    """Apply rope to each head of a row, in place."""
    cosines = _table_row(op.attention, batch.positions[row])
    for column in range(0, op.x.width, op.attention.head_dim):
        _rotate(advance(row_of(op.x, row), column), op.attention, cosines)


@kernel
def store_keys(op: Op, kv: Pointer, batch: Batch, row: int, scratch: Pointer) -> None:
    """Write a row to the pool, as its token's only key."""
    page, slot = _place_of(op.attention, kv, batch, row)
    _store_key(page, slot, row_of(op.x, row), op.attention, scratch)


@kernel
def _place_of(layer: Any, kv: Pointer, batch: Batch, row: int) -> tuple[Pointer, int]:
    """Return the page of a row's token in a layer's pool, and the token's slot there."""
    page_index, slot = divmod(batch.positions[row], layer.page_size)
    pages = batch.state_pages if layer.in_state_pool else batch.pages
    page_id = pages[batch.page_starts[batch.sequences[row]] + page_index]
    return advance(kv, page_id * layer.page_stride), slot


@kernel
def _copy_normed(out: Pointer, head: Pointer, head_dim: int, norm: Any) -> None:
    """Copy one head, through a norm if there is one."""
    if norm.weight:
        rms_norm(out, head, head_dim, norm)
    else:
        copy(out, head, head_dim)


@kernel
def _table_row(layer: Any, position: int) -> Pointer:
    return advance(floats(layer.rope), position * 2 * layer.num_pairs)


@kernel
def _cosines_of(layer: Any, batch: Batch, row: int, scratch: Pointer) -> Pointer:
    """Return a row's cosines and sines. Under M-RoPE they are gathered into `scratch`."""
    if not layer.rope_axes or not len(batch.rope_positions):
        return _table_row(layer, batch.positions[row])
    for pair in range(layer.num_pairs):
        axis = integers(layer.rope_axes)[pair]
        cosines = _table_row(layer, batch.rope_positions[NUM_ROPE_AXES * row + axis])
        scratch[pair] = cosines[pair]
        scratch[layer.num_pairs + pair] = cosines[layer.num_pairs + pair]
    return scratch


@kernel
def _rotate(head: Pointer, layer: Any, cosines: Pointer) -> None:
    """Apply rope to one head, in place. The sines follow the cosines."""
    sines = advance(cosines, layer.num_pairs)
    partners = advance(head, layer.pair_distance)
    for pair in range(layer.num_pairs):
        low = head[pair]
        high = partners[pair]
        cos = cosines[pair]
        sin = sines[pair]
        head[pair] = low * cos - high * sin
        partners[pair] = high * cos + low * sin
