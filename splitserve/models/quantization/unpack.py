"""Reads the matrices of checkpoints that were published quantized: AWQ, GPTQ and FP8."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from splitserve.common.arithmetic import ceil_div
from splitserve.kernels.quantized import Quantized
from splitserve.models.quantization.config import QuantConfig

TensorReader: TypeAlias = Callable[[str], Tensor | None]
"""Reads a module's tensor by the last part of its name, such as `qweight`.

It returns None if the module has no such tensor.
"""

_INT4_PER_WORD = 8
# The nibble of an AWQ word that holds each of eight neighbouring columns.
_AWQ_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(
    config: QuantConfig, *, read_tensor: TensorReader, out_features: int, in_features: int
) -> Quantized | None:
    """Return a module's matrix, or None if the checkpoint left this module unquantized.

    Raise ValueError if its tensors do not fit together.
    """
    if config.method == "fp8":
        return _unpack_fp8(read_tensor, config.weight_block_size)
    words = read_tensor("qweight")
    if words is None:
        return None
    # The zero points and the scales are stored as [group, out].
    zeros = _split_words(_read_required(read_tensor, "qzeros"), config.bits)
    scales = _read_required(read_tensor, "scales")
    if config.method == "awq":
        codes = _undo_awq_order(_split_words(words, config.bits)).T
        zeros = _undo_awq_order(zeros)
        column_groups = None
    else:
        codes = _split_words(words.T, config.bits)
        max_code = (1 << config.bits) - 1
        zeros = (zeros + config.zero_point_offset) & max_code
        column_groups = read_tensor("g_idx")
    if zeros.shape != scales.shape or scales.shape[1] != out_features:
        raise ValueError(f"its zeros and scales are {tuple(zeros.shape)}, {tuple(scales.shape)}")

    num_groups = len(scales)
    if column_groups is None:
        column_order = None
        group_size, remainder = divmod(in_features, num_groups)
        if remainder != 0:
            raise ValueError("its groups differ in size")
    else:
        codes, group_size, column_order = _gather_groups(codes, column_groups, in_features)
    if ceil_div(in_features, group_size) != num_groups or group_size % _INT4_PER_WORD != 0:
        raise ValueError(f"it has {num_groups} scales for groups of {group_size}")
    return Quantized(
        format="int4" if config.bits == 4 else "int8",
        codes=codes,
        zeros=zeros.T,
        scales=scales.T.float(),
        group_size=group_size,
        order=column_order,
    )


def _read_required(read_tensor: TensorReader, name: str) -> Tensor:
    tensor = read_tensor(name)
    if tensor is None:
        raise ValueError(f"it has no {name}")
    return tensor


def _split_words(words: Tensor, bits: int) -> Tensor:
    """Cut each row's 32-bit words into bytes or nibbles, the lowest first."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    return torch.stack((octets & 0xF, octets >> 4), dim=2).flatten(1)


def _undo_awq_order(nibbles: Tensor) -> Tensor:
    words: Tensor = nibbles.unflatten(1, (-1, _INT4_PER_WORD))
    return words[..., _AWQ_NIBBLE_ORDER].flatten(1)


def _gather_groups(
    codes: Tensor, column_groups: Tensor, in_features: int
) -> tuple[Tensor, int, Tensor | None]:
    """Sort the columns by their group, since GPTQ's act-order scatters a group's columns.

    Return the sorted codes, the group size, and the order in which the kernels must then read the
    input. The order is None if no column has moved.
    """
    group_size = int((column_groups == 0).sum())
    order = column_groups.argsort(stable=True).int()
    if not torch.equal(column_groups[order], torch.arange(in_features) // group_size):
        raise ValueError("its groups differ in size")
    already_sorted = (order.diff() == 1).all()
    return codes[:, order], group_size, None if already_sorted else order


def _unpack_fp8(read_tensor: TensorReader, block_size: tuple[int, ...]) -> Quantized | None:
    """Read an FP8 matrix, which has a single scale, or one for each row, group or block."""
    scales = read_tensor("weight_scale_inv")
    if scales is None:
        scales = read_tensor("weight_scale")
    if scales is None:
        return None
    weight = _read_required(read_tensor, "weight")
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"it is {weight.dtype}, and only float8_e4m3fn is implemented")
    num_rows, num_columns = weight.shape
    scales = scales.float().reshape(len(scales) if scales.ndim else 1, -1)
    if block_size:
        rows_per_scale, group_size = block_size
    else:
        rows_per_scale = num_rows // len(scales)
        group_size = num_columns // scales.shape[1]
    if scales.shape != (ceil_div(num_rows, rows_per_scale), ceil_div(num_columns, group_size)):
        raise ValueError(f"its scales are {tuple(scales.shape)}")
    scales = scales.repeat_interleave(rows_per_scale, dim=0)[:num_rows]
    return Quantized(
        format="fp8",
        codes=weight.view(torch.uint8),
        zeros=torch.zeros_like(scales, dtype=torch.uint8),
        scales=scales,
        group_size=group_size,
    )
