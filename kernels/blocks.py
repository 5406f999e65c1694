"""A matrix that is zero outside a few rectangles, such as a LoRA adapter's in a larger slot."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor


class Block(NamedTuple):
    """A rectangle of values, and where it begins in its matrix."""

    first_row: int
    first_column: int
    values: Tensor


def write_blocks(matrix: Tensor, blocks: Iterable[Block]) -> Tensor:
    """Overwrite a matrix with blocks and zeros, and return it. On a GPU this only queues work."""
    matrix.zero_()
    for block in blocks:
        num_rows, num_columns = block.values.shape
        rows = slice(block.first_row, block.first_row + num_rows)
        columns = slice(block.first_column, block.first_column + num_columns)
        matrix[rows, columns].copy_(block.values, non_blocking=True)
    return matrix
