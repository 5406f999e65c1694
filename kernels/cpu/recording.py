"""A forward pass as a list of ops, and the buffers between them."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.linear import SCRATCH_SIZE
from splitserve.kernels.cpu.op import OP, Kind
from splitserve.kernels.cpu.storage import LANES
from splitserve.kernels.cpu.tile import COLUMNS
from splitserve.kernels.interface import Attention, Batch, Limits, Norm, Routing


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
class Grouping:
    """Where the rows' groups will be listed."""

    routing: Routing
    outputs_only: bool
    tables: Tensor  # int32: a row for each of the five addresses of an op's `groups`


@dataclass(frozen=True, eq=False)
class Buffer:
    """Where an op will leave its rows."""

    memory: Tensor
    width: int
    outputs_only: bool
    members_of: Grouping | None = None


class Segment(NamedTuple):
    """Ops that run in one call, and what Python does after them."""

    tape: NDArray[Any]
    then: Callable[[Batch], None]


class Recording:
    """A forward pass being recorded, and then the memory that its tape points to."""

    def __init__(self, limits: Limits, arena: Arena) -> None:
        self.limits, self._arena = limits, arena
        self.segments: list[Segment] = []
        self.matrix_types: set[np.dtype[Any]] = set()
        self.kv_type: type = np.int16
        self.scratch_size = SCRATCH_SIZE
        self._ops: list[Any] = []
        self._operands: list[object] = []
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def add(
        self,
        kind: Kind,
        width: int,
        outputs_only: bool,
        members_of: Grouping | None = None,
        **operands: Any,
    ) -> Buffer:
        out = self.buffer(width, outputs_only, members_of)
        op = np.zeros((), OP)
        op["kind"], op["outputs_only"], op["of_members"] = kind, outputs_only, bool(members_of)
        for name, operand in {"groups": members_of, **operands, "out": out}.items():
            if operand is not None:
                op[name] = _encode(operand)
                self._operands.append(operand.memory if isinstance(operand, Buffer) else operand)
            if isinstance(operand, Packed):
                self.matrix_types.add(operand.stand_in)
        self._ops.append(op)
        return out

    def end_segment(self, then: Callable[[Batch], None] = lambda batch: None) -> None:
        self.segments.append(Segment(np.array(self._ops, OP), then))
        self._ops = []

    def grouping(self, routing: Routing, outputs_only: bool) -> Grouping:
        length = max(self._rows(outputs_only) * routing.top, len(routing.held) + 1)
        return Grouping(routing, outputs_only, self._arena.zeros((5, length), torch.int32))

    def buffer(self, width: int, outputs_only: bool, members_of: Grouping | None = None) -> Buffer:
        rows = self._rows(outputs_only) * (members_of.routing.top if members_of else 1)
        spare = self._spare[shape := (rows, whole_tiles(width) + LANES)]
        memory = spare.pop() if spare else self._arena.zeros(shape)
        buffer = Buffer(memory, width, outputs_only, members_of)
        # Once the forward pass drops a value no later op can read it, so its memory is reused.
        weakref.finalize(buffer, spare.append, memory)
        return buffer

    def _rows(self, outputs_only: bool) -> int:
        return self.limits.outputs if outputs_only else self.limits.rows


def viewer(buffer: Buffer) -> Callable[[Batch], Tensor]:
    """A batch's rows of it. This does not keep the buffer from being reused by later ops."""
    columns, outputs_only = buffer.memory[:, : buffer.width], buffer.outputs_only
    return lambda batch: columns[: len(batch.output_rows if outputs_only else batch.tokens)]


def whole_tiles(width: int) -> int:
    return -(-width // COLUMNS) * COLUMNS


def _encode(operand: Any) -> object:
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
        case Grouping(Routing(top, normalize, held), _, tables):
            return len(held), top, held.start, normalize, *(each.data_ptr() for each in tables)
        case int() | tuple():
            return operand
        case _:
            return operand.data_ptr()
