"""Triton kernels that treat each value alike: activations, and scaling. They compute in float32.

Tensors are contiguous [row, column], and the grid is [row, column block].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.common.activation import GELU_CUBIC, GELU_LINEAR, Activation
from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.gpu.float8 import saturate

_BLOCK_SIZE = 1024
_SQRT_HALF = tl.constexpr(0.5**0.5)
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)


def activate(x: Tensor, activation: Activation, group_ids: Tensor | None = None) -> Tensor:
    """Return the activation of each row, or of its first half times its second half.

    A row whose entry in `group_ids` is negative is neither read nor written.
    """
    num_rows, input_width = x.shape
    width = input_width // 2 if activation.gated else input_width
    out = x.new_empty(num_rows, width)
    _activate[num_rows, ceil_div(width, _BLOCK_SIZE)](
        out_ptr=out,
        x_ptr=x,
        group_ids_ptr=out if group_ids is None else group_ids,  # The kernel needs some pointer.
        width=width,
        alpha=float(activation.alpha),
        limit=float(activation.limit),
        KIND=activation.kind,
        GATED=activation.gated,
        HAS_GROUP_IDS=group_ids is not None,
        BLOCK_SIZE=_BLOCK_SIZE,
    )
    return out


@triton.jit
def _activate(
    out_ptr,
    x_ptr,
    group_ids_ptr,
    width,  # of the output
    alpha,
    limit,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    HAS_GROUP_IDS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Compute one block of columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < width
    if HAS_GROUP_IDS:
        mask &= tl.load(group_ids_ptr + row) >= 0
    if GATED:
        x_ptrs = x_ptr + 2 * row * width + columns
        up = tl.load(x_ptrs + width, mask, other=0.0).to(tl.float32)
    else:
        x_ptrs = x_ptr + row * width + columns
        up = tl.full([BLOCK_SIZE], 1.0, tl.float32)
    x = tl.load(x_ptrs, mask, other=0.0).to(tl.float32)

    if KIND == "silu":
        activated = x * tl.sigmoid(x)
    elif KIND == "gelu":
        activated = 0.5 * x * (1 + tl.erf(x * _SQRT_HALF))
    elif KIND == "clamp":
        activated = tl.where(x > limit, limit, tl.where(x < alpha, alpha, x))
    elif KIND == "gelu_tanh":
        activated = x * tl.sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
    elif KIND == "clamped_silu":
        x = tl.where(x > limit, limit, x)
        activated = x * tl.sigmoid(x * alpha)
        up = saturate(up, limit) + 1
    elif KIND == "sigmoid":
        activated = tl.sigmoid(x)
    elif KIND == "relu2":
        activated = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(KIND == "soft_cap")
        activated = 2 * limit * tl.sigmoid(2 * x / limit) - limit  # tanh(t) = 2 sigmoid(2t) - 1
    tl.store(out_ptr + row * width + columns, activated * up, mask)


def scale_add(x: Tensor, scale: float, addend: Tensor | None) -> Tensor:
    """Return `x * scale + addend`."""
    num_rows, width = x.shape
    out = torch.empty_like(x)
    _scale_add[num_rows, ceil_div(width, _BLOCK_SIZE)](
        out_ptr=out,
        x_ptr=x,
        addend_ptr=x if addend is None else addend,  # The kernel needs some pointer.
        scale=float(scale),
        width=width,
        HAS_ADDEND=addend is not None,
        BLOCK_SIZE=_BLOCK_SIZE,
    )
    return out


@triton.jit
def _scale_add(
    out_ptr, x_ptr, addend_ptr, scale, width, HAS_ADDEND: tl.constexpr, BLOCK_SIZE: tl.constexpr
):
    """Compute one block of columns of one row."""
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    mask = columns < width
    total = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32) * scale
    if HAS_ADDEND:
        total += tl.load(addend_ptr + offsets, mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + offsets, total, mask)
