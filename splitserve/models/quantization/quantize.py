"""Quantizes weights as they are loaded. It needs no calibration text."""

import torch
from torch import Tensor

from splitserve.kernels.quantized import QuantFormat, Quantized

GROUPS = {"int8": 128, "int4": 32, "fp8": 128}
_BLOCK_VALUES = 1 << 18  # Its copies stay in the processor's cache.
_FITTING_ROUNDS = 4


def quantize(weight: Tensor, code: QuantFormat) -> Quantized:
    if code == "int4" and weight.shape[1] % 8:
        code = "int8"
    rows = len(weight) // 16 + 1 if weight.is_cuda else max(1, _BLOCK_VALUES // weight.shape[1])
    blocks = (_quantize_rows(block, code) for block in weight.split(rows))
    codes, zeros, scales = map(torch.cat, zip(*blocks, strict=True))
    return Quantized(code, codes, zeros, scales, GROUPS[code])


def _quantize_rows(weight: Tensor, code: QuantFormat) -> tuple[Tensor, Tensor, Tensor]:
    depth, group = weight.shape[1], GROUPS[code]
    values = torch.nn.functional.pad(weight.float(), (0, -depth % group)).unflatten(1, (-1, group))
    tiny = torch.finfo(torch.float32).eps ** 2
    if code == "fp8":
        scales = (values.abs().amax(2, keepdim=True) / 448).clamp(min=tiny)
        codes = (values / scales).to(torch.float8_e4m3fn).view(torch.uint8)
        zeros = torch.zeros_like(scales)
    else:
        top = 15 if code == "int4" else 255
        low, high = values.amin(2, True).clamp(max=0), values.amax(2, True).clamp(min=0)
        scales = ((high - low) / top).clamp(min=tiny)
        zeros = (-low / scales).round()
        steps = (values / scales).round().clamp(-zeros, top - zeros)
        for _ in range(_FITTING_ROUNDS * (code == "int4")):
            scales = _best_scales(values, steps, scales)
            steps = (values / scales).round().clamp(-zeros, top - zeros)
        codes = (steps + zeros).byte()
    return codes.flatten(1)[:, :depth], zeros[..., 0].byte(), scales[..., 0]


def _best_scales(values: Tensor, steps: Tensor, otherwise: Tensor) -> Tensor:
    """Least squares. The sums are exact in float64, so every machine gets the same weights."""
    fitted = (values.double() * steps).sum(2, True) / steps.square().sum(2, True)
    return torch.where(fitted > 0, fitted.float(), otherwise)
