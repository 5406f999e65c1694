"""The GPU back end. Its methods only queue work: nothing here waits for the device."""

import itertools
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from splitserve.kernels.gpu import grouped, rowwise, sampling
from splitserve.kernels.gpu.attention import TritonAttention
from splitserve.kernels.gpu.device import Device, Event
from splitserve.kernels.gpu.embedding import embed
from splitserve.kernels.gpu.grouped import Groups, Members
from splitserve.kernels.gpu.matmul import invariant_linear
from splitserve.kernels.gpu.program import GpuProgram
from splitserve.kernels.gpu.quantized import Coded, coded_linear
from splitserve.kernels.gpu.staging import BatchStager, Staged, Stager
from splitserve.kernels.gpu.states import move_states
from splitserve.kernels.interface import (
    MAX_STEPS_IN_FLIGHT,
    NO_SAMPLES,
    SAMPLING_TYPES,
    Attention,
    Exchange,
    Fence,
    Forward,
    Limits,
    LogitEdits,
    Norm,
    PoolShape,
    Routing,
    Samples,
    Sampling,
)
from splitserve.kernels.quantized import Quantized
from splitserve.kernels.ranking import with_top_logprobs
from splitserve.request import MAX_TOP_LOGPROBS


class AttentionBackend(Protocol):
    name: str

    def plan(self, inputs: Staged) -> None: ...

    def attend(self, queries: Tensor, layer: Attention, inputs: Staged) -> Tensor: ...


class GpuKernels:
    def __init__(
        self,
        device: Device,
        attention: AttentionBackend,
        dtype: torch.dtype,
        *,
        deterministic: bool,
    ) -> None:
        """Activations have this type, as do the matrices that are not quantized."""
        self._dtype = dtype
        self._triton = TritonAttention(device.multiprocessors, deterministic=deterministic)
        self.device, self._attention, self._deterministic = device, attention, deterministic
        # Only a deterministic worker promises its bits, and so only it needs an equal GPU.
        self.variant = f"gpu-deterministic on {device.name}" if deterministic else "gpu"
        self._page_size = 1

    def matrix(self, weight: Tensor | Quantized) -> Tensor | Coded:
        if isinstance(weight, Quantized):
            return Coded.of(weight, self.device.torch)
        return weight.to(self.device.torch, copy=True).contiguous()

    def stack(self, weights: Iterable[Tensor | Quantized], count: int) -> Tensor | Coded:
        for index, matrix in enumerate(map(self.matrix, weights)):
            parts = matrix.parts if isinstance(matrix, Coded) else (matrix,)
            if not index:
                stacks = [part.new_empty(count, *part.shape) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                stack[index] = part
        if isinstance(matrix, Coded):
            return matrix._replace(codes=stacks[0], zeros=stacks[1], scales=stacks[2])
        return stacks[0]

    def replace(self, stack: Tensor, index: int, weight: Tensor) -> None:
        with self.device.current():
            stack[index].copy_(self.device.pin(weight.to(stack.dtype)), non_blocking=True)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(self.device.torch, torch.float32, copy=True)

    def pool(self, shape: PoolShape, dtype: torch.dtype) -> Tensor:
        self._page_size = shape.page_size
        return torch.zeros(shape, dtype=dtype, device=self.device.torch)

    def compile(self, forward: Forward, limits: Limits) -> GpuProgram:
        rows, device = limits.outputs, self.device
        kinds = zip(Sampling._fields, SAMPLING_TYPES, strict=True)
        self._sampling = Stager(device, **{name: (rows, getattr(torch, of)) for name, of in kinds})
        self._results = itertools.cycle(
            [device.pinned(rows * MAX_TOP_LOGPROBS, column.dtype) for column in NO_SAMPLES]
            for _ in range(MAX_STEPS_IN_FLIGHT)
        )
        stager = BatchStager(device, limits, self._page_size)
        return GpuProgram(forward, limits, device, stager, self._attention.plan)

    def embed(self, table: Tensor | Coded, inputs: Staged, first: int = 0) -> Tensor:
        return embed(table, inputs.tokens, first, self._dtype)

    def linear(self, x: Tensor, weight: Tensor | Coded, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Coded):
            return coded_linear(x, weight, bias, deterministic=self._deterministic)
        if self._deterministic and len(x):
            return invariant_linear(x, weight, bias)
        return torch.nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_rms_norm(x, residual, norm)

    def rope_and_store(self, qkv: Tensor, layer: Attention, inputs: Staged) -> Tensor:
        return rowwise.rope_and_store(qkv, layer, inputs)

    def attend(self, queries: Tensor, layer: Attention, inputs: Staged) -> Tensor:
        backend = self._triton if layer.first_key else self._attention  # FlashInfer sees them all.
        return backend.attend(queries, layer, inputs)

    def silu_mul(self, gate_up: Tensor | Members) -> Tensor | Members:
        if isinstance(gate_up, Members):
            return gate_up._replace(values=rowwise.silu_mul(gate_up.values, gate_up.chosen))
        return rowwise.silu_mul(gate_up)

    def output_rows(self, x: Tensor, inputs: Staged) -> Tensor:
        return x if inputs.decode_only else x.index_select(0, inputs.output_rows)

    def top_groups(self, logits: Tensor, routing: Routing) -> Groups:
        return grouped.top_groups(logits, routing)

    def adapter_groups(self, slots: int, inputs: Staged, *, outputs_only: bool) -> Groups:
        chosen = self.output_rows(inputs.adapters, inputs) if outputs_only else inputs.adapters
        weights = torch.ones_like(chosen, dtype=torch.float32)
        return Groups.of(chosen[:, None], weights[:, None], slots)

    def spread(self, x: Tensor, groups: Groups) -> Members:
        return Members(x, sharing=groups.chosen.shape[1], chosen=None)

    def grouped_linear(self, members: Members, stack: Tensor | Coded, groups: Groups) -> Members:
        return grouped.linear(members, stack, groups)

    def combine(self, members: Members, groups: Groups, onto: Tensor | None = None) -> Tensor:
        return grouped.combine(members, groups, onto)

    def exchange(self, function: Exchange, x: Tensor | None, width: int, inputs: Staged) -> Tensor:
        """A graph replays only what the function queues on the device."""
        x = inputs.tokens.new_empty(len(inputs.tokens), 0, dtype=self._dtype) if x is None else x
        function(x, out := x.new_empty(len(x), width))
        return out

    def join(self, left: Tensor | None, right: Tensor) -> Tensor:
        return right.clone() if left is None else torch.cat((left, right), dim=1)

    def store_states(self, x: Tensor, states: Tensor, inputs: Staged) -> None:
        move_states(x, states, inputs, store=True)

    def previous_states(self, states: Tensor, width: int, inputs: Staged) -> Tensor:
        rows = states.new_empty(len(inputs.tokens), width, dtype=self._dtype)
        return move_states(rows, states, inputs, store=False)

    def sample(self, logits: Tensor, how: Sampling, logit_edits: LogitEdits) -> Samples:
        with self.device.current():
            steered, upload = logits, self.device.upload
            if len(logit_edits.edit_rows) or len(logit_edits.mask_rows):
                columns = {name: upload(array) for name, array in logit_edits._asdict().items()}
                steered = sampling.steer(logits, columns)
            samples = sampling.sample(logits, steered, self._sampling.stage(how._asdict())[0])
            if not len(ranked := how.top_logprobs.nonzero()[0]):
                return samples
            return with_top_logprobs(samples, logits, upload(ranked))

    def fence(self, samples: Samples) -> Fence:
        with self.device.current():
            on_host = [
                buffer[: values.numel()].view(values.shape).copy_(values, non_blocking=True)
                for buffer, values in zip(next(self._results), samples, strict=True)
            ]
            return _EventFence(self.device.mark(), Samples(*on_host))


class _EventFence:
    def __init__(self, event: Event, samples: Samples) -> None:
        self._event, self._samples = event, samples

    def passed(self) -> bool:
        return self._event.query()

    def wait(self) -> Samples:
        self._event.synchronize()
        return self._samples
