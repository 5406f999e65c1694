"""Copies whole pages between a rank's pool and plain host memory. Any thread may call it."""

import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

_SLAB_BYTES = 64 << 20


class PageCopier(Protocol):
    """Copies pages out of one pool, and into it. Each call returns once its copies have ended."""

    def read(self, pages: Sequence[int]) -> list[memoryview]:
        """Return a copy of each page's bytes."""

    def write(self, pages: Sequence[int], contents: Sequence[memoryview]) -> None:
        """Overwrite each page with its content."""


def page_copier(pool: torch.Tensor) -> PageCopier:
    """Return the copier for a pool's device."""
    rows = pool.flatten(1).view(torch.uint8)  # one row of bytes for each page
    return _GpuCopier(rows) if pool.is_cuda else _HostCopier(rows)


class _HostCopier:
    def __init__(self, rows: torch.Tensor) -> None:
        self._rows = rows.numpy()

    def read(self, pages: Sequence[int]) -> list[memoryview]:
        return [self._rows[page].copy().data for page in pages]

    def write(self, pages: Sequence[int], contents: Sequence[memoryview]) -> None:
        for page, content in zip(pages, contents, strict=True):
            self._rows[page] = np.frombuffer(content, np.uint8)


class _GpuCopier:
    """Copies through a slab of pinned memory, on a CUDA stream of its own, so no step waits.

    A copy to or from plain memory would be slower, and would wait for the GPU at every page.
    """

    def __init__(self, rows: torch.Tensor) -> None:
        self._rows = rows
        page_bytes = rows.shape[1]
        num_slab_pages = max(1, _SLAB_BYTES // page_bytes)
        self._slab = torch.empty(num_slab_pages, page_bytes, dtype=torch.uint8, pin_memory=True)
        self._slab_lock = threading.Lock()
        self._stream = torch.cuda.Stream(rows.device)

    def read(self, pages: Sequence[int]) -> list[memoryview]:
        contents = []
        for start in range(0, len(pages), len(self._slab)):
            chunk = pages[start : start + len(self._slab)]
            with self._slab_lock, self._on_stream():
                for index, page in enumerate(chunk):
                    self._slab[index].copy_(self._rows[page], non_blocking=True)
                self._stream.synchronize()
                contents += [row.copy().data for row in self._slab.numpy()[: len(chunk)]]
        return contents

    def write(self, pages: Sequence[int], contents: Sequence[memoryview]) -> None:
        for start in range(0, len(pages), len(self._slab)):
            with self._slab_lock, self._on_stream():
                for index, page in enumerate(pages[start : start + len(self._slab)]):
                    self._slab.numpy()[index] = np.frombuffer(contents[start + index], np.uint8)
                    self._rows[page].copy_(self._slab[index], non_blocking=True)
                self._stream.synchronize()

    def _on_stream(self) -> torch.cuda.StreamContext:
        # A new thread's device is 0, and using a stream from there would create a context on it.
        torch.cuda.set_device(self._rows.device)
        return torch.cuda.stream(self._stream)
