"""Reads the matrices of checkpoints that were published quantized: AWQ, GPTQ and FP8."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from splitserve.kernels.quantized import Quantized
from splitserve.models.quantization.config import QuantConfig

# Where each of eight neighbouring columns is in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(
    packing: QuantConfig, part: Callable[[str], Tensor | None], width: int, depth: int
) -> Quantized | None:
    """A module's matrix, from its parts by name. None if the module was left as it was."""
    if packing.method == "fp8":
        scales = part("weight_scale_inv")
        scales = part("weight_scale") if scales is None else scales
        return None if scales is None else _fp8(_needed(part, "weight"), scales, packing.block)
    if (words := part("qweight")) is None:
        return None
    zeros, scales = _fields(_needed(part, "qzeros"), packing.bits), _needed(part, "scales")
    if packing.method == "awq":
        codes, zeros = (
            each.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
            for each in (_fields(words, 4), zeros)
        )
        codes, groups = codes.T, None
    else:
        codes, groups = _fields(words.T, packing.bits), part("g_idx")
        zeros = zeros + packing.zero_offset & (1 << packing.bits) - 1
    if zeros.shape != scales.shape or scales.shape[1] != width:
        raise ValueError(f"its zeros and scales are {tuple(zeros.shape)}, {tuple(scales.shape)}")
    group, order = -(-depth // len(scales)), None
    if groups is not None:
        # With act-order a group's columns are scattered. They are gathered, and so is the input.
        group, order = int((groups == 0).sum()), groups.argsort(stable=True).int()
        if not torch.equal(groups[order], torch.arange(depth) // group):
            raise ValueError("its groups differ in size")
        codes, order = codes[:, order], None if (order.diff() == 1).all() else order
    elif depth % len(scales):
        raise ValueError("its groups differ in size")
    if -(-depth // group) != len(scales) or group % 8:
        raise ValueError(f"it has {len(scales)} scales for groups of {group}")
    code: Literal["int4", "int8"] = "int4" if packing.bits == 4 else "int8"
    return Quantized(code, codes, zeros.T, scales.T.float(), group, order)


def _needed(part: Callable[[str], Tensor | None], name: str) -> Tensor:
    if (tensor := part(name)) is None:
        raise ValueError(f"it has no {name}")
    return tensor


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's words, cut into bytes or nibbles from the lowest up."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), dim=2).flatten(1)


def _fp8(weight: Tensor, scales: Tensor, block: tuple[int, ...]) -> Quantized:
    """The scales are one for all, or for each row, run of a row, or block."""
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"it is {weight.dtype}, and only float8_e4m3fn is implemented")
    width, depth = weight.shape
    scales = scales.float().reshape(len(scales) if scales.ndim else 1, -1)
    rows, group = block or (width // len(scales), depth // scales.shape[1])
    if scales.shape != (-(-width // rows), -(-depth // group)):
        raise ValueError(f"its scales are {tuple(scales.shape)}")
    scales = scales.repeat_interleave(rows, dim=0)[:width]
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    return Quantized("fp8", weight.view(torch.uint8), zeros, scales, group)
