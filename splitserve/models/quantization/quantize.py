"""Quantizes weights as they load, by rounding to the nearest code. It needs no calibration text."""

import torch
from torch import Tensor

from splitserve.kernels.quantized import QuantFormat, Quantized

GROUP_SIZES = {"int8": 128, "int4": 32, "fp8": 128}  # how many columns share a scale

_INT4_PER_WORD = 8
_FP8_MAX = 448  # the largest finite e4m3 value
_MIN_SCALE = torch.finfo(torch.float32).eps ** 2  # for a group of zeros
_NUM_INT4_REFITS = 4
# A matrix is quantized a chunk of rows at a time, which bounds the size of its temporary copies.
_CPU_CHUNK_VALUES = 1 << 18  # The copies of this many stay in the processor's cache.
_GPU_CHUNK_VALUES = 1 << 24  # This limits the copies' memory. Small chunks would waste launches.


def quantize(weight: Tensor, quant_format: QuantFormat) -> Quantized:
    """Quantize a matrix, on its own device. Every device gives the same codes and scales.

    int4 packs eight columns to a word, so a matrix whose width is not a multiple of 8 gets int8.
    """
    num_columns = weight.shape[1]
    if quant_format == "int4" and num_columns % _INT4_PER_WORD != 0:
        quant_format = "int8"
    chunk_values = _GPU_CHUNK_VALUES if weight.is_cuda else _CPU_CHUNK_VALUES
    rows_per_chunk = max(1, chunk_values // num_columns)
    chunks = [_quantize_rows(rows, quant_format) for rows in weight.split(rows_per_chunk)]
    codes, zeros, scales = zip(*chunks, strict=True)
    return Quantized(
        format=quant_format,
        codes=torch.cat(codes),
        zeros=torch.cat(zeros),
        scales=torch.cat(scales),
        group_size=GROUP_SIZES[quant_format],
    )


def _quantize_rows(weight: Tensor, quant_format: QuantFormat) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, the zero points and the scales of some rows."""
    num_columns = weight.shape[1]
    group_size = GROUP_SIZES[quant_format]
    padded = torch.nn.functional.pad(weight.float(), (0, -num_columns % group_size))
    groups = padded.unflatten(1, (-1, group_size))  # [row, group, column]
    if quant_format == "fp8":
        codes, zeros, scales = _round_to_fp8(groups)
    elif quant_format == "int4":
        codes, zeros, scales = _round_to_integers(groups, max_code=15, num_refits=_NUM_INT4_REFITS)
    else:
        codes, zeros, scales = _round_to_integers(groups, max_code=255, num_refits=0)
    return codes.flatten(1)[:, :num_columns], zeros[..., 0].byte(), scales[..., 0]


def _divide(values: Tensor, divisor: int) -> Tensor:
    """Divide with correct rounding. On a GPU, `/` would multiply by a plain number's reciprocal."""
    return values / values.new_full((), divisor)


def _round_to_fp8(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = _divide(groups.abs().amax(dim=2, keepdim=True), _FP8_MAX).clamp(min=_MIN_SCALE)
    codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes, torch.zeros_like(scales), scales


def _round_to_integers(
    groups: Tensor, *, max_code: int, num_refits: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Round each group of weights to integers. Return the codes, zero points and scales.

    The codes are spread evenly over the group's range, which is widened to include 0. The scales
    are then refitted, and the weights rounded again, `num_refits` times.
    """
    low = groups.amin(dim=2, keepdim=True).clamp(max=0)
    high = groups.amax(dim=2, keepdim=True).clamp(min=0)
    scales = _divide(high - low, max_code).clamp(min=_MIN_SCALE)
    zeros = (-low / scales).round()
    steps = (groups / scales).round().clamp(-zeros, max_code - zeros)  # from the zero point
    for _ in range(num_refits):
        scales = _refit_scales(groups, steps, scales)
        steps = (groups / scales).round().clamp(-zeros, max_code - zeros)
    return (steps + zeros).byte(), zeros, scales


def _refit_scales(groups: Tensor, steps: Tensor, old_scales: Tensor) -> Tensor:
    """Return each group's scale that minimizes the squared error of `steps * scale`.

    A group keeps its old scale if the fitted one is not positive. The sums are exact in float64, so
    every machine gets the same weights.
    """
    correlation = (groups.double() * steps).sum(dim=2, keepdim=True)
    fitted = correlation / steps.square().sum(dim=2, keepdim=True)
    return torch.where(fitted > 0, fitted.float(), old_scales)
