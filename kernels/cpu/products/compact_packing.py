"""Writes bfloat16 and FP8 matrices in the compact form that `unpacking.py` describes."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.kernels.cpu.instructions import TABLE_SIZE
from splitserve.kernels.cpu.jit import Array, entry_point
from splitserve.kernels.cpu.products.tile import TILE_COLUMNS
from splitserve.kernels.cpu.products.unpacking import (
    END_OF_EXCEPTIONS,
    EXCEPTION_PLACE_SHIFT,
    STORED_ORDER,
    UNIT_SIZE,
    bytes_per_unit,
)
from splitserve.kernels.cpu.storage import MIN_PAIR_VALUE

_ALL_BUT_SIGN_BIT = 0x7FFF
_MIN_PAIR_BITS = int(torch.tensor(MIN_PAIR_VALUE).bfloat16().view(torch.int16))
_FP8_AS_BFLOAT16 = torch.arange(256).byte().view(torch.float8_e4m3fn).bfloat16().view(torch.uint16)
_INTERLEAVED_PLACES = np.arange(TILE_COLUMNS).reshape(2, -1, 2).swapaxes(1, 2).ravel()
_PAIR_PLACES = 2 * np.arange(TILE_COLUMNS)
_STORED_PLACES = STORED_ORDER.flatten()
_SAMPLE_STRIDE = 7  # A table is chosen from a sample. A poor one costs only more exceptions.
_TRANSPOSED_INPUTS = 32  # A cache line of them.


class Strip(NamedTuple):
    """The weights of 64 outputs."""

    units: NDArray[np.uint8]  # [unit, byte]
    table: NDArray[np.uint8]
    exceptions: NDArray[np.int64]


def pack_strip(rows: Tensor, *, for_pairs: bool) -> Strip:
    """Pack up to 64 rows of bfloat16, or of the bytes of FP8."""
    is_fp8 = rows.dtype == torch.uint8
    bits = _FP8_AS_BFLOAT16.numpy().take(rows) if is_fp8 else rows.view(torch.uint16).numpy()
    depth = bits.shape[1]
    weights = np.zeros(depth * TILE_COLUMNS, np.uint16)
    places = _PAIR_PLACES if for_pairs else _INTERLEAVED_PLACES
    _transpose(weights, np.ascontiguousarray(bits), places, int(for_pairs))
    if for_pairs:
        weights *= (weights & _ALL_BUT_SIGN_BIT) >= _MIN_PAIR_BITS

    counts = np.bincount(weights[::_SAMPLE_STRIDE] >> 8, minlength=256)
    table = counts.argsort()[-TABLE_SIZE:].astype(np.uint8)
    index_by_byte = np.full(256, TABLE_SIZE, np.uint8)
    index_by_byte[table] = np.arange(TABLE_SIZE)
    units = np.empty((depth, bytes_per_unit("fp8" if is_fp8 else "bfloat16")), np.uint8)
    exceptions = np.empty(len(weights) + 1, np.int64)
    indices = np.empty(UNIT_SIZE, np.uint8)
    num_exceptions = _encode(units, exceptions, weights, index_by_byte, indices)
    return Strip(units=units, table=table, exceptions=exceptions[:num_exceptions].copy())


@entry_point
def _transpose(weights: Array, bits: Array, places: Array, in_pairs: int) -> None:
    """Copy `[output, input]` to the tile's steps, in which each output has the given place."""
    num_outputs, depth = bits.shape
    for start in range(0, depth, _TRANSPOSED_INPUTS):
        for output in range(num_outputs):
            row = bits[output]
            place = places[output]
            for step in range(start, min(depth, start + _TRANSPOSED_INPUTS)):
                is_second = step & in_pairs
                index = (step - is_second) * TILE_COLUMNS + place + is_second
                weights[np.uint64(index)] = row[np.uint64(step)]  # Unsigned indices are quicker.


@entry_point
def _encode(
    units: Array, exceptions: Array, weights: Array, index_by_byte: Array, indices: Array
) -> int:
    """Fill in the units and the exceptions, and return how many of those there are."""
    num_exceptions = 0
    for number, unit in enumerate(units):
        lows = unit[len(unit) - UNIT_SIZE :]
        for offset in range(UNIT_SIZE):
            place = number * UNIT_SIZE + offset
            weight = weights[np.uint64(place)]
            index = index_by_byte[np.uint8(weight >> 8)]
            if index == TABLE_SIZE:
                exceptions[num_exceptions] = (place << EXCEPTION_PLACE_SHIFT) | weight
                num_exceptions += 1
                index = 0
            stored_place = np.uint64(_STORED_PLACES[offset])
            lows[stored_place] = weight
            indices[stored_place] = index
        if len(unit) == UNIT_SIZE:
            for byte in range(UNIT_SIZE):
                unit[byte] |= indices[byte]
        else:
            for byte in range(UNIT_SIZE // 2):
                unit[byte] = indices[byte] | (indices[UNIT_SIZE // 2 + byte] << 4)
    exceptions[num_exceptions] = END_OF_EXCEPTIONS
    return num_exceptions + 1
