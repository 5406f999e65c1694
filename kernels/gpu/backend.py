"""The GPU back end. Its methods only queue work: nothing here waits for the device."""

import itertools
from typing import Protocol

import torch
from torch import Tensor

from splitserve.kernels.gpu import rowwise, sampling
from splitserve.kernels.gpu.device import Device, Event
from splitserve.kernels.gpu.matmul import invariant_linear
from splitserve.kernels.gpu.program import GpuProgram
from splitserve.kernels.gpu.staging import BatchStager, Staged, Stager
from splitserve.kernels.interface import (
    MAX_STEPS_IN_FLIGHT,
    NO_SAMPLES,
    SAMPLING_TYPES,
    Attention,
    Fence,
    Forward,
    Limits,
    Norm,
    PoolShape,
    Samples,
    Sampling,
    Steering,
)
from splitserve.kernels.ranking import with_top_logprobs
from splitserve.request import MAX_TOP_LOGPROBS


class AttentionBackend(Protocol):
    name: str

    def plan(self, inputs: Staged) -> None: ...

    def attend(self, queries: Tensor, layer: Attention, inputs: Staged) -> Tensor: ...


class GpuKernels:
    """Activations have the weights' type."""

    def __init__(self, device: Device, attention: AttentionBackend, *, deterministic: bool) -> None:
        self.device, self._attention, self._deterministic = device, attention, deterministic
        # Only a deterministic worker promises its bits, and so only it needs an equal GPU.
        self.variant = f"gpu-deterministic on {device.name}" if deterministic else "gpu"
        self._page_size = 1

    def matrix(self, weight: Tensor) -> Tensor:
        return weight.to(self.device.torch, copy=True).contiguous()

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

    def embed(self, table: Tensor, inputs: Staged) -> Tensor:
        return table.index_select(0, inputs.tokens)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._deterministic and len(x):
            return invariant_linear(x, weight, bias)
        return torch.nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_rms_norm(x, residual, norm)

    def rope_and_store(self, qkv: Tensor, layer: Attention, inputs: Staged) -> Tensor:
        return rowwise.rope_and_store(qkv, layer, inputs)

    def attend(self, queries: Tensor, layer: Attention, inputs: Staged) -> Tensor:
        return self._attention.attend(queries, layer, inputs)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_mul(gate_up)

    def output_rows(self, x: Tensor, inputs: Staged) -> Tensor:
        return x if inputs.decode_only else x.index_select(0, inputs.output_rows)

    def sample(self, logits: Tensor, how: Sampling, steering: Steering) -> Samples:
        with self.device.current():
            steered, upload = logits, self.device.upload
            if len(steering.edit_rows) or len(steering.mask_rows):
                columns = {name: upload(array) for name, array in steering._asdict().items()}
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
