"""The `Kernels` interface on a GPU. Its methods only queue work, which a fence waits for."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from splitserve.common.activation import Activation
from splitserve.kernels.batch import MAX_STEPS_IN_FLIGHT, NO_ROW, Limits
from splitserve.kernels.blocks import Block, write_blocks
from splitserve.kernels.gpu import (
    elementwise,
    grouped,
    indexer,
    latent,
    norms,
    recurrence,
    rope,
    sampling,
)
from splitserve.kernels.gpu.attention import TritonAttention
from splitserve.kernels.gpu.device import Device, Event
from splitserve.kernels.gpu.embedding import embed
from splitserve.kernels.gpu.grouped import Groups, Members
from splitserve.kernels.gpu.logit_edits import apply_logit_edits
from splitserve.kernels.gpu.products import Products
from splitserve.kernels.gpu.program import GpuProgram
from splitserve.kernels.gpu.quantized import GpuMatrix, GpuQuantized
from splitserve.kernels.gpu.staging import ArraySpec, ArrayStager, BatchStager, StagedBatch
from splitserve.kernels.gpu.states import move_states
from splitserve.kernels.gpu.tuning import Tuner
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
from splitserve.kernels.samples import (
    NO_SAMPLES,
    SAMPLING_TYPES,
    Fence,
    LogitEdits,
    Samples,
    Sampling,
)
from splitserve.request import MAX_TOP_LOGPROBS


class AttentionBackend(Protocol):
    """An implementation of paged attention: our Triton kernel, or FlashInfer's."""

    name: str

    @property
    def latent_decoder(self) -> latent.LatentDecoder | None:
        """Its kernel for decoding with latent attention, if it has one."""

    def plan(self, inputs: StagedBatch) -> None:
        """Do the host's work for a batch. This runs before each forward pass, outside any graph."""

    def attend(self, queries: Tensor, layer: Attention, inputs: StagedBatch) -> Tensor:
        """Return causal attention over the keys and values in the pool."""


class GpuKernels:
    """The GPU back end. `Kernels` in `kernels/interface.py` says what each method does.

    Activations are [row, column] tensors of type `dtype`, as are matrices that are not quantized.
    """

    def __init__(
        self,
        device: Device,
        attention: AttentionBackend,
        dtype: torch.dtype,
        *,
        tuner: Tuner,
        deterministic: bool,
        fp8_activations: bool = False,
    ) -> None:
        self.device = device
        self.torch_device = device.torch_device
        # Only a deterministic worker promises exact bits, so only its peers need the same GPU.
        self.variant = f"gpu-deterministic on {device.name}" if deterministic else "gpu"
        if fp8_activations:
            self.variant += ", fp8 activations"
        self._products = Products(
            device, tuner, deterministic=deterministic, fp8_activations=fp8_activations
        )
        self._dtype = dtype
        self._deterministic = deterministic
        self._attention = attention
        self._triton = TritonAttention(device, deterministic=deterministic)
        self._page_size = 1  # until there is a pool

    def matrix(self, weight: Tensor | Quantized) -> GpuMatrix:
        if isinstance(weight, Quantized):
            return GpuQuantized.upload(weight, self.torch_device)
        return weight.to(self.torch_device, copy=True).contiguous()

    def stack(self, weights: Iterable[Tensor | Quantized], count: int) -> GpuMatrix:
        """Upload the weights as one stack, whose tensors have the expert or slot as first axis."""
        for index, matrix in enumerate(map(self.matrix, weights)):
            tensors = matrix.tensors if isinstance(matrix, GpuQuantized) else {"floats": matrix}
            if index == 0:
                stacks = {
                    name: item.new_empty(count, *item.shape) for name, item in tensors.items()
                }
            for name, tensor in tensors.items():
                stacks[name][index] = tensor
        if isinstance(matrix, GpuQuantized):
            return replace(matrix, **stacks)  # type: ignore[arg-type]
        return stacks["floats"]

    def shared(self, name: Callable[[], str], load: Callable[[], GpuMatrix]) -> GpuMatrix:
        return load()

    def slots(self, shape: tuple[int, int], count: int, dtype: torch.dtype) -> GpuMatrix:
        return self.stack([torch.zeros(shape, dtype=dtype)] * count, count)

    def pin(self, values: Tensor) -> Tensor:
        self.device.make_current()
        return self.device.pin(values)

    def replace(self, stack: Tensor, index: int, blocks: Sequence[Block]) -> None:
        self.device.make_current()
        write_blocks(stack[index], blocks)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.torch_device, torch.float32, copy=True)

    def indices(self, values: Tensor) -> Tensor:
        return values.to(self.torch_device, torch.int32, copy=True)

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> Tensor:
        self._page_size = shape.page_size
        page_items = shape.page_size * shape.items_per_token
        return torch.zeros(shape.num_pages, page_items, dtype=dtype, device=self.torch_device)

    def compile(self, forward: Forward, limits: Limits) -> GpuProgram:
        """Return the program for a forward pass, and allocate the buffers that sampling needs."""
        sampling_specs = {
            name: ArraySpec(limits.max_output_rows, getattr(torch, type_name))
            for name, type_name in zip(Sampling._fields, SAMPLING_TYPES, strict=True)
        }
        self._sampling_stager = ArrayStager(self.device, sampling_specs)
        # Each step in flight copies its samples to pinned buffers of its own, one for each field.
        capacity = limits.max_output_rows * MAX_TOP_LOGPROBS
        self._sample_buffers = itertools.cycle(
            [self.device.pinned_zeros(capacity, field.dtype) for field in NO_SAMPLES]
            for _ in range(MAX_STEPS_IN_FLIGHT)
        )
        return GpuProgram(
            forward=forward,
            limits=limits,
            device=self.device,
            stager=BatchStager(self.device, limits, self._page_size),
            plan_attention=self._attention.plan,
        )

    def compile_stages(self, forwards: Sequence[Forward], limits: Limits) -> list[Program]:
        stager = BatchStager(self.device, limits, self._page_size)
        copies = [self.device.record_event()]

        def wait_for_earlier_copy(inputs: StagedBatch) -> None:
            # Many stages are queued with no fence between, and the next reuses that copy's source.
            copies.pop().synchronize()
            copies.append(self.device.record_event())

        return [
            GpuProgram(forward, limits, self.device, stager, plan_attention=wait_for_earlier_copy)
            for forward in forwards
        ]

    def table(self, num_rows: int, width: int) -> Tensor:
        return torch.zeros(num_rows, width, device=self.torch_device)

    def load_rows(
        self, table: Tensor, inputs: StagedBatch, otherwise: Tensor | None = None
    ) -> Tensor:
        if otherwise is None:
            otherwise = table.new_zeros(len(inputs.tokens), table.shape[1], dtype=self._dtype)
        if inputs.table_rows is None:
            return otherwise
        rows = table.index_select(0, inputs.table_rows.clamp(min=0)).to(otherwise.dtype)
        return rows.where(inputs.table_rows[:, None] != NO_ROW, otherwise)

    def store_rows(self, x: Tensor, table: Tensor, inputs: StagedBatch) -> None:
        assert inputs.table_rows is not None
        table.index_copy_(0, inputs.table_rows.long(), x.float())

    def embed(self, table: GpuMatrix, inputs: StagedBatch, first: int = 0) -> Tensor:
        return embed(table, inputs.tokens, first_token=first, dtype=self._dtype)

    def linear(self, x: Tensor, weight: GpuMatrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Tensor) and weight.dtype == torch.float32:
            x = x.float()
        return self._products.linear(x, weight, bias)

    def scale_add(self, x: Tensor, scale: float, addend: Tensor | None = None) -> Tensor:
        return elementwise.scale_add(x, scale, addend)

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return norms.add_rms_norm(x, residual, norm)

    def group_norm(self, x: Tensor, norm: GroupNorm) -> Tensor:
        return norms.group_norm(x, norm)

    def qk_mean_squares(self, qkv: Tensor, query_width: int, key_width: int) -> Tensor:
        return norms.qk_mean_squares(qkv, query_width, key_width)

    def qk_norm(
        self, qkv: Tensor, mean_squares: Tensor, query_norm: Norm, key_norm: Norm
    ) -> Tensor:
        return norms.qk_norm(qkv, mean_squares, query_norm, key_norm)

    def rope_and_store(self, qkv: Tensor, layer: Attention, inputs: StagedBatch) -> Tensor:
        return rope.rope_and_store(qkv, layer, inputs)

    def attend(self, queries: Tensor, layer: Attention, inputs: StagedBatch) -> Tensor:
        # FlashInfer can neither hide the keys before `first_key`, nor show some later ones.
        sees_ahead = layer.two_way and inputs.last_keys is not None
        backend = self._triton if layer.first_key or sees_ahead else self._attention
        return backend.attend(queries, layer, inputs)

    def rotate(self, x: Tensor, table: Tensor, head_dim: int, inputs: StagedBatch) -> Tensor:
        return rope.rotate(x, table, head_dim, inputs)

    def store_keys(self, x: Tensor, keys: Tensor, inputs: StagedBatch) -> None:
        rope.store_keys(x, keys, inputs)

    def select_keys(
        self, queries: Tensor, head_weights: Tensor, layer: Indexer, inputs: StagedBatch
    ) -> Tensor:
        return indexer.select_keys(queries, head_weights, layer, inputs)

    def attend_latent(
        self, queries: Tensor, layer: LatentAttention, selection: Tensor | None, inputs: StagedBatch
    ) -> Tensor:
        # Only our own kernel can hide keys.
        if self._deterministic or selection is not None or layer.first_key:
            return latent.attend_exactly(queries, layer, selection, inputs)
        return latent.attend_cheaply(queries, layer, inputs, self._attention.latent_decoder)

    def recur(self, x: Tensor, layer: Recurrence, inputs: StagedBatch) -> Tensor:
        return recurrence.recur(x, layer, inputs)

    def activate(self, x: Tensor | Members, activation: Activation) -> Tensor | Members:
        if isinstance(x, Members):
            return x._replace(values=elementwise.activate(x.values, activation, x.group_ids))
        return elementwise.activate(x, activation)

    def output_rows(self, x: Tensor, inputs: StagedBatch) -> Tensor:
        return x if inputs.decode_only else x.index_select(0, inputs.output_rows)

    def top_groups(self, logits: Tensor, routing: Routing) -> Groups:
        return grouped.top_groups(logits, routing)

    def adapter_groups(self, slots: int, inputs: StagedBatch, *, outputs_only: bool) -> Groups:
        row_slots = self.output_rows(inputs.adapters, inputs) if outputs_only else inputs.adapters
        weights = torch.ones_like(row_slots, dtype=torch.float32)
        return Groups.from_choices(row_slots[:, None], weights[:, None], num_groups=slots)

    def spread(self, x: Tensor, groups: Groups) -> Members:
        return Members(x, members_per_row=groups.group_ids.shape[1], group_ids=None)

    def grouped_linear(
        self, members: Members, stack: GpuMatrix, groups: Groups, bias: Tensor | None = None
    ) -> Members:
        return self._products.grouped_linear(members, stack, groups, bias)

    def combine(self, members: Members, groups: Groups, onto: Tensor | None = None) -> Tensor:
        return grouped.combine(members, groups, onto)

    def exchange(
        self,
        function: Exchange,
        x: Tensor | None,
        width: int,
        inputs: StagedBatch,
        *,
        point_to_point: bool = False,
    ) -> Tensor:
        """Call `function(x, out)`, and return `out`.

        A CUDA graph replays only the GPU work that `function` queues, and none of its Python code.
        """
        if x is None:
            x = inputs.tokens.new_empty(len(inputs.tokens), 0, dtype=self._dtype)
        if point_to_point and inputs.stage_links:
            return inputs.stage_links.exchange(function, x, width)
        out = x if width == x.shape[1] else x.new_empty(len(x), width)
        function(x, out)
        return out

    def join(self, left: Tensor | None, right: Tensor) -> Tensor:
        return right.clone() if left is None else torch.cat((left, right), dim=1)

    def take(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def store_states(self, x: Tensor, states: Tensor, inputs: StagedBatch) -> None:
        move_states(x, states, inputs, store=True)

    def previous_states(self, states: Tensor, width: int, inputs: StagedBatch) -> Tensor:
        out = states.new_empty(len(inputs.tokens), width, dtype=self._dtype)
        move_states(out, states, inputs, store=False)
        return out

    def sample(self, logits: Tensor, settings: Sampling, logit_edits: LogitEdits) -> Samples:
        self.device.make_current()
        upload = self.device.upload
        edited_logits = logits
        if len(logit_edits.edit_rows) or len(logit_edits.mask_rows):
            edits = {name: upload(array) for name, array in logit_edits._asdict().items()}
            edited_logits = apply_logit_edits(logits, edits)
        staged_settings, _ = self._sampling_stager.stage(settings._asdict())
        samples = sampling.sample(
            logits, edited_logits, staged_settings, deterministic=self._deterministic
        )
        (top_logprob_rows,) = settings.top_logprobs.nonzero()
        if not len(top_logprob_rows):
            return samples
        return with_top_logprobs(samples, logits, upload(top_logprob_rows))

    def fence(self, samples: Samples) -> Fence:
        self.device.make_current()
        buffers = next(self._sample_buffers)
        host_samples = Samples._make(
            buffer[: values.numel()].view(values.shape).copy_(values, non_blocking=True)
            for buffer, values in zip(buffers, samples, strict=True)
        )
        return _EventFence(self.device.record_event(), host_samples)


class _EventFence:
    """A fence that passes when the device has finished a step and copied out its samples."""

    def __init__(self, event: Event, samples: Samples) -> None:
        self._event = event
        self._samples = samples

    def passed(self) -> bool:
        return self._event.query()

    def wait(self) -> Samples:
        self._event.synchronize()
        return self._samples
