"""A weight matrix of few bits, in the one form that every method and back end shares."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

QuantFormat: TypeAlias = Literal["int8", "int4", "fp8"]


@dataclass(frozen=True)
class Quantized:
    """A weight is `(code - zero) * scale`, with a zero and a scale for each group of columns."""

    code: QuantFormat
    codes: Tensor  # uint8 [out, in]: one in each byte, and for fp8 the bits of an e4m3
    zeros: Tensor  # uint8 [out, group]
    scales: Tensor  # float32 [out, group]
    group: int  # columns. The last may have fewer. With int4, both are multiples of 8.
    order: Tensor | None = None  # int32: the input that each column takes, if not its own

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def widened(self) -> Tensor:
        codes = self.codes.view(torch.float8_e4m3fn) if self.code == "fp8" else self.codes
        groups = torch.arange(self.shape[1], device=codes.device) // self.group
        weight = (codes.float() - self.zeros[:, groups]) * self.scales[:, groups]
        return weight if self.order is None else weight[:, self.order.argsort()]

    def block(self, rows: slice, columns: slice) -> "Quantized":
        """If the columns begin inside a group, the groups are split until they do not."""
        own = replace(
            self, codes=self.codes[rows], zeros=self.zeros[rows], scales=self.scales[rows]
        )
        if (columns.start, columns.stop) == (0, self.shape[1]):
            return own
        if self.order is not None:
            raise ValueError("with desc_act its groups are scattered over all columns")
        if columns.start % 8 or (self.code == "int4" and columns.stop % 8):
            raise ValueError(f"columns {columns.start} to {columns.stop} are not whole words")
        inside_one = columns.start // self.group == (columns.stop - 1) // self.group
        group = self.group if inside_one else math.gcd(self.group, columns.start)
        cells = torch.arange(columns.start, columns.stop, group) // self.group
        scaling = own.zeros[:, cells], own.scales[:, cells]
        return Quantized(self.code, own.codes[:, columns], *scaling, group)

    def stored(self) -> Tensor:
        """The codes as back ends keep them: with int4 eight to a word, lowest first."""
        if self.code != "int4":
            return self.codes
        pairs = self.codes[:, 0::2] | self.codes[:, 1::2] << 4
        return pairs.contiguous().view(torch.int32)
