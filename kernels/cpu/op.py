"""One recorded kernel call. A kernel reads the fields that it needs; the rest are zero."""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from splitserve.kernels.cpu.jit import Pointer, kernel
from splitserve.kernels.cpu.simd import at, pointer


class Kind(IntEnum):
    EMBED = 0
    LINEAR = 1
    ADD_RMS_NORM = 2
    ROPE_AND_STORE = 3
    ATTEND = 4
    SILU_MUL = 5
    OUTPUT_ROWS = 6
    JOIN = 7
    REORDER = 8
    STORE_STATES = 9
    PREVIOUS_STATES = 10
    ROUND = 11
    CHOOSE_TOP = 12
    CHOOSE_ADAPTER = 13
    SORT_MEMBERS = 14
    SPREAD = 15
    COMBINE = 16


def _numbers(names: str) -> np.dtype[Any]:
    return np.dtype([(name, "i8") for name in names.split()], align=True)


# Rows are padded, so a kernel may read and write up to the next multiple of 64 columns.
_ROWS = _numbers("address width stride")
_NORM = np.dtype([("weight", "i8"), ("eps", "f4")], align=True)
_MATRIX = _numbers("address item_type panel_size depth group zeros scales")
_STATES = _numbers("address page_stride part_stride page_size columns")
# For each of a row's `top` choices: its group or -1, its weight, and its place among the members.
# Then each member's row, and where each group's members start.
_GROUPS = _numbers("count top first normalize chosen weights places rows starts")
_ATTENTION = _numbers(
    "kv page_stride head_stride page_size heads kv_heads head_dim window first_key rope"
)
OP = np.dtype(
    [
        ("kind", "i8"),
        ("outputs_only", "i8"),  # whether it runs over the batch's output rows, or all its rows
        ("of_members", "i8"),  # whether its rows are instead the members of those
        ("groups", _GROUPS),
        ("vocabulary", _numbers("first count")),  # that an embedding has
        ("x", _ROWS),
        ("residual", _ROWS),
        ("out", _ROWS),
        ("matrix", _MATRIX),
        ("order", "i8"),
        ("run", "i8"),  # how many activations share a scale
        ("states", _STATES),
        ("bias", "i8"),
        ("norm", _NORM),
        ("key_norm", _NORM),
        ("attention", _ATTENTION),
    ],
    align=True,
)
Op: TypeAlias = Any


@kernel
def floats(address: int) -> Pointer:
    return pointer(address, np.float32)


@kernel
def integers(address: int) -> Pointer:
    return pointer(address, np.int32)


@kernel
def row_of(rows: Any, row: int) -> Pointer:
    return at(floats(rows.address), row * rows.stride)
