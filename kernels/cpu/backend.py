"""The CPU's implementation of `Kernels`, whose methods are described in `interface.py`.

The methods that a forward pass calls compute nothing. Each appends an op or two to the tape that
`compile` is recording, and returns the buffer that the op will fill. `op.py` says what the
operands of each kind of op mean. Loading weights and sampling are not recorded, and run at once.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitserve.common.activation import Activation
from splitserve.errors import StartupError
from splitserve.kernels.batch import Limits
from splitserve.kernels.blocks import Block, write_blocks
from splitserve.kernels.cpu.arena import Arena
from splitserve.kernels.cpu.attention import attention_scratch_size
from splitserve.kernels.cpu.groups import routing_scratch_size
from splitserve.kernels.cpu.jit import HAS_FMA
from splitserve.kernels.cpu.matrix_store import MatrixStore
from splitserve.kernels.cpu.op import Kind, Rounding
from splitserve.kernels.cpu.products.packing import (
    PackedMatrix,
    dtype_name,
    empty_stack,
    pack,
    pack_stack,
)
from splitserve.kernels.cpu.products.tile import TILE_COLUMNS, pad_to_tiles
from splitserve.kernels.cpu.program import CpuProgram, TapeRunner
from splitserve.kernels.cpu.recording import (
    Buffer,
    Grouping,
    Keys,
    Recording,
    Rope,
    States,
    row_viewer,
)
from splitserve.kernels.cpu.recurrence import recurrence_scratch_size
from splitserve.kernels.cpu.sampling import LOGPROBS, TOKENS, sample_rows
from splitserve.kernels.cpu.storage import LANES, MIN_PAIR_VALUE
from splitserve.kernels.cpu.thread_pool import NUM_TASKS, CorePermit, ThreadPool, new_board
from splitserve.kernels.interface import Exchange, Forward, Program
from splitserve.kernels.operands import (
    Attention,
    GroupNorm,
    Indexer,
    LatentAttention,
    Norm,
    PoolShape,
    Recurrence,
    Routing,
)
from splitserve.kernels.quantized import Quantized
from splitserve.kernels.ranking import with_top_logprobs
from splitserve.kernels.samples import Finished, LogitEdits, Samples, Sampling
from splitserve.system.cores import Cores


class CpuKernels:
    """The CPU back end.

    Its methods are given None for `inputs`, because they record a forward pass before any batch is
    known.
    """

    torch_device = torch.device("cpu")

    def __init__(
        self, cores: Cores, activation_dtype: str = "auto", store: MatrixStore | None = None
    ) -> None:
        """`activation_dtype` is the numerics mode: auto, bfloat16 or int8."""
        self.variant = "cpu-fma" if HAS_FMA else "cpu"
        if activation_dtype != "auto":
            self.variant += f", {activation_dtype} activations"
        self._activation_dtype = activation_dtype
        self._store = store
        self._threads = ThreadPool(cores)
        self._arena = Arena()
        self._recording: Recording  # It exists only during `compile`.
        # The bias of a product that has none. It grows to the width of the widest matrix.
        self._zeros = self._arena.zeros((TILE_COLUMNS,))
        self._sampling_scratch = np.empty((0, 0), np.float32)  # [thread, token]

    def matrix(self, weight: Tensor | Quantized) -> PackedMatrix:
        return self.stack([weight], count=1)

    def stack(self, weights: Iterable[Tensor | Quantized], count: int) -> PackedMatrix:
        # A matrix that goes into the store needs memory that is freed afterwards.
        arena = Arena() if self._store else self._arena
        return pack_stack(weights, count, arena, self._activation_dtype)

    def shared(self, name: Callable[[], str], load: Callable[[], PackedMatrix]) -> PackedMatrix:
        return self._store.get(f"{self.variant} {name()}", load) if self._store else load()

    def slots(self, shape: tuple[int, int], count: int, dtype: torch.dtype) -> PackedMatrix:
        return empty_stack(shape, count, dtype, self._arena)

    def pin(self, values: Tensor) -> Tensor:
        return values.clone()

    def replace(self, stack: PackedMatrix, index: int, blocks: Sequence[Block]) -> None:
        panels = stack.tensors["panels"]
        weight = write_blocks(panels.new_empty(stack.width, stack.depth), blocks)
        pack(weight, panels.split(pad_to_tiles(stack.width) // LANES)[index])

    def constant(self, values: Tensor) -> Tensor:
        return self._arena.zeros(values.shape).copy_(values)

    def indices(self, values: Tensor) -> Tensor:
        return values.int().contiguous()

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> Tensor:
        return self._arena.zeros((shape.num_pages, shape.page_size * shape.items_per_token), dtype)

    def table(self, num_rows: int, width: int) -> Tensor:
        return self._arena.zeros((num_rows, width))

    def compile(self, forward: Forward, limits: Limits) -> Program:
        return self.compile_stages([forward], limits)[0]

    def compile_stages(self, forwards: Sequence[Forward], limits: Limits) -> list[Program]:
        recordings: list[Recording] = []
        viewers = []
        for forward in forwards:
            self._recording = Recording(limits, self._arena, *recordings[-1:])
            viewers.append(row_viewer(forward(None)))
            self._recording.end_segment()
            recordings.append(self._recording)
        del self._recording
        runner = TapeRunner(recordings, threads=self._threads, arena=self._arena)
        pairs = zip(recordings, viewers, strict=True)
        return [CpuProgram(recording, viewer, runner) for recording, viewer in pairs]

    def load_rows(self, table: Tensor, inputs: None, otherwise: Buffer | None = None) -> Buffer:
        return self._recording.add_op(
            Kind.LOAD_ROWS,
            out_width=table.shape[1],
            outputs_only=False,
            x=otherwise,
            table=Buffer(memory=table, width=table.shape[1], outputs_only=False),
        )

    def store_rows(self, x: Buffer, table: Tensor, inputs: None) -> None:
        rows = Buffer(memory=table, width=table.shape[1], outputs_only=False)
        self._add_op_on(x, Kind.STORE_ROWS, out_width=0, table=rows)

    def embed(self, table: PackedMatrix, inputs: None, first: int = 0) -> Buffer:
        return self._recording.add_op(
            Kind.EMBED,
            out_width=table.depth,
            outputs_only=False,
            matrix=table,
            vocabulary=range(first, first + table.width),
        )

    def linear(self, x: Buffer, weight: PackedMatrix, bias: Tensor | None = None) -> Buffer:
        if weight.order is not None:
            x = self.take(x, weight.order)
        if bias is not None and weight.rounding == Rounding.BFLOAT16:
            bias = self.constant(bias * (bias.abs() >= MIN_PAIR_VALUE))  # Sums start from it.
        return self._add_product(x, weight, bias, out_width=weight.width)

    def scale_add(self, x: Buffer, scale: float, addend: Buffer | None = None) -> Buffer:
        return self._add_op_on(x, Kind.SCALE_ADD, out_width=x.width, scale=scale, left=addend)

    def add_rms_norm(self, x: Buffer, residual: Buffer | None, norm: Norm) -> tuple[Buffer, Buffer]:
        normed = self._add_op_on(
            x, Kind.ADD_RMS_NORM, out_width=x.width, residual=residual, norm=norm
        )
        total = x if residual is None else residual
        return normed, total

    def group_norm(self, x: Buffer, norm: GroupNorm) -> Buffer:
        return self._add_op_on(
            x, Kind.GROUP_NORM, out_width=x.width, norm=norm, bias=norm.bias, group_size=norm.size
        )

    def qk_mean_squares(self, qkv: Buffer, query_width: int, key_width: int) -> Buffer:
        return self._add_op_on(
            qkv, Kind.QK_MEAN_SQUARES, out_width=2, query_width=query_width, key_width=key_width
        )

    def qk_norm(
        self, qkv: Buffer, mean_squares: Buffer, query_norm: Norm, key_norm: Norm
    ) -> Buffer:
        self._add_op_on(
            qkv,
            Kind.QK_NORM,
            out_width=0,
            left=mean_squares,
            query_norm=query_norm,
            key_norm=key_norm,
            query_width=len(query_norm.weight),
            key_width=len(key_norm.weight),
        )
        return qkv

    def rope_and_store(self, qkv: Buffer, layer: Attention, inputs: None) -> Buffer:
        _, num_kv_heads, _, _, head_dim = layer.kv.shape
        self._prepare_attention(layer.kv, layer.num_heads // num_kv_heads)
        return self._add_op_on(
            qkv,
            Kind.ROPE_AND_STORE,
            out_width=layer.num_heads * head_dim,
            attention=layer,
            query_norm=layer.query_norm,
            key_norm=layer.key_norm,
            value_norm=layer.value_norm,
        )

    def attend(self, queries: Buffer, layer: Attention, inputs: None) -> Buffer:
        plans = self._recording.plans
        return self._add_op_on(
            queries,
            Kind.ATTEND,
            out_width=queries.width,
            attention=layer,
            plan=plans.setdefault((layer.num_heads, layer.kv.shape[1]), len(plans)),
            zeros=self._zeros,
        )

    def rotate(self, x: Buffer, table: Tensor, head_dim: int, inputs: None) -> Buffer:
        self._add_op_on(x, Kind.ROTATE, out_width=0, attention=Rope(table, head_dim))
        return x

    def store_keys(self, x: Buffer, keys: Tensor, inputs: None) -> None:
        self._prepare_attention(keys, queries_per_row=1)
        self._add_op_on(x, Kind.STORE_KEYS, out_width=0, attention=Keys(keys))

    def select_keys(
        self, queries: Buffer, head_weights: Buffer, layer: Indexer, inputs: None
    ) -> Buffer:
        self._prepare_attention(layer.keys, head_weights.width)
        return self._add_op_on(
            queries,
            Kind.SELECT_KEYS,
            out_width=layer.top_k,
            left=head_weights,
            attention=Keys(layer.keys, head_weights.width, layer.first_key),
            zeros=self._zeros,
        )

    def attend_latent(
        self, queries: Buffer, layer: LatentAttention, selection: Buffer | None, inputs: None
    ) -> Buffer:
        """Record the absorbed form, which multiplies the queries and not the latents."""
        num_heads = layer.num_heads
        columns = torch.arange(queries.width).view(num_heads, -1)
        unrotated = self.take(queries, self.indices(columns[:, layer.rope_dim :].flatten()))
        absorbed = self._linear_by_head(unrotated, layer.key_weights, num_heads)
        absorbed_columns = queries.width + torch.arange(absorbed.width).view(num_heads, -1)
        order = torch.cat((columns[:, : layer.rope_dim], absorbed_columns), dim=1)
        queries = self.take(self.join(queries, absorbed), self.indices(order.flatten()))

        self._prepare_attention(layer.keys, num_heads)
        plans = self._recording.plans
        latents = self._add_op_on(
            queries,
            Kind.ATTEND,
            out_width=num_heads * layer.latent_dim,
            attention=Keys(layer.keys, num_heads, layer.first_key, layer.scale, layer.rope_dim),
            left=selection,
            plan=plans.setdefault((num_heads, 1), len(plans)),
            zeros=self._zeros,
        )
        return self._linear_by_head(latents, layer.value_weights, num_heads)

    def recur(self, x: Buffer, layer: Recurrence, inputs: None) -> Buffer:
        self._recording.reserve_scratch(recurrence_scratch_size(layer.shape))
        out_width = len(layer.rates) * layer.shape.value_dim
        out = self._add_op_on(x, Kind.RECUR, out_width=out_width, recurrence=layer)
        self._add_op_on(x, Kind.KEEP_INPUTS, out_width=0, recurrence=layer)
        return out

    def activate(self, x: Buffer, activation: Activation) -> Buffer:
        out_width = x.width // 2 if activation.gated else x.width
        return self._add_op_on(x, Kind.ACTIVATE, out_width=out_width, activation=activation)

    def output_rows(self, x: Buffer, inputs: None) -> Buffer:
        return self._recording.add_op(Kind.OUTPUT_ROWS, out_width=x.width, outputs_only=True, x=x)

    def top_groups(self, logits: Buffer, routing: Routing) -> Grouping:
        self._recording.reserve_scratch(routing_scratch_size(num_experts=logits.width))
        return self._add_grouping_ops(
            Kind.CHOOSE_TOP, routing, outputs_only=logits.outputs_only, logits=logits
        )

    def adapter_groups(self, slots: int, inputs: None, *, outputs_only: bool) -> Grouping:
        routing = Routing(top_k=1, normalize=False, local_experts=range(slots))
        return self._add_grouping_ops(Kind.CHOOSE_ADAPTER, routing, outputs_only=outputs_only)

    def spread(self, x: Buffer, groups: Grouping) -> Buffer:
        return self._recording.add_op(
            Kind.SPREAD, out_width=x.width, outputs_only=x.outputs_only, members_of=groups, x=x
        )

    def grouped_linear(
        self, members: Buffer, stack: PackedMatrix, groups: Grouping, bias: Tensor | None = None
    ) -> Buffer:
        return self.linear(members, stack, bias)  # `members.members_of` already names the groups.

    def combine(self, members: Buffer, groups: Grouping, onto: Buffer | None = None) -> Buffer:
        out = self._recording.add_op(
            Kind.COMBINE,
            out_width=members.width if onto is None else 0,
            outputs_only=groups.outputs_only,
            groups=groups,
            x=members,
            residual=onto,
        )
        return out if onto is None else onto

    def exchange(
        self,
        function: Exchange,
        x: Buffer | None,
        width: int,
        inputs: None,
        *,
        point_to_point: bool = False,
    ) -> Buffer:
        if x is None:
            x = self._recording.new_buffer(0, outputs_only=False)
        out = self._recording.new_buffer(width, outputs_only=x.outputs_only)
        view_input = row_viewer(x)
        view_output = row_viewer(out)
        self._recording.end_segment(lambda batch: function(view_input(batch), view_output(batch)))
        return out

    def join(self, left: Buffer | None, right: Buffer) -> Buffer:
        left_width = 0 if left is None else left.width
        return self._add_op_on(right, Kind.JOIN, out_width=left_width + right.width, left=left)

    def take(self, x: Buffer, columns: Tensor) -> Buffer:
        return self._add_op_on(x, Kind.REORDER, out_width=len(columns), order=columns)

    def store_states(self, x: Buffer, states: Tensor, inputs: None) -> None:
        self._add_op_on(x, Kind.STORE_STATES, out_width=0, states=States(states))

    def previous_states(self, states: Tensor, width: int, inputs: None) -> Buffer:
        return self._recording.add_op(
            Kind.PREVIOUS_STATES, out_width=width, outputs_only=False, states=States(states)
        )

    def fence(self, samples: Samples) -> Finished:
        return Finished(samples)

    def sample(self, logits: Tensor, sampling: Sampling, logit_edits: LogitEdits) -> Samples:
        num_rows, vocab_size = logits.shape
        if self._sampling_scratch.shape[1] < vocab_size:
            scratch_shape = (self._threads.size, pad_to_tiles(vocab_size))
            self._sampling_scratch = self._arena.zeros(scratch_shape).numpy()
        scratch = self._sampling_scratch
        logits_layout = (logits.data_ptr(), vocab_size, logits.stride(0))
        out = np.empty((2, num_rows))
        board = new_board(num_stages=1)
        board[0, NUM_TASKS] = num_rows

        def job(thread_index: int, permit: CorePermit) -> None:
            thread_scratch = scratch[thread_index]
            sample_rows(board, permit, logits_layout, sampling, logit_edits, out, thread_scratch)

        self._threads.run(job, max_threads=num_rows)
        samples = Samples(
            tokens=torch.from_numpy(out[TOKENS].astype(np.int64)),
            logprobs=torch.from_numpy(out[LOGPROBS]),
        )
        rows_to_rank = np.flatnonzero(sampling.top_logprobs)
        if len(rows_to_rank) == 0:
            return samples
        return with_top_logprobs(samples, logits, torch.from_numpy(rows_to_rank))

    def _prepare_attention(self, kv: Tensor, queries_per_row: int) -> None:
        """Note the type of a view of the pool, and the scratch memory to attend to it."""
        scratch_size = attention_scratch_size(
            queries_per_row=queries_per_row,
            head_dim=kv.shape[-1],
            context_length=self._recording.limits.context_length,
        )
        self._recording.reserve_scratch(scratch_size)
        in_pairs = self._activation_dtype != "auto" and kv.dtype == torch.bfloat16
        if in_pairs and (kv.shape[-2] % 2 or kv.shape[-1] % 2):
            raise StartupError(
                f"--activation-dtype {self._activation_dtype} needs an even --page-size and an even"
                f" size of head, not {kv.shape[-2]} and {kv.shape[-1]}"
            )
        self._recording.kv_type = "pairs" if in_pairs else dtype_name(kv.dtype)

    def _add_product(
        self,
        x: Buffer,
        matrix: PackedMatrix,
        bias: Tensor | None,
        *,
        out_width: int,
        heads: int = 0,
    ) -> Buffer:
        """Record a LINEAR op, after the rounding of its input if the matrix needs that."""
        if matrix.rounding:
            x = self._recording.round(x, matrix.rounding, matrix.run_length)
        if pad_to_tiles(matrix.width) > len(self._zeros):
            self._zeros = self._arena.zeros((pad_to_tiles(matrix.width),))
        if bias is None:
            bias = self._zeros
        return self._add_op_on(
            x,
            Kind.LINEAR,
            out_width=out_width,
            matrix=matrix,
            bias=bias,
            bias_stride=bias.stride(0) if bias.ndim == 2 else 0,
            run_length=matrix.run_length,
            num_heads=heads,
        )

    def _linear_by_head(self, x: Buffer, stack: PackedMatrix, num_heads: int) -> Buffer:
        """Multiply each head of a row by its own matrix."""
        padded_width = pad_to_tiles(stack.width)
        out = self._add_product(x, stack, None, out_width=num_heads * padded_width, heads=num_heads)
        if padded_width == stack.width:
            return out
        columns = torch.arange(out.width).view(num_heads, -1)[:, : stack.width]
        return self.take(out, self.indices(columns.flatten()))

    def _add_grouping_ops(
        self, kind: Kind, routing: Routing, *, outputs_only: bool, logits: Buffer | None = None
    ) -> Grouping:
        """Record an op that chooses each row's groups, and the op that sorts those choices."""
        recording = self._recording
        groups = recording.new_grouping(routing, outputs_only=outputs_only)
        recording.add_op(kind, out_width=0, outputs_only=outputs_only, x=logits, groups=groups)
        recording.add_op(Kind.SORT_MEMBERS, out_width=0, outputs_only=outputs_only, groups=groups)
        return groups

    def _add_op_on(self, x: Buffer, kind: Kind, *, out_width: int, **operands: Any) -> Buffer:
        """Record an op whose input is `x`, and whose output has a row for each row of `x`."""
        return self._recording.add_op(
            kind,
            out_width=out_width,
            outputs_only=x.outputs_only,
            members_of=x.members_of,
            x=x,
            **operands,
        )
