"""Runs a forward pass: eagerly with prompts in the batch, and from a CUDA graph without."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch

from splitserve.kernels.gpu.device import Device
from splitserve.kernels.gpu.staging import BatchStager, Staged, row_by_row
from splitserve.kernels.interface import Batch, Forward, Limits


def graph_sizes(most: int) -> list[int]:
    """A batch is padded to the next of these."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, most, 32)]
    return [*(size for size in sizes if size < most), most]


class GpuProgram:
    def __init__(
        self,
        forward: Forward,
        limits: Limits,
        device: Device,
        stager: BatchStager,
        plan: Callable[[Staged], None],
    ) -> None:
        """`plan` is the host's work for a batch, which a graph cannot replay."""
        self._forward, self._limits, self._device = forward, limits, device
        self._stager, self._plan = stager, plan
        self._sizes: list[int] = []
        self._graphs: dict[int, Callable[[], None]] = {}
        self._logits: torch.Tensor

    def __call__(self, batch: Batch, previous: torch.Tensor | None = None) -> torch.Tensor:
        self._limits.check(batch)
        rows, size = len(batch.tokens), None
        if self._sizes and rows == len(batch.output_rows) <= self._sizes[-1]:
            size = self._sizes[bisect_left(self._sizes, rows)]
            batch = row_by_row(batch, self._stager.page_size)
        with self._device.current():
            staged = self._stager.stage(batch, size)
            if previous is not None and len(batch.carried_rows):
                staged.tokens[staged.carried_rows] = previous[staged.carried_from].int()
            self._plan(staged)
            if size is None:
                logits: torch.Tensor = self._forward(staged)
                return logits
            self._graphs[size]()
            return self._logits[:rows]

    def capture_graphs(self) -> None:
        """Largest first, so that the smaller ones fit in its memory. Writes to page 0."""
        sizes = graph_sizes(self._limits.sequences)
        columns: list[list[int]] = [[0], [0], [0], [0, 1], [0, 1], [0], [0], [], [], [-1]]
        one = Batch(*(np.array(column, np.int32) for column in columns))
        with self._device.current():
            for size in reversed(sizes):
                staged = self._stager.stage(one, size)
                self._plan(staged)
                logits = self._forward(staged)
                if size == sizes[-1]:
                    self._logits = torch.empty_like(logits)
                self._graphs[size] = self._device.capture(self._work(staged, size))
                self._device.mark().synchronize()
        self._sizes = sizes

    def _work(self, staged: Staged, size: int) -> Callable[[], None]:
        """Like a graph, this sees a later batch only through the buffers that `staged` views."""

        def work() -> None:
            self._logits[:size] = self._forward(staged)

        return work
