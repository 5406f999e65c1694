"""e4m3 floats by way of their bits, since Triton has that type only on GPUs after Ampere."""

import torch
import triton
import triton.language as tl


def as_bytes(pool: torch.Tensor) -> torch.Tensor:
    return pool.view(torch.uint8) if pool.dtype == torch.float8_e4m3fn else pool


@triton.jit
def widen(stored):
    """Bytes are e4m3, and any other type is itself."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        # With one more bit of exponent it is a float16, 256 times too small.
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
        stored = (half.to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return stored


@triton.jit
def narrow(x, pointers):
    """A float32 within range, as it is stored there. Ties go to the even neighbour."""
    if pointers.dtype.element_ty == tl.uint8:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) - (120 << 23)) >> 20
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        x = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return x
