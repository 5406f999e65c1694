"""Every call that needs a real GPU, and a stand-in device for Triton's CPU interpreter."""

import statistics
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

_FP8_CAPABILITY = (8, 9)  # Ada, and every later architecture
_HOPPER_AND_BLACKWELL = (9, 10)  # the major capabilities of the data centre GPUs after Ampere
_NUM_TIMINGS = 11
_FLUSH_BYTES = 256 << 20  # more than any GPU's L2 cache
_NUM_FLUSHES = 4


class Event(Protocol):
    """A point in the device's queue of work, with the methods of `torch.cuda.Event`."""

    def query(self) -> bool:
        """Return whether the work before this point has finished."""

    def synchronize(self) -> None:
        """Wait until the work before this point has finished."""


class Device:
    """The CPU, standing in for a GPU under Triton's interpreter. `CudaDevice` is the real one."""

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        self.name = "interpreter"
        self.num_multiprocessors = 8
        self.has_fp8 = True  # whether it can convert and multiply 8-bit floats
        self.multiplies_from_shared_memory = True  # and so needs fewer registers for a tile

    def make_current(self) -> None:
        """Make this the calling thread's current device, which is where Triton launches.

        The earlier device is never restored, because using it would create a CUDA context there.
        """

    def pinned_zeros(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Allocate host memory that the device can copy to and from while the host goes on."""
        return torch.zeros(size, dtype=dtype)

    def pin(self, values: torch.Tensor) -> torch.Tensor:
        """Return a copy in pinned memory. torch keeps that memory until the device has read it."""
        return self.pinned_zeros(values.numel(), values.dtype).view(values.shape).copy_(values)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """Queue a copy of an array to a new tensor on the device, and return that tensor.

        This is for data whose size varies too much for a fixed staging buffer.
        """
        return self.pin(torch.from_numpy(array)).to(self.torch_device, non_blocking=True)

    def record_event(self) -> Event:
        """Return an event that completes once all the work queued so far has finished."""
        return _InterpreterEvent()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture `work` in a CUDA graph, and return the function that replays it.

        Its kernels must have run once already, so that none still has to be compiled.
        """
        return work

    def milliseconds(self, work: Callable[[], object]) -> float:
        """Return how long the device takes over `work`, when none of its data is in the cache."""
        raise NotImplementedError("the interpreter's times say nothing about a GPU")


class _InterpreterEvent:
    """An event that never reports its work as finished, although the interpreter does it at once.

    Callers must then wait for it, as they would for a busy GPU.
    """

    def query(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass


class CudaDevice(Device):
    """One NVIDIA GPU."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.torch_device = torch.device("cuda", index)
        self.name = properties.name
        self.num_multiprocessors = properties.multi_processor_count
        self.has_fp8 = (properties.major, properties.minor) >= _FP8_CAPABILITY
        self.multiplies_from_shared_memory = properties.major in _HOPPER_AND_BLACKWELL
        self.make_current()
        self._graph_memory = torch.cuda.graph_pool_handle()  # shared by all the graphs

    def make_current(self) -> None:
        torch.cuda.set_device(self.torch_device)

    def pinned_zeros(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(size, dtype=dtype, pin_memory=True)

    def record_event(self) -> Event:
        event = torch.cuda.Event()
        event.record()
        return event

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_memory):
            work()
        return graph.replay

    def milliseconds(self, work: Callable[[], object]) -> float:
        work()  # This compiles its kernels.
        flushed = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self.torch_device)
        starts = [torch.cuda.Event(enable_timing=True) for _ in range(_NUM_TIMINGS)]
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(_NUM_TIMINGS)]
        for start, end in zip(starts, ends, strict=True):
            # One flush empties the cache. The others let the host queue all the work meanwhile, so
            # that its launches, which a graph does not have, are not timed.
            for _ in range(_NUM_FLUSHES):
                flushed.zero_()
            start.record()
            work()
            end.record()
        ends[-1].synchronize()
        times = (start.elapsed_time(end) for start, end in zip(starts, ends, strict=True))
        return float(statistics.median(times))
