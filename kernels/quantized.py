"""A quantized weight matrix, in the one form that all quantization methods and back ends share."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

QuantFormat: TypeAlias = Literal["int8", "int4", "fp8"]

_COLUMNS_PER_WORD = 8  # Back ends read this many codes together. With int4 they fill 32 bits.


@dataclass(frozen=True)
class Quantized:
    """A matrix in which each weight is `(code - zero) * scale`.

    Each row has a zero point and a scale for each group of consecutive columns.
    """

    format: QuantFormat
    codes: Tensor  # uint8 [out, in]: one code in each byte. For fp8, the bits of an e4m3.
    zeros: Tensor  # uint8 [out, group]
    scales: Tensor  # float32 [out, group]
    # The number of columns in a group. The last group may have fewer. With int4, every group has a
    # multiple of 8.
    group_size: int
    # int32 [in]: the input that each column multiplies, if they are permuted (GPTQ's desc_act).
    order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """The matrix's `[out, in]`."""
        return self.codes.shape

    def dequantize(self) -> Tensor:
        """Dequantize the matrix to float32, and undo any permutation of its columns."""
        codes = self.codes.view(torch.float8_e4m3fn) if self.format == "fp8" else self.codes
        column_groups = torch.arange(self.shape[1], device=codes.device) // self.group_size
        weight = (codes.float() - self.zeros[:, column_groups]) * self.scales[:, column_groups]
        if self.order is None:
            return weight
        return weight[:, self.order.argsort()]

    def block(self, rows: slice, columns: slice) -> "Quantized":
        """Return `matrix[rows, columns]`, such as one rank's shard, without rounding again.

        If the columns begin inside a quantization group, the result has smaller groups, each with
        the zero point and scale of the group that it was cut from.
        """
        whole_rows = replace(
            self, codes=self.codes[rows], zeros=self.zeros[rows], scales=self.scales[rows]
        )
        if columns.start == 0 and columns.stop == self.shape[1]:
            return whole_rows
        if self.order is not None:
            raise ValueError("with desc_act its groups are scattered over all columns")
        starts_inside_word = columns.start % _COLUMNS_PER_WORD != 0
        ends_inside_word = columns.stop % _COLUMNS_PER_WORD != 0
        if starts_inside_word or (self.format == "int4" and ends_inside_word):
            raise ValueError(f"columns {columns.start} to {columns.stop} are not whole words")
        within_one_group = columns.start // self.group_size == (columns.stop - 1) // self.group_size
        group_size = (
            self.group_size if within_one_group else math.gcd(self.group_size, columns.start)
        )
        starts = torch.arange(columns.start, columns.stop, group_size, device=self.codes.device)
        source_groups = starts // self.group_size
        return Quantized(
            format=self.format,
            codes=whole_rows.codes[:, columns],
            zeros=whole_rows.zeros[:, source_groups],
            scales=whole_rows.scales[:, source_groups],
            group_size=group_size,
        )

    def packed_codes(self) -> Tensor:
        """Return the codes as back ends store them.

        int4 codes are packed eight to an int32, with the first in the lowest bits.
        """
        if self.format != "int4":
            return self.codes
        low_nibbles = self.codes[:, 0::2]
        high_nibbles = self.codes[:, 1::2]
        return (low_nibbles | (high_nibbles << 4)).contiguous().view(torch.int32)
