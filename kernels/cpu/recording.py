"""Records a forward pass as a tape of ops, and allocates the buffers between them.

While the pass is recorded, a value is a `Buffer`: memory for the largest batch, which an op will
fill at each step. An op holds only its operands' addresses, so the recording keeps their tensors
alive. Where the pass calls back into Python, to talk to other ranks, one tape ends and the next
begins.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.common.activation import Activation
from splitserve.kernels.batch import Batch, Limits
from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.op import OP, RECURRENCE_SIZES, Function, Kind
from splitserve.kernels.cpu.products.linear import LINEAR_SCRATCH_SIZE
from splitserve.kernels.cpu.products.packing import PackedMatrix
from splitserve.kernels.cpu.products.rounding import rounded_width
from splitserve.kernels.cpu.products.tile import pad_to_tiles
from splitserve.kernels.cpu.storage import LANES, STAND_INS, type_number
from splitserve.kernels.operands import Attention, GroupNorm, Norm, Recurrence, Routing

# The fields of an op's `groups` that are addresses of tables.
_GROUP_TABLES = ("choice_groups", "choice_weights", "choice_members", "member_rows", "group_starts")


@dataclass(frozen=True)
class States:
    """The region of the KV pool that holds the hidden states for a draft head."""

    slots: Tensor  # float16 [page, kv_head, token, column]


@dataclass(frozen=True)
class Keys:
    """An op's `attention`, if the pool has one key for each token and no values."""

    keys: Tensor  # [page, token, dim]
    num_heads: int = 1
    first_key: int = 0
    scale: float = 1.0
    latent_start: int = 0


@dataclass(frozen=True)
class Rope:
    """An op's `attention`, if it needs only the rope."""

    table: Tensor
    head_dim: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Grouping:
    """The tables in which ops will list the experts or adapters of each row."""

    routing: Routing
    outputs_only: bool
    tables: Tensor  # A row of 32-bit items for each of `_GROUP_TABLES`.


@dataclass(frozen=True, eq=False, kw_only=True)
class Buffer:
    """The float32 memory to which an op writes its output rows at each step."""

    memory: Tensor  # float32 [row, padded width]
    width: int
    outputs_only: bool  # Whether it has only the batch's output rows.
    members_of: Grouping | None = None  # Set if it has a row for each member of these groups.


class Segment(NamedTuple):
    """A tape, which runs in one compiled call, and the Python function that runs after it."""

    tape: NDArray[Any]
    callback: Callable[[Batch], None]


class Recording:
    """A forward pass that is being recorded. Afterwards it owns the memory that its ops use."""

    def __init__(self, limits: Limits, arena: Arena, earlier: "Recording | None" = None) -> None:
        """Start an empty tape. It may reuse the buffers of an `earlier` one."""
        self.limits = limits
        self.segments: list[Segment] = []
        # The keys of `STAND_INS` that the tapes must be compiled for.
        self.matrix_types: set[str] = set()
        self.kv_type: str | None = None
        self.scratch_size = LINEAR_SCRATCH_SIZE  # The float32 values that each thread needs.
        self.plans: dict[tuple[int, int], int] = {}  # by the numbers of query and KV heads
        self._arena = arena
        self._ops: list[Any] = []
        self._kept_alive: list[object] = []
        self._free_memory: defaultdict[tuple[int, int], list[Tensor]] = (
            earlier._free_memory if earlier else defaultdict(list)
        )

    def add_op(
        self,
        kind: Kind,
        *,
        out_width: int,
        outputs_only: bool,
        members_of: Grouping | None = None,
        **operands: Any,
    ) -> Buffer:
        """Append an op to the tape, and return the buffer that is its `out`.

        `operands` are named after the fields of `OP`, and None leaves a field zero. With
        `members_of`, the op has a row for each member of those groups, and not for each token.
        """
        out = self.new_buffer(out_width, outputs_only=outputs_only, members_of=members_of)
        op = np.zeros((), OP)
        op["kind"] = kind
        op["outputs_only"] = outputs_only
        op["rows_are_members"] = members_of is not None
        for field, operand in {"groups": members_of, **operands, "out": out}.items():
            if operand is not None:
                self._set_operand(op, field, operand)
        self._ops.append(op)
        return out

    def round(self, x: Buffer, rounding: int, run_length: int) -> Buffer:
        """Return `x` rounded for a product.

        If the last op wrote `x` row by row, it also rounds each row while that is in the cache.
        """
        last = self._ops[-1] if self._ops else np.zeros((), OP)
        wrote_x = last["out"]["address"] == x.memory.data_ptr()
        layout: dict[str, Any] = {"outputs_only": x.outputs_only, "members_of": x.members_of}
        if not wrote_x or last["kind"] not in (Kind.ADD_RMS_NORM, Kind.ACTIVATE):
            self.add_op(Kind.ROUND, out_width=0, x=x, **layout)
        rounded = self.new_buffer(rounded_width(x.width, rounding, run_length), **layout)
        operands = {"rounded": rounded, "rounding": rounding, "run_length": run_length}
        for field, operand in operands.items():
            self._set_operand(self._ops[-1], field, operand)
        return rounded

    def end_segment(self, callback: Callable[[Batch], None] = lambda batch: None) -> None:
        """End the current tape. At each step, `callback` is called once that tape has run."""
        self.segments.append(Segment(tape=np.array(self._ops, OP), callback=callback))
        self._ops = []

    def reserve_scratch(self, size: int) -> None:
        """Give each thread at least `size` float32 values of scratch memory."""
        self.scratch_size = max(self.scratch_size, size)

    def new_grouping(self, routing: Routing, *, outputs_only: bool) -> Grouping:
        """Allocate the tables for grouping the rows of the largest batch."""
        max_choices = self._max_rows(outputs_only) * routing.top_k
        table_length = max(max_choices, len(routing.local_experts) + 1)
        tables = self._arena.zeros((len(_GROUP_TABLES), table_length), torch.int32)
        return Grouping(routing=routing, outputs_only=outputs_only, tables=tables)

    def new_buffer(
        self, width: int, *, outputs_only: bool, members_of: Grouping | None = None
    ) -> Buffer:
        """Return a buffer for the largest batch.

        It reuses the memory of a buffer of the same shape that is no longer referenced, if there is
        one.
        """
        num_rows = self._max_rows(outputs_only)
        if members_of:
            num_rows *= members_of.routing.top_k
        shape = (num_rows, pad_to_tiles(width) + LANES)
        free_memory = self._free_memory[shape]
        memory = free_memory.pop() if free_memory else self._arena.zeros(shape)
        buffer = Buffer(
            memory=memory, width=width, outputs_only=outputs_only, members_of=members_of
        )
        # Once the forward pass drops a value no later op can read it, so its memory is reused.
        weakref.finalize(buffer, free_memory.append, memory)
        return buffer

    def _max_rows(self, outputs_only: bool) -> int:
        return self.limits.max_output_rows if outputs_only else self.limits.max_rows

    def _set_operand(self, op: NDArray[Any], field: str, operand: Any) -> None:
        if isinstance(operand, int | float):
            op[field] = operand
        elif isinstance(operand, Tensor):
            op[field] = operand.data_ptr()
        else:
            for subfield, value in _subfields(operand).items():
                op[field][subfield] = value
        # Keeping a buffer itself would keep its memory from being reused.
        self._kept_alive.append(operand.memory if isinstance(operand, Buffer) else operand)
        if isinstance(operand, PackedMatrix):
            self.matrix_types.add(operand.layout)


def row_viewer(buffer: Buffer) -> Callable[[Batch], Tensor]:
    """Return a function that takes a batch, and returns the buffer's rows that the batch uses.

    The function refers to the memory and not to the `Buffer`, so later ops may still reuse it.
    """
    rows = buffer.memory[:, : buffer.width]
    if buffer.outputs_only:
        return lambda batch: rows[: len(batch.output_rows)]
    return lambda batch: rows[: len(batch.tokens)]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _subfields(operand: object) -> dict[str, float]:
    """Return the addresses, sizes and strides that stand for an operand in an `OP` record."""
    match operand:
        case Buffer(memory=memory, width=width):
            return {"address": memory.data_ptr(), "width": width, "stride": memory.stride(0)}
        case Norm(weight=weight, eps=eps) | GroupNorm(weight=weight, eps=eps):
            return {"weight": weight.data_ptr(), "eps": eps}
        case Activation(kind=kind, gated=gated, alpha=alpha, limit=limit):
            function = Function[kind.upper()]
            return {"function": function, "gated": gated, "alpha": alpha, "limit": limit}
        case range():
            return {"first_token": operand.start, "num_tokens": len(operand)}
        case States(slots=slots):
            _, _, page_size, columns_per_head = slots.shape
            return {
                "address": slots.data_ptr(),
                "page_stride": slots.stride(0),
                "head_stride": slots.stride(1),
                "page_size": page_size,
                "columns_per_head": columns_per_head,
            }
        case PackedMatrix(layout=layout, tensors=tensors):
            return {
                "item_type": type_number(layout),
                "panel_size": tensors["panels"][0].nbytes // STAND_INS[layout].itemsize,
                "width": operand.width,
                "depth": operand.depth,
                **{name: tensor.data_ptr() for name, tensor in tensors.items()},
                **operand.numbers,
            }
        case Attention(kv=kv, rope=rope):
            _, num_kv_heads, _, page_size, head_dim = kv.shape
            return {
                "kv": kv.data_ptr(),
                "page_stride": kv.stride(0),
                "head_stride": kv.stride(1),
                "page_size": page_size,
                "num_heads": operand.num_heads,
                "num_kv_heads": num_kv_heads,
                "head_dim": head_dim,
                "window": operand.window or len(rope),
                "first_key": operand.first_key,
                "rope": rope.data_ptr(),
                "num_pairs": rope.shape[1] // 2,
                "pair_distance": (operand.rotary_dim or head_dim) // 2,
                "rope_axes": _address(operand.rope_axes),
                "two_way": operand.two_way,
                "query_scales": _address(operand.query_scales),
                "score_scale": operand.score_scale,
                "sinks": _address(operand.sinks),
                "key_scale": operand.key_scale,
                "value_scale": operand.value_scale,
                "shares_kv": operand.shares_kv,
                "in_state_pool": operand.in_state_pool,
            }
        case Keys(keys=keys):
            _, page_size, head_dim = keys.shape
            return {
                "kv": keys.data_ptr(),
                "page_stride": keys.stride(0),
                "page_size": page_size,
                "num_heads": operand.num_heads,
                "num_kv_heads": 1,
                "head_dim": head_dim,
                "window": np.iinfo(np.int32).max,
                "first_key": operand.first_key,
                "score_scale": operand.scale,
                "value_scale": 1.0,
                "latent_start": operand.latent_start,
            }
        case Rope(table=table, head_dim=head_dim):
            num_pairs = table.shape[1] // 2
            return {
                "rope": table.data_ptr(),
                "head_dim": head_dim,
                "num_pairs": num_pairs,
                "pair_distance": num_pairs,
            }
        case Recurrence(states=states, shape=shape):
            names = "states", "conv_weight", "conv_bias", "rates", "step_biases", "skips"
            return {
                "page_stride": states.stride(0),
                "group_stride": states.stride(1),
                "page_size": operand.page_size,
                "num_groups": states.shape[1],
                **{name: getattr(operand, name).data_ptr() for name in names},
                **{name: getattr(shape, name) for name in RECURRENCE_SIZES},
            }
        case Grouping(routing=routing, tables=tables):
            named_tables = zip(_GROUP_TABLES, tables, strict=True)
            return {
                "num_groups": len(routing.local_experts),
                "top_k": routing.top_k,
                "first_expert": routing.local_experts.start,
                "normalize": routing.normalize,
                "choice_bias": _address(routing.choice_bias),
                "num_clusters": routing.num_clusters,
                "top_clusters": routing.top_clusters,
                "expert_scales": _address(routing.expert_scales),
                **{name: table.data_ptr() for name, table in named_tables},
            }
    raise TypeError(f"an op cannot hold a {type(operand).__name__}")
