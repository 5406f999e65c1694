"""The CPU back end. Its kernel methods compute nothing: they record ops on a tape."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitserve.cores import Cores
from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.attention import scratch_size
from splitserve.kernels.cpu.jit import HAS_FMA
from splitserve.kernels.cpu.linear import pack
from splitserve.kernels.cpu.op import OP, Kind
from splitserve.kernels.cpu.sampling import sample_rows
from splitserve.kernels.cpu.simd import LANES
from splitserve.kernels.cpu.tape import count_tasks, replay
from splitserve.kernels.cpu.team import TASKS, Team, new_board
from splitserve.kernels.cpu.tile import COLUMNS
from splitserve.kernels.interface import (
    Attention,
    Batch,
    Finished,
    Forward,
    Limits,
    Norm,
    PoolShape,
    Program,
    Samples,
    Sampling,
    Steering,
)
from splitserve.kernels.ranking import with_top_logprobs

_STAND_INS = {torch.bfloat16: np.uint16, torch.float16: np.int16, torch.float32: np.float32}


@dataclass(frozen=True)
class Packed:
    panels: Tensor  # [panel, in, 16]
    width: int


@dataclass(frozen=True, eq=False)
class Buffer:
    """Where an op will leave its rows."""

    memory: Tensor
    width: int
    outputs_only: bool


class _Recording:
    """A forward pass being recorded, and then the memory that its tape points to."""

    def __init__(self, limits: Limits, arena: Arena) -> None:
        self.limits, self._arena = limits, arena
        self.ops: list[Any] = []
        self.operands: list[object] = []
        self.weight_dtype = self.kv_dtype = torch.float32
        self.scratch_size = 0
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def add(self, kind: Kind, width: int, outputs_only: bool, **operands: Any) -> Buffer:
        out = self._buffer(width, outputs_only)
        op = np.zeros((), OP)
        op["kind"], op["outputs_only"] = kind, outputs_only
        for name, operand in {**operands, "out": out}.items():
            if operand is not None:
                op[name] = _encode(operand)
                self.operands.append(operand.memory if isinstance(operand, Buffer) else operand)
        self.ops.append(op)
        return out

    def _buffer(self, width: int, outputs_only: bool) -> Buffer:
        rows = self.limits.outputs if outputs_only else self.limits.rows
        shape = rows, _whole_tiles(width) + LANES
        spare = self._spare[shape]
        buffer = Buffer(spare.pop() if spare else self._arena.zeros(shape), width, outputs_only)
        # Once the forward pass drops a value no later op can read it, so its memory is reused.
        weakref.finalize(buffer, spare.append, buffer.memory)
        return buffer


def _whole_tiles(width: int) -> int:
    return -(-width // COLUMNS) * COLUMNS


def _encode(operand: Buffer | Norm | Attention | Tensor) -> object:
    """An operand as the fields of an `OP`."""
    match operand:
        case Buffer(memory, width):
            return memory.data_ptr(), width, memory.stride(0)
        case Norm(weight, eps):
            return weight.data_ptr(), eps
        case Attention(kv, heads, rope, window):
            _, kv_heads, _, page_size, head_dim = kv.shape
            shape = page_size, heads, kv_heads, head_dim, window or len(rope)
            return kv.data_ptr(), kv.stride(0), kv.stride(1), *shape, rope.data_ptr()
        case _:
            return operand.data_ptr()


class CpuKernels:
    variant = "cpu-fma" if HAS_FMA else "cpu"

    def __init__(self, cores: Cores) -> None:
        self._team = Team(cores)
        self._arena = Arena()
        self._recording: _Recording
        self._zeros = self._arena.zeros((COLUMNS,))
        self._sampling_scratch = np.empty((0, 0), np.float32)

    def matrix(self, weight: Tensor) -> Packed:
        width, depth = weight.shape
        panels = self._arena.zeros((_whole_tiles(width) // LANES, depth, LANES), weight.dtype)
        pack(weight, panels)
        if _whole_tiles(width) > len(self._zeros):
            self._zeros = self._arena.zeros((_whole_tiles(width),))
        return Packed(panels, width)

    def constant(self, values: Tensor) -> Tensor:
        return self._arena.zeros(values.shape).copy_(values)

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(shape, dtype)

    def compile(self, forward: Forward, limits: Limits) -> Program:
        recording = self._recording = _Recording(limits, self._arena)
        result = forward(None)
        del self._recording
        tape, team = np.stack(recording.ops), self._team
        scratch = self._arena.zeros((team.size, _whole_tiles(recording.scratch_size))).numpy()
        dtypes = recording.weight_dtype, recording.kv_dtype
        stored = tuple(np.empty(0, _STAND_INS[dtype]) for dtype in dtypes)

        def program(batch: Batch, previous: Tensor | None = None) -> Tensor:
            recording.limits.check(batch)
            batch, board = batch.with_carried(previous), new_board(len(tape))
            count_tasks(board, tape, batch, team.size)
            team.run(
                lambda member, seat: replay(board, seat, tape, batch, stored, scratch[member]),
                team.size,
            )
            rows = batch.output_rows if result.outputs_only else batch.tokens
            return result.memory[: len(rows), : result.width]

        return program

    def embed(self, table: Packed, inputs: None) -> Buffer:
        self._recording.weight_dtype = table.panels.dtype
        return self._recording.add(Kind.EMBED, table.panels.shape[1], False, weight=table.panels)

    def linear(self, x: Buffer, weight: Packed, bias: Tensor | None = None) -> Buffer:
        if weight.panels.dtype != self._recording.weight_dtype:
            raise TypeError("every matrix of a forward pass must have the embedding's type")
        bias = self._zeros if bias is None else bias
        return self._record(Kind.LINEAR, x, weight.width, weight=weight.panels, bias=bias)

    def add_rms_norm(self, x: Buffer, residual: Buffer | None, norm: Norm) -> tuple[Buffer, Buffer]:
        normed = self._record(Kind.ADD_RMS_NORM, x, x.width, residual=residual, norm=norm)
        return normed, residual or x

    def rope_and_store(self, qkv: Buffer, layer: Attention, inputs: None) -> Buffer:
        recording, (_, kv_heads, _, _, head_dim) = self._recording, layer.kv.shape
        needed = scratch_size(layer.heads // kv_heads, head_dim, recording.limits.context)
        recording.scratch_size = max(recording.scratch_size, needed)
        recording.kv_dtype = layer.kv.dtype
        operands = {"attention": layer, "norm": layer.query_norm, "key_norm": layer.key_norm}
        return self._record(Kind.ROPE_AND_STORE, qkv, layer.heads * head_dim, **operands)

    def attend(self, queries: Buffer, layer: Attention, inputs: None) -> Buffer:
        return self._record(Kind.ATTEND, queries, queries.width, attention=layer, bias=self._zeros)

    def silu_mul(self, gate_up: Buffer) -> Buffer:
        return self._record(Kind.SILU_MUL, gate_up, gate_up.width // 2)

    def output_rows(self, x: Buffer, inputs: None) -> Buffer:
        return self._recording.add(Kind.OUTPUT_ROWS, x.width, True, x=x)

    def fence(self, samples: Samples) -> Finished:
        return Finished(samples)

    def sample(self, logits: Tensor, sampling: Sampling, steering: Steering) -> Samples:
        rows, vocabulary = logits.shape
        if self._sampling_scratch.shape[1] < vocabulary:
            shape = self._team.size, _whole_tiles(vocabulary)
            self._sampling_scratch = self._arena.zeros(shape).numpy()
        board, out, scratch = new_board(1), np.empty((2, rows)), self._sampling_scratch
        board[0, TASKS] = rows
        operands = (logits.data_ptr(), vocabulary, logits.stride(0)), sampling, steering, out
        self._team.run(
            lambda member, seat: sample_rows(board, seat, *operands, scratch[member]), rows
        )
        samples = Samples(torch.from_numpy(out[0].astype(np.int64)), torch.from_numpy(out[1]))
        if not len(ranked := np.flatnonzero(sampling.top_logprobs)):
            return samples
        return with_top_logprobs(samples, logits, torch.from_numpy(ranked))

    def _record(self, kind: Kind, x: Buffer, width: int, **operands: Any) -> Buffer:
        return self._recording.add(kind, width, x.outputs_only, x=x, **operands)
