"""A forward pass as a list of ops, and the buffers between them."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.linear import SCRATCH_SIZE
from splitserve.kernels.cpu.op import OP, Kind
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.cpu.tile import COLUMNS
from splitserve.kernels.interface import Attention, Limits, Norm


@dataclass(frozen=True)
class Packed:
    panels: Tensor  # [panel, in, 16]
    width: int
    depth: int
    stand_in: np.dtype[Any]
    group: int  # steps of the depth that share a scale
    scaling: tuple[Tensor, ...] = ()  # the zeros and the scales, as [panel, group, 16]
    order: Tensor | None = None
    run: int = 0  # with integer codes, how many activations are rounded to one scale


@dataclass(frozen=True)
class States:
    slots: Tensor


@dataclass(frozen=True, eq=False)
class Buffer:
    """Where an op will leave its rows."""

    memory: Tensor
    width: int
    outputs_only: bool


class Recording:
    """A forward pass being recorded, and then the memory that its tape points to."""

    def __init__(self, limits: Limits, arena: Arena) -> None:
        self.limits, self._arena = limits, arena
        self.ops: list[Any] = []
        self.operands: list[object] = []
        self.matrix_types: set[np.dtype[Any]] = set()
        self.kv_type: type = np.int16
        self.scratch_size = SCRATCH_SIZE
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def add(self, kind: Kind, width: int, outputs_only: bool, **operands: Any) -> Buffer:
        out = self._buffer(width, outputs_only)
        op = np.zeros((), OP)
        op["kind"], op["outputs_only"] = kind, outputs_only
        for name, operand in {**operands, "out": out}.items():
            if operand is not None:
                op[name] = _encode(operand)
                self.operands.append(operand.memory if isinstance(operand, Buffer) else operand)
            if isinstance(operand, Packed):
                self.matrix_types.add(operand.stand_in)
        self.ops.append(op)
        return out

    def _buffer(self, width: int, outputs_only: bool) -> Buffer:
        rows = self.limits.outputs if outputs_only else self.limits.rows
        shape = rows, whole_tiles(width) + LANES
        spare = self._spare[shape]
        buffer = Buffer(spare.pop() if spare else self._arena.zeros(shape), width, outputs_only)
        # Once the forward pass drops a value no later op can read it, so its memory is reused.
        weakref.finalize(buffer, spare.append, buffer.memory)
        return buffer


def whole_tiles(width: int) -> int:
    return -(-width // COLUMNS) * COLUMNS


def _encode(operand: Buffer | Norm | Attention | Packed | States | Tensor | int) -> object:
    """An operand as the fields of an `OP`."""
    match operand:
        case Buffer(memory, width):
            return memory.data_ptr(), width, memory.stride(0)
        case Norm(weight, eps):
            return weight.data_ptr(), eps
        case Attention(kv, heads, rope, window):
            _, kv_heads, _, page_size, head_dim = kv.shape
            shape = page_size, heads, kv_heads, head_dim, window or len(rope), operand.first_key
            return kv.data_ptr(), kv.stride(0), kv.stride(1), *shape, rope.data_ptr()
        case Packed(panels, _, depth, stand_in, group, scaling):
            addresses = [each.data_ptr() for each in scaling] or [0, 0]
            size = panels[0].nbytes // stand_in.itemsize
            return panels.data_ptr(), stand_in.num, size, depth, group, *addresses
        case States(slots):
            return slots.data_ptr(), *slots.stride()[:2], *slots.shape[2:]
        case int():
            return operand
        case _:
            return operand.data_ptr()
