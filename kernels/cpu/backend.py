"""The CPU back end. Its kernel methods compute nothing: they record ops on a tape."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.attention import scratch_size
from splitserve.kernels.cpu.bundles import Bundles
from splitserve.kernels.cpu.jit import HAS_FMA
from splitserve.kernels.cpu.linear import pack
from splitserve.kernels.cpu.op import Kind
from splitserve.kernels.cpu.quantized import in_words, rounded_width, run_length
from splitserve.kernels.cpu.recording import (
    Buffer,
    Grouping,
    Packed,
    Recording,
    States,
    viewer,
    whole_tiles,
)
from splitserve.kernels.cpu.sampling import sample_rows
from splitserve.kernels.cpu.storage import LANES, STAND_INS
from splitserve.kernels.cpu.tape import plan_tasks, replay
from splitserve.kernels.cpu.thread_pool import TASKS, ThreadPool, new_board
from splitserve.kernels.cpu.tile import COLUMNS
from splitserve.kernels.interface import (
    Attention,
    Batch,
    Exchange,
    Finished,
    Forward,
    Limits,
    LogitEdits,
    Norm,
    PoolShape,
    Program,
    Routing,
    Samples,
    Sampling,
)
from splitserve.kernels.quantized import Quantized
from splitserve.kernels.ranking import with_top_logprobs
from splitserve.system.cores import Cores


class CpuKernels:
    variant = "cpu-fma" if HAS_FMA else "cpu"

    def __init__(self, cores: Cores) -> None:
        self._team = ThreadPool(cores)
        self._arena = Arena()
        self._recording: Recording
        self._zeros = self._arena.zeros((COLUMNS,))
        self._sampling_scratch = np.empty((0, 0), np.float32)

    def matrix(self, weight: Tensor | Quantized) -> Packed:
        return self.stack([weight], 1)

    def stack(self, weights: Iterable[Tensor | Quantized], count: int) -> Packed:
        for index, weight in enumerate(weights):
            parts = [weight] if isinstance(weight, Tensor) else _coded_parts(weight)
            if not index:
                stack = self._blank(weight, parts, count)
            for part, panels in zip(parts, (stack.panels, *stack.scaling), strict=True):
                pack(part, panels.chunk(count)[index])
        return stack

    def replace(self, stack: Packed, index: int, weight: Tensor) -> None:
        pack(weight, stack.panels.split(whole_tiles(stack.width) // LANES)[index])

    def constant(self, values: Tensor) -> Tensor:
        return self._arena.zeros(values.shape).copy_(values)

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(shape, dtype)

    def compile(self, forward: Forward, limits: Limits) -> Program:
        recording = self._recording = Recording(limits, self._arena)
        result = forward(None)
        del self._recording
        recording.end_segment()
        team, result_of = self._team, viewer(result)
        scratch = self._arena.zeros((team.size, whole_tiles(recording.scratch_size))).numpy()
        matrices = tuple(np.empty(0, each) for each in sorted(recording.matrix_types, key=str))
        types: Any = matrices, np.empty(0, recording.kv_type)

        def run(*work: Any) -> None:
            plan_tasks(board := new_board(len(work[0])), *work, team.size)
            team.run(
                lambda member, seat: replay(board, seat, *work, types, scratch[member]), team.size
            )

        def program(batch: Batch, previous: Tensor | None = None) -> Tensor:
            recording.limits.check(batch)
            batch = batch.with_carried(previous)
            for tape, then in recording.segments:
                if len(tape):
                    run(tape, batch, Bundles.room_for(batch))
                then(batch)
            return result_of(batch)

        return program

    def embed(self, table: Packed, inputs: None, first: int = 0) -> Buffer:
        tokens = first, table.width
        return self._recording.add(Kind.EMBED, table.depth, False, matrix=table, vocabulary=tokens)

    def linear(self, x: Buffer, weight: Packed, bias: Tensor | None = None) -> Buffer:
        if weight.order is not None:
            x = self._record(Kind.REORDER, x, x.width, order=weight.order)
        if weight.run:
            x = self._record(Kind.ROUND, x, rounded_width(x.width, weight.run), run=weight.run)
        bias = self._zeros if bias is None else bias
        return self._record(Kind.LINEAR, x, weight.width, matrix=weight, bias=bias, run=weight.run)

    def add_rms_norm(self, x: Buffer, residual: Buffer | None, norm: Norm) -> tuple[Buffer, Buffer]:
        normed = self._record(Kind.ADD_RMS_NORM, x, x.width, residual=residual, norm=norm)
        return normed, residual or x

    def rope_and_store(self, qkv: Buffer, layer: Attention, inputs: None) -> Buffer:
        recording, (_, kv_heads, _, _, head_dim) = self._recording, layer.kv.shape
        needed = scratch_size(layer.heads // kv_heads, head_dim, recording.limits.context)
        recording.scratch_size = max(recording.scratch_size, needed)
        recording.kv_type = _stand_in(layer.kv)
        operands = {"attention": layer, "norm": layer.query_norm, "key_norm": layer.key_norm}
        return self._record(Kind.ROPE_AND_STORE, qkv, layer.heads * head_dim, **operands)

    def attend(self, queries: Buffer, layer: Attention, inputs: None) -> Buffer:
        return self._record(Kind.ATTEND, queries, queries.width, attention=layer, bias=self._zeros)

    def silu_mul(self, gate_up: Buffer) -> Buffer:
        return self._record(Kind.SILU_MUL, gate_up, gate_up.width // 2)

    def output_rows(self, x: Buffer, inputs: None) -> Buffer:
        return self._recording.add(Kind.OUTPUT_ROWS, x.width, True, x=x)

    def top_groups(self, logits: Buffer, routing: Routing) -> Grouping:
        recording = self._recording
        recording.scratch_size = max(recording.scratch_size, 2 * logits.width + LANES)
        return self._grouped(Kind.CHOOSE_TOP, routing, logits.outputs_only, logits)

    def adapter_groups(self, slots: int, inputs: None, *, outputs_only: bool) -> Grouping:
        return self._grouped(Kind.CHOOSE_ADAPTER, Routing(1, False, range(slots)), outputs_only)

    def spread(self, x: Buffer, groups: Grouping) -> Buffer:
        return self._recording.add(Kind.SPREAD, x.width, x.outputs_only, groups, x=x)

    def grouped_linear(self, members: Buffer, stack: Packed, groups: Grouping) -> Buffer:
        return self.linear(members, stack)

    def combine(self, members: Buffer, groups: Grouping, onto: Buffer | None = None) -> Buffer:
        width, operands = 0 if onto else members.width, {"x": members, "residual": onto}
        add = self._recording.add
        total = add(Kind.COMBINE, width, groups.outputs_only, None, groups=groups, **operands)
        return onto or total

    def exchange(self, function: Exchange, x: Buffer | None, width: int, inputs: None) -> Buffer:
        recording = self._recording
        x = x or recording.buffer(0, False)
        out = recording.buffer(width, x.outputs_only)
        given, taken = viewer(x), viewer(out)
        recording.end_segment(lambda batch: function(given(batch), taken(batch)))
        return out

    def join(self, left: Buffer | None, right: Buffer) -> Buffer:
        width = right.width + (left.width if left else 0)
        return self._record(Kind.JOIN, right, width, residual=left)

    def store_states(self, x: Buffer, states: Tensor, inputs: None) -> None:
        self._record(Kind.STORE_STATES, x, 0, states=States(states))

    def previous_states(self, states: Tensor, width: int, inputs: None) -> Buffer:
        return self._recording.add(Kind.PREVIOUS_STATES, width, False, states=States(states))

    def fence(self, samples: Samples) -> Finished:
        return Finished(samples)

    def sample(self, logits: Tensor, sampling: Sampling, logit_edits: LogitEdits) -> Samples:
        rows, vocabulary = logits.shape
        if self._sampling_scratch.shape[1] < vocabulary:
            shape = self._team.size, whole_tiles(vocabulary)
            self._sampling_scratch = self._arena.zeros(shape).numpy()
        board, out, scratch = new_board(1), np.empty((2, rows)), self._sampling_scratch
        board[0, TASKS] = rows
        operands = (logits.data_ptr(), vocabulary, logits.stride(0)), sampling, logit_edits, out
        self._team.run(
            lambda member, seat: sample_rows(board, seat, *operands, scratch[member]), rows
        )
        samples = Samples(torch.from_numpy(out[0].astype(np.int64)), torch.from_numpy(out[1]))
        if not len(ranked := np.flatnonzero(sampling.top_logprobs)):
            return samples
        return with_top_logprobs(samples, logits, torch.from_numpy(ranked))

    def _blank(self, weight: Tensor | Quantized, parts: list[Tensor], count: int) -> Packed:
        width, depth = weight.shape
        if whole_tiles(width) > len(self._zeros):
            self._zeros = self._arena.zeros((whole_tiles(width),))
        each = whole_tiles(width) // LANES
        panels, *scaling = (
            self._arena.zeros((count * each, part.shape[1], LANES), part.dtype) for part in parts
        )
        if isinstance(weight, Tensor):
            return Packed(panels, width, depth, np.dtype(_stand_in(weight)), depth)
        run = 0 if weight.code == "fp8" else run_length(weight.group, depth)
        rest = weight.group, tuple(scaling), weight.order, run
        return Packed(panels, width, depth, np.dtype(STAND_INS[weight.code]), *rest)

    def _grouped(
        self, kind: Kind, routing: Routing, outputs_only: bool, logits: Buffer | None = None
    ) -> Grouping:
        groups = self._recording.grouping(routing, outputs_only)
        self._recording.add(kind, 0, outputs_only, x=logits, groups=groups)
        self._recording.add(Kind.SORT_MEMBERS, 0, outputs_only, groups=groups)
        return groups

    def _record(self, kind: Kind, x: Buffer, width: int, **operands: Any) -> Buffer:
        return self._recording.add(kind, width, x.outputs_only, x.members_of, x=x, **operands)


def _coded_parts(weight: Quantized) -> list[Tensor]:
    return [in_words(weight), weight.zeros, weight.scales]


def _stand_in(tensor: Tensor) -> type:
    return STAND_INS[str(tensor.dtype).removeprefix("torch.")]
