"""Every call that needs a real GPU, and the stand-in under which Triton's interpreter runs."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Device:
    """The CPU, under the interpreter. Work is done at once, but says so only when awaited."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.name, self.multiprocessors = "interpreter", 8

    def current(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def pinned(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(size, dtype=dtype)

    def pin(self, values: torch.Tensor) -> torch.Tensor:
        """A copy that the device can fetch without a wait. torch keeps it until it is read."""
        return self.pinned(values.numel(), values.dtype).view(values.shape).copy_(values)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """For data of no fixed size."""
        return self.pin(torch.from_numpy(array)).to(self.torch, non_blocking=True)

    def mark(self) -> Event:
        return _Unawaited()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work


class _Unawaited:
    def query(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass


class Cuda(Device):
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.torch = torch.device("cuda", index)
        self.name, self.multiprocessors = properties.name, properties.multi_processor_count
        self._graph_memory = torch.cuda.graph_pool_handle()

    def current(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current device."""
        return torch.cuda.device(self.torch)

    def pinned(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(size, dtype=dtype, pin_memory=True)

    def mark(self) -> Event:
        """An event behind all the work that has been queued."""
        event = torch.cuda.Event()
        event.record()
        return event

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work` has run once, so nothing in it still has to be compiled."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_memory):
            work()
        return graph.replay
