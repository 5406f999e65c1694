"""Memory for weights, activations and the pool."""

import contextlib
import math
import mmap

import torch

_BLOCK_BYTES = 256 << 20
# Kernels read whole vectors, and so a little past the end of a tensor.
_SLACK_BYTES = 1024
_CACHE_LINE = 64


class Arena:
    """Hands out zeroed, aligned tensors on huge pages. Memory is used only once it is written."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        padded = (size + _SLACK_BYTES) // _CACHE_LINE * _CACHE_LINE
        if padded > len(self._rest):
            block = mmap.mmap(-1, max(padded, _BLOCK_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # Not every kernel has huge pages.
                block.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(block, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[padded:]
        return taken.view(dtype).view(shape)
